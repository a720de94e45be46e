"""An architecture with no record runs only if a small, randomly filled copy of it gives transformers' logits."""

from __future__ import annotations

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from scaledmm.checkpoints.models import configs, eager
from scaledmm.checkpoints.models.assembly import assemble
from scaledmm.core.fields import Fields

_HEADS, _VOCABULARY, _INNER, _FEW_LAYERS = 4, 128, 32, 4
_TOKENS, _SPAN = 24, 5
_SPANS = ("sliding_window", "attention_chunk_size", "window_size", "floor_scale")  # shortened, so that they matter
_MOST_PARAMETERS = 1 << 28
_TOLERANCE = 1e-4


def refuse_unsupported(fields: Fields) -> None:
    """Needs only the config."""
    config = configs.read(fields)
    if not config.has_record:
        with configs.refusals_explained(fields):
            small = json.dumps(_small(config.parsed))
        if fault := _fault(config.architecture.model_class or config.whole_class, small):
            what = f"this architecture, which has no record, and whose trial on a small copy failed ({fault})"
            raise config.fields.unsupported("model_type", what, "any module goes through scaledmm.compile")


def _small(parsed: Any) -> dict[str, Any]:
    """It keeps the size of a head, the number of experts, and a layer of each kind."""
    values, layers = parsed.to_dict(), parsed.num_hidden_layers
    by_layer = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == layers}
    kept = max([min(layers, _FEW_LAYERS), *(kinds.index(kind) + 1 for kinds in by_layer.values() for kind in kinds)])
    heads = parsed.num_attention_heads
    head_dim = getattr(parsed, "head_dim", None) or parsed.hidden_size // heads
    sizes = {"num_hidden_layers": kept, "num_attention_heads": _HEADS, "hidden_size": _HEADS * head_dim}
    if kv_heads := getattr(parsed, "num_key_value_heads", None):
        sizes["num_key_value_heads"] = _HEADS if kv_heads == heads else _HEADS // 2
    values |= {parsed.attribute_map.get(key, key): size for key, size in sizes.items()} | {"vocab_size": _VOCABULARY}
    for key, value in values.items():
        if key in by_layer:
            values[key] = value[:kept]
        elif key.endswith("_token_id"):
            values[key] = None
        elif value and (key in _SPANS or key.endswith("intermediate_size")):
            values[key] = _SPAN if key in _SPANS else _INNER
    return values | {"dtype": "float32"}


@functools.cache
def _fault(model_class: str, config: str) -> str:
    """Empty if the trial succeeds."""
    try:
        with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory(prefix="scaledmm-") as folder:
            torch.default_generator.manual_seed(0)
            model = _random_model(getattr(transformers, model_class), json.loads(config))
            Path(folder, "config.json").write_text(config)
            as_saved = revert_weight_conversion(model, model.state_dict())
            save_file({name: x.contiguous().clone() for name, x in as_saved.items()}, Path(folder, "model.safetensors"))
            error = _error(model, Path(folder))
    except Exception as failure:  # a model that we do not know can raise anything
        return f"{type(failure).__name__}: {' '.join(str(failure).split())}"
    return "" if error < _TOLERANCE else f"its logits differ from transformers' by {error:.2g}"


def _random_model(model_class: Any, values: dict[str, Any]) -> Any:
    config = model_class.config_class(**values, attn_implementation="eager", experts_implementation="eager")
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"the copy would still have {count:,} parameters")
    model = model_class(config).float().eval().requires_grad_(False)
    for name, tensor in model.named_parameters():
        tensor.normal_(float("norm" in name), 0.2 if tensor.ndim < 2 else 0.7 * tensor.shape[-1] ** -0.5)
    return model


def _error(model: Any, folder: Path) -> float:
    """Of one text whole, and then of two of different lengths, token by token."""
    ids = torch.randint(_VOCABULARY, (2, _TOKENS))
    wanted, texts = model(ids, use_cache=False).logits.numpy(), ids.numpy()
    ours = eager.scheduler(assemble(folder, None, "float32", context=_TOKENS, rows=2))
    pairs = [(ours.logits(texts[0]), wanted[0])]
    ours.forget()
    for end in range(_TOKENS // 2, _TOKENS + 1):
        pairs.append((ours.next_logits([texts[0, :end], texts[1, : end - 3]]), wanted[[0, 1], [end - 1, end - 4]]))
    return float(np.max([np.linalg.norm(got - right) / np.linalg.norm(right) for got, right in pairs]))

"""An ordinary checkpoint as transformers itself runs it. None of its code runs, and nothing is fetched."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from scaledmm.checkpoints.files.sources import weight_files
from scaledmm.checkpoints.models.architectures import WRAPPERS
from scaledmm.checkpoints.models.configs import refusals_explained
from scaledmm.checkpoints.tools import read_quantisation
from scaledmm.core.fields import Fields
from scaledmm.errors import InputError

# With these, transformers could fetch and run code, or return more than the model's own results.
_WITHHELD = (
    *("_", "auto_map", "attn_implementation", "experts_implementation", "output_attentions", "output_hidden"),
    *("quantization_config", "compression_config"),
)


def language_model(folder: Path) -> Any:
    kind = Fields.read(folder / "config.json").get("model_type", str)
    return loaded(folder, WRAPPERS.get(kind, "AutoModelForCausalLM"))


def any_model(folder: Path, with_head: bool) -> Any:
    named = Fields.read(folder / "config.json").items("architectures", str, default=[])
    return loaded(folder, named[0] if with_head and named else "AutoModel")


def refuse_quantised(folder: Path) -> None:
    if read_quantisation(folder, Fields.read(folder / "config.json")):
        raise InputError(f"{folder} is quantised; the original is the ordinary checkpoint that it was made from")


def loaded(
    folder: Path,
    class_name: str,
    dtype: torch.dtype = torch.float32,
    attention: str | None = "eager",
    fill: Callable[[Any], Collection[str]] | None = None,
) -> Any:
    """An `attention` of None is the class's own choice. `fill` puts quantised layers in, and names their weights."""
    config = Fields.read(folder / "config.json")
    if fill is None:
        refuse_quantised(folder)
    weight_files(folder)  # refuses pickles and adapters
    kind = getattr(transformers, class_name, None)
    if not (class_name.startswith("AutoModel") or transformers.PreTrainedModel in getattr(kind, "__mro__", ())):
        raise config.unsupported("architectures", f"{class_name}, which is no model of transformers")
    with refusals_explained(config), quietly():
        model, found = getattr(transformers, class_name).from_pretrained(
            folder,
            config=transformers.AutoConfig.for_model(**_given(config.values)),
            dtype=dtype,
            attn_implementation=attention,
            experts_implementation="eager",
            local_files_only=True,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=fill is not None,
        )
    lacking = {*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}
    lacking.difference_update(fill(model) if fill else ())
    if missing := sorted(name for name in lacking if not name.startswith("pooler.")):
        raise InputError(f"{folder} lacks {missing[0]}, which {type(model).__name__} needs; give a whole checkpoint")
    if lacking:  # transformers would make up the weights of a pooler that was never trained
        model.pooler = None
    return model.requires_grad_(False)


def _given(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {key: _given(value) for key, value in values.items() if not key.startswith(_WITHHELD)}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """transformers' progress bar shows in logs too, and its report lists the heads that were left out on purpose."""
    logging = transformers.logging
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()

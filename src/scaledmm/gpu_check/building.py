"""Compiles the model of a check into its folder, with eager's results where a seed cannot give them."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scaledmm import checkpoints, patches
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.gpu_check.results import EXPECTED, MODEL, distance
from scaledmm.gpu_check.workloads import Llama, random_matrix
from scaledmm.quantisation.modules import quantize

_WIDTH, _CONTEXT, _ROWS, _STORED_LOGITS = 256, 1024, 8, 256


def program(export: Callable[[], torch.export.ExportedProgram], options: Options, folder: Path) -> None:
    pipeline.build(pipeline.read(export(), options), options, folder / MODEL)


def layer(recipe: str, options: Options, folder: Path) -> None:
    """A norm and a linear that quantises its input. The limit is a quarter of what quantising changes."""
    torch.manual_seed(0)
    original = torch.nn.Sequential(torch.nn.RMSNorm(_WIDTH), torch.nn.Linear(_WIDTH, _WIDTH)).requires_grad_(False)
    quantised, inputs = quantize(original, recipe), [torch.randn(m, _WIDTH) for m in (3, 70)]
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program(lambda: torch.export.export(quantised, (inputs[0],), dynamic_shapes=shapes), options, folder)
    torch.save([(x, quantised(x), distance(quantised(x), original(x)) / 4) for x in inputs], folder / EXPECTED)


def checkpoint(llama: Llama, tokens: int, options: Options, folder: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="scaledmm-") as source:
        expected = _written(llama, tokens, Path(source))
        checkpoints.compile_to(source, folder / MODEL, options, context=_CONTEXT, rows=_ROWS)
    torch.save(expected, folder / EXPECTED)


@torch.no_grad()
def _written(llama: Llama, tokens: int, folder: Path) -> tuple[Tensor, Tensor, Tensor, float]:
    """Two texts, some columns, and their float32 logits. The limit is three times the error of eager in bfloat16."""
    with patches.torchao_notices_hidden():
        from transformers import AutoConfig, AutoModelForCausalLM
        from transformers.initialization import no_init_weights
        from transformers.utils.logging import disable_progress_bar

    sizes = {"num_hidden_layers": llama.layers, "hidden_size": llama.width, "intermediate_size": llama.inner}
    sizes |= {"num_attention_heads": llama.heads, "num_key_value_heads": llama.kv_heads, "vocab_size": llama.vocabulary}
    config = AutoConfig.for_model("llama", tie_word_embeddings=True, eos_token_id=None, **sizes)
    with no_init_weights():
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.tie_weights()
    for number, weight in enumerate(model.parameters()):
        weight[...] = random_matrix(len(weight), weight.shape[1], number) if weight.ndim == 2 else 1
    disable_progress_bar()
    model.save_pretrained(folder)
    ids = torch.randint(llama.vocabulary, (2, tokens), generator=torch.Generator().manual_seed(0))
    columns = torch.arange(0, llama.vocabulary, llama.vocabulary // _STORED_LOGITS)
    narrow = model(ids).logits[..., columns]
    for module in model.modules():
        if hasattr(module, "weight"):  # one at a time, to save memory
            module.register_forward_pre_hook(lambda module, _: module.float() and None)
            module.register_forward_hook(lambda module, *_: module.bfloat16() and None)
    wide = model(ids).logits[..., columns]
    return ids, columns, wide, 3 * distance(narrow, wide)

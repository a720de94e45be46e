"""Writes an embedding model, a classifier or an encoder-decoder as a compressed-tensors checkpoint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scaledmm.checkpoints import saving
from scaledmm.checkpoints.choices import Choices
from scaledmm.checkpoints.files import pipelines, sources, stored
from scaledmm.checkpoints.files.fingerprints import fingerprint
from scaledmm.checkpoints.tools import compressed_tensors_out as tool
from scaledmm.errors import UnsupportedProgramError
from scaledmm.quantisation.conversions import Conversion
from scaledmm.quantisation.lazy import Lazy
from scaledmm.quantisation.replacements import QuantisedLinear


def save(quantised: Callable[[Path, Choices], Any], folder: Path, output: Path, choices: Choices) -> None:
    """`quantised` gives the model of transformers, with our layers in it. Only its plain linears are written so."""
    if pipelines.transformer(folder) != folder:
        raise UnsupportedProgramError(
            f"{folder} has the first layout of sentence-transformers; save it again with that"
        )
    before, model = fingerprint(folder), quantised(folder, choices)
    kept = {name: x for path in sources.weight_files(folder) for name, x in stored.as_lazy(path).items()}
    layers: dict[str, saving.Linear] = {}
    targets: dict[Conversion, list[str]] = defaultdict(list)
    prefix = f"{model.base_model_prefix}."
    for name, module in model.named_modules():
        if isinstance(module, QuantisedLinear) and not module.is_transposed:
            spellings = dict.fromkeys((name, prefix + name.removeprefix(prefix), name.removeprefix(prefix)))
            own = next((each for each in spellings if f"{each}.weight" in kept), None)
            if own is None or module is model.get_output_embeddings():
                raise UnsupportedProgramError(f"{name} may be tied or renamed, so it cannot be written; skip it")
            layers[own] = _linear(name, module, choices)
            targets[layers[own].conversion] += spellings
            del kept[f"{own}.weight"]
    if not layers:
        raise UnsupportedProgramError(f"{folder} has no nn.Linear to quantise, and compressed-tensors takes no other")
    saving.share_global_scales(layers)
    described = tool.config_of(targets, None)  # each by name, since the checkpoint may be loaded with other heads
    for name, layer in layers.items():
        kept |= {f"{name}.{key}": x for key, x in tool.tensors_of(layer.conversion, layer.tensors).items()}
    saving.write(folder, output, before, described, kept)


def _linear(name: str, module: QuantisedLinear, choices: Choices) -> saving.Linear:
    conversion = choices.plan.conversion_of(name, choices.plan.usual)
    assert conversion is not None
    if conversion.takes_calibration:
        raise UnsupportedProgramError("only a causal language model is written as nvfp4; write nvfp4a16")
    if (block := conversion.format.scale.block_k) and module.in_features % block:
        fault = f"{name} has {module.in_features} inputs, but compressed-tensors needs whole blocks of {block}"
        raise UnsupportedProgramError(f"{fault}; skip it, or write fp8")
    return saving.Linear(conversion, {key: Lazy.of(x) for key, x in module.stored.named_buffers()}, False)

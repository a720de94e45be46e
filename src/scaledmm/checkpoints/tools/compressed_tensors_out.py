"""How compressed-tensors spells a recipe in a config, and a layer's tensors. The table is that of its reader."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from scaledmm.checkpoints.tools.compressed_tensors import SCHEMES, Arguments
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.errors import UnsupportedProgramError
from scaledmm.formats.dtypes import E2M1, E4M3, E8M0
from scaledmm.formats.formats import FP8_ROW, MXFP4, MXFP8, NVFP4, Format
from scaledmm.formats.rules import RULES
from scaledmm.quantisation.conversions import CONVERSIONS, Conversion
from scaledmm.quantisation.lazy import Lazy

_VERSION = "0.21.0"  # of the tool, to which the tests hold what is written
_STORAGE = {
    FP8_ROW: "float-quantized",
    MXFP8: "mxfp8-quantized",
    MXFP4: "mxfp4-pack-quantized",
    NVFP4: "nvfp4-pack-quantized",
}
_SCALE_TYPES = {E8M0: "torch.uint8", E4M3: "torch.float8_e4m3fn"}
_AS_BYTES = (getattr(torch, E2M1.name), getattr(torch, E8M0.name))

_Row = tuple[Arguments, Arguments | None, Scheme]  # of the weights, and of the activations


def _row_of(conversion: Conversion) -> _Row | None:
    """The activations have the recipe's format. The config cannot name a rule, so the tool rounds them by its own."""
    for (weights, activations), scheme in SCHEMES.items():
        if scheme.format == conversion.format and scheme.format in _STORAGE and scheme.rule:
            if conversion.rule is None:
                return weights, None, scheme.weight_only
            ours, theirs = RULES[conversion.rule], RULES[scheme.rule]
            if (ours.element, ours.scale) == (theirs.element, theirs.scale):
                return weights, activations, scheme
    return None


def require_recipe(recipe: str, is_calibrated: bool) -> None:
    conversion, known = CONVERSIONS[recipe], {name: each for name, each in CONVERSIONS.items() if _row_of(each)}
    alike = next((name for name, each in known.items() if each.format == conversion.format and not each.rule), None)
    if recipe not in known:
        cure = f"write {alike}, whose weights are alike, and load it with --activations int8"
        raise UnsupportedProgramError(
            f"compressed-tensors has no {recipe}; {cure if alike else f'it has {_listed(list(known))}'}"
        )
    if conversion.takes_calibration and not is_calibrated:
        raise UnsupportedProgramError(
            f"compressed-tensors stores a global scale for the activations of {recipe}, which only calibration gives; "
            f"add --calibration self, or write {alike}"
        )


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}"


def config_of(targets: Mapping[Conversion, Sequence[str]], ignored: Sequence[str] | None) -> dict[str, Any]:
    """The `quantization_config`. With `ignored`, the first recipe is that of every linear that is not named."""
    named = {**targets, **({} if ignored is None else {next(iter(targets)): ["Linear"]})}
    groups = [_group(each, names) for each, names in named.items()]
    storage = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "version": _VERSION,
        "quantization_status": "compressed",
        "format": storage.pop() if len(storage) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(ignored or ()),
    }


def _group(conversion: Conversion, targets: Sequence[str]) -> dict[str, Any]:
    row, format = _row_of(conversion), conversion.format
    assert row is not None
    weights, activations, _ = row
    return {
        "targets": list(targets),
        "format": _STORAGE[format],
        "weights": _fields(weights, format),
        "input_activations": activations and _fields(activations, format),
    }


def _fields(arguments: Arguments, format: Format) -> dict[str, Any]:
    dynamic = "local" if arguments.dynamic and format.global_scale else arguments.dynamic
    fields = {"type": "float", "num_bits": arguments.bits, "symmetric": True, "strategy": arguments.strategy}
    if arguments.block:
        fields |= {"group_size": arguments.block[0], "scale_dtype": _SCALE_TYPES[format.scale.dtype]}
    return fields | {"dynamic": dynamic}


def tensors_of(conversion: Conversion, ours: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """A layer's tensors by the tool's names, from those of a `Linear` whose scales are a plain matrix."""
    row = _row_of(conversion)
    assert row is not None
    scheme = row[2]
    found = {scheme.elements: _as_stored(ours["weight"]), scheme.scales: _as_stored(ours["scales"])}
    for name, key in (scheme.global_scale, "global_scale"), (scheme.calibration, "input_global_scale"):
        if isinstance(name, str):
            found[name] = ours[key].map(torch.reciprocal)
    return found


def _as_stored(tensor: Lazy) -> Lazy:
    return tensor.map(lambda found: found.view(torch.uint8)) if tensor.dtype in _AS_BYTES else tensor


def with_one_global_scale(layers: Sequence[dict[str, Lazy]]) -> list[dict[str, Lazy]]:
    """For NVFP4 layers that vLLM joins into one matmul, in which it uses one global scale for all.

    Ours are powers of two, so a block's scale changes only in its exponent, unless that makes it subnormal.
    """

    @functools.cache
    def own() -> list[Tensor]:
        return [layer["global_scale"].load() for layer in layers]

    def shared() -> Tensor:
        return torch.stack(own()).amax(0)

    def lowered(index: int) -> Lazy:
        old = layers[index]["scales"]
        return Lazy(old.dtype, old.shape, lambda: (old.load().float() * (own()[index] / shared())).to(old.dtype))

    global_scale = Lazy(torch.float32, (1,), shared)
    return [layer | {"scales": lowered(index), "global_scale": global_scale} for index, layer in enumerate(layers)]

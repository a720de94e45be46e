"""The layer that runs a quantised weight, with its tensors."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from scaledmm.errors import UnsupportedProgramError
from scaledmm.formats.formats import INT8_ACTIVATIONS, Format
from scaledmm.quantisation import layers, rounding
from scaledmm.quantisation.conversions import Conversion
from scaledmm.quantisation.lazy import Lazy, torch_dtype
from scaledmm.quantisation.weights import QuantisedWeight, global_scale


@dataclass(frozen=True)
class Layer:
    module: layers.Linear
    tensors: dict[str, Lazy]  # by the names of the module's buffers


def unquantised(weight: Lazy, dtype: torch.dtype) -> Layer:
    """float32 holds every narrower type exactly, so there the weight stays as it is stored."""
    return Layer(layers.WeightOnlyLinear(), {"weight": weight if dtype == torch.float32 else weight.to(dtype)})


def quantised(weight: Lazy, name: str, conversion: Conversion) -> Layer:
    """An ordinary linear, whose weight is quantised when it is written out."""
    (n, k), format = weight.shape, conversion.format
    rounded = functools.partial(_rounded, weight, conversion)
    found = {
        "weight": Lazy(torch_dtype(format.element), (n, stored_k(name, k, format)), lambda: rounded().elements),
        "scales": Lazy(torch_dtype(format.scale.dtype), format.scale.grid(n, k), lambda: rounded().scales),
    }
    if not format.global_scale:
        return layer_of(format, conversion.rule, found, layers.ScaledLinear)
    found["global_scale"] = Lazy(torch.float32, (1,), lambda: global_scale(weight.load()))
    if conversion.lacks_calibration:
        found["calibration"] = found["input_global_scale"] = _ONE
    return layer_of(format, conversion.rule, found, layers.UncalibratedLinear)


_ONE = Lazy.of(torch.ones(1))


def layer_of(format: Format, rule: str | None, found: dict[str, Lazy], kind: type[layers.ScaledLinear]) -> Layer:
    if rule is None or rule == INT8_ACTIVATIONS:
        return Layer(layers.WeightOnlyLinear(format.scale, rule), found)
    scales = found["scales"].map(functools.partial(layers.scales_for_call, format))
    return Layer(kind(format, rule), found | {"scales": scales})


def stored_k(name: str, k: int, format: Format) -> int:
    if k % format.element.per_byte:
        raise UnsupportedProgramError(f"{name} has {k} inputs, but 4-bit weights are packed in pairs")
    return k // format.element.per_byte


@functools.lru_cache(maxsize=1)  # elements and scales are asked for one after the other
def _rounded(weight: Lazy, conversion: Conversion) -> QuantisedWeight:
    return rounding.method(conversion.rounding)(weight.load(), conversion)

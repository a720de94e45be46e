"""The layer that runs a quantised weight, with its tensors."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from scaledmm.errors import UnsupportedProgramError
from scaledmm.formats.formats import INT8_ACTIVATIONS, Format
from scaledmm.quantisation import layers, rounding
from scaledmm.quantisation.conversions import Conversion
from scaledmm.quantisation.lazy import Lazy, torch_dtype
from scaledmm.quantisation.weights import NV_RANGE, QuantisedWeight, global_scale


@dataclass(frozen=True)
class Layer:
    module: layers.Linear
    tensors: dict[str, Lazy]  # by the names of the module's buffers


def unquantised(weight: Lazy, dtype: torch.dtype) -> Layer:
    """float32 holds every narrower type exactly, so there the weight stays as it is stored."""
    return Layer(layers.WeightOnlyLinear(), {"weight": weight if dtype == torch.float32 else weight.to(dtype)})


def quantised(weight: Lazy, name: str, conversion: Conversion, calibrated: Mapping[str, Lazy] = {}) -> Layer:
    """An ordinary linear. Its weight is rounded when it is written out, unless a calibration has done that."""
    format, found = conversion.format, rounded(weight, name, conversion)
    if is_calibrated := f"{name}.weight" in calibrated:
        found = {key: calibrated[f"{name}.{key}"] for key in found}
    input_scale = found.pop("calibration")
    if format.global_scale:
        found["global_scale"] = Lazy(torch.float32, (1,), lambda: global_scale(weight.load()))
    if conversion.takes_calibration:
        found["calibration"] = found["input_global_scale"] = input_scale
    is_static = is_calibrated or not conversion.takes_calibration
    return layer_of(format, conversion.rule, found, layers.ScaledLinear if is_static else layers.UncalibratedLinear)


def rounded(weight: Lazy, name: str, conversion: Conversion) -> dict[str, Lazy]:
    """What `from_calibration` gives, as it is without one."""
    (n, k), format = weight.shape, conversion.format
    made = functools.partial(_rounded, weight, conversion)
    return {
        "weight": Lazy(torch_dtype(format.element), (n, stored_k(name, k, format)), lambda: made().elements),
        "scales": Lazy(torch_dtype(format.scale.dtype), format.scale.grid(n, k), lambda: made().scales),
        "calibration": _ONE,
    }


def from_calibration(weight: QuantisedWeight, largest: float) -> dict[str, torch.Tensor]:
    """The activations' global scale leaves room for twice the largest that calibration saw."""
    input_scale = torch.tensor([2 * largest / NV_RANGE if largest else 1.0])
    return {"weight": weight.elements, "scales": weight.scales, "calibration": input_scale}


_ONE = Lazy.of(torch.ones(1))


def layer_of(format: Format, rule: str | None, found: dict[str, Lazy], kind: type[layers.ScaledLinear]) -> Layer:
    if rule is None or rule == INT8_ACTIVATIONS or format.named_element:
        return Layer(layers.WeightOnlyLinear(format.scale, rule, format.named_element), found)
    scales = found["scales"].map(functools.partial(layers.scales_for_call, format))
    return Layer(kind(format, rule), found | {"scales": scales})


def stored_k(name: str, k: int, format: Format) -> int:
    element = format.element
    if k % element.group:
        groups = "pairs" if element.group == 2 else "fours"
        fault = f"{name} has {k} inputs, but {element.bits}-bit weights are packed in {groups}"
        raise UnsupportedProgramError(f"{fault}; skip that layer, or give it a recipe of 8 bits")
    return int(element.stored_size(k))


@functools.lru_cache(maxsize=1)  # elements and scales are asked for one after the other
def _rounded(weight: Lazy, conversion: Conversion) -> QuantisedWeight:
    return rounding.method(conversion.rounding)(weight.load(), conversion, None)

"""From a checkpoint's tensors to the layer that runs them, quantising an ordinary weight on the way if asked."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from scaledmm.checkpoints.files.stored import Lazy, Tensors, torch_dtype
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.errors import UnsupportedProgramError
from scaledmm.formats.dtypes import E2M1, E8M0, F32, HIGH_PRECISION, U8, DType
from scaledmm.formats.formats import FP8_ROW, FP8_TENSOR, INT8_ACTIVATIONS, Format
from scaledmm.formats.rules import RULES
from scaledmm.importer.custom_ops.quantisers import quantise
from scaledmm.quantisation import layers
from scaledmm.quantisation.conversions import Conversion

_STORED_AS = {E2M1: (U8, E2M1), E8M0: (U8, E8M0), F32: HIGH_PRECISION}
_VALUES_AT_ONCE = 1 << 20  # while a weight is quantised


@dataclass(frozen=True)
class Layer:
    module: layers.Linear
    tensors: dict[str, Lazy]  # by the names of the module's buffers


def unquantised(weight: Lazy, dtype: torch.dtype) -> Layer:
    """float32 holds every narrower type exactly, so there the weight stays as it is stored."""
    return Layer(layers.WeightOnlyLinear(), {"weight": weight if dtype == torch.float32 else weight.to(dtype)})


def stored(tensors: Tensors, name: str, n: int, k: int, scheme: Scheme) -> Layer:
    """A linear that its tool has quantised."""
    format = scheme.format
    grid = format.scale.grid(n, k)
    flatter: dict[Format, list[tuple[int, ...]]] = {FP8_TENSOR: [(1,), ()], FP8_ROW: [(n,)]}
    take_scales = _take_powers_of_two if scheme.power_of_two_scales else _take
    scales = take_scales(tensors, f"{name}.{scheme.scales}", format.scale.dtype, grid, *flatter.get(format, []))
    found = {
        "weight": _take(tensors, f"{name}.{scheme.elements}", format.element, (n, _stored_k(name, k, format))),
        "scales": scales.map(lambda tensor: tensor.reshape(grid)),
    }
    if scheme.leftover:
        tensors.skip_one(f"{name}.{scheme.leftover}")
    if isinstance(scheme.calibration, float):
        found["calibration"] = Lazy.of(torch.tensor([scheme.calibration]))
    elif scheme.calibration:
        found["calibration"] = Lazy.of(tensors.take_scale(f"{name}.{scheme.calibration}", HIGH_PRECISION))
    if scheme.global_scale:
        given = {"global_scale": Lazy.of(tensors.take_scale(f"{name}.{scheme.global_scale}", HIGH_PRECISION))}
        given |= {"input_global_scale": found["calibration"]} if scheme.calibration else {}
        found |= {key: scale.map(torch.reciprocal) if scheme.globals_divide else scale for key, scale in given.items()}
    if format == FP8_TENSOR and scheme.rule and RULES[scheme.rule].scale.block_rows:
        format, found["scales"] = FP8_ROW, scales.map(lambda tensor: tensor.reshape(1, 1).repeat(n, 1))
    return _quantised_layer(format, scheme.rule, found, layers.ScaledLinear)


def quantised(weight: Lazy, name: str, conversion: Conversion) -> Layer:
    """An ordinary linear, whose weight is quantised when it is written out."""
    (n, k), format = weight.shape, conversion.format
    found = {
        "weight": Lazy(
            torch_dtype(format.element), (n, _stored_k(name, k, format)), lambda: _quantise(weight, conversion)[0]
        ),
        "scales": Lazy(
            torch_dtype(format.scale.dtype), format.scale.grid(n, k), lambda: _quantise(weight, conversion)[1]
        ),
    }
    if not format.global_scale:
        return _quantised_layer(format, conversion.rule, found, layers.ScaledLinear)
    found["global_scale"] = Lazy(torch.float32, (1,), lambda: _global_scale(weight.load()))
    if conversion.lacks_calibration:
        found["calibration"] = found["input_global_scale"] = _ONE
    return _quantised_layer(format, conversion.rule, found, layers.UncalibratedLinear)


_ONE = Lazy.of(torch.ones(1))


def _quantised_layer(
    format: Format, rule: str | None, found: dict[str, Lazy], kind: type[layers.ScaledLinear]
) -> Layer:
    if rule is None or rule == INT8_ACTIVATIONS:
        return Layer(layers.WeightOnlyLinear(format.scale, rule), found)
    scales = found["scales"].map(functools.partial(layers.scales_for_call, format))
    return Layer(kind(format, rule), found | {"scales": scales})


def _take(tensors: Tensors, name: str, dtype: DType, *shapes: tuple[int, ...]) -> Lazy:
    """Tools store FP4 and E8M0 as bytes, and float32 scales in the model's own type."""
    tensor = tensors.take(name, _STORED_AS.get(dtype, (dtype,)), *shapes)
    return (
        tensor.map(lambda found: found.view(torch_dtype(dtype)))
        if dtype.low_precision
        else tensor.to(torch_dtype(dtype))
    )


def _take_powers_of_two(tensors: Tensors, name: str, dtype: DType, *shapes: tuple[int, ...]) -> Lazy:
    """DeepSeek stores them as float32, and transformers as E8M0."""
    tensor = tensors.take(name, (*HIGH_PRECISION, E8M0, U8), *shapes)
    if tensor.dtype == torch.uint8:
        tensor = tensor.map(lambda found: found.view(torch_dtype(E8M0)))
    return tensor.to(torch_dtype(dtype))


def _stored_k(name: str, k: int, format: Format) -> int:
    if k % format.element.per_byte:
        raise UnsupportedProgramError(f"{name} has {k} inputs, but 4-bit weights are packed in pairs")
    return k // format.element.per_byte


@functools.lru_cache(maxsize=1)  # elements and scales are asked for one after the other
def _quantise(weight: Lazy, conversion: Conversion) -> tuple[torch.Tensor, torch.Tensor]:
    values = weight.load()
    calibration = _global_scale(values) if conversion.format.global_scale else None
    pieces = values.split(max(1, _VALUES_AT_ONCE // values.shape[1]))
    elements, scales = zip(*(quantise(rows, conversion.weight_rule, calibration) for rows in pieces), strict=True)
    return _joined(elements), _joined(scales)


def _joined(pieces: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """PyTorch concatenates FP4 only as bytes."""
    return torch.cat([piece.view(torch.uint8) for piece in pieces]).view(pieces[0].dtype)


def _global_scale(values: torch.Tensor) -> torch.Tensor:
    return values.abs().amax().float().clamp(min=2.0**-100).reshape(1) / layers.NV_RANGE

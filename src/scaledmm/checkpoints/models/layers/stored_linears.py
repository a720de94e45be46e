"""From the tensors of a linear that a tool has quantised to the layer that runs them."""

from __future__ import annotations

import torch

from scaledmm.checkpoints.files.stored import Tensors
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.formats.dtypes import E2M1, E8M0, F32, HIGH_PRECISION, I8, U8, DType
from scaledmm.formats.formats import FP8_ROW, FP8_TENSOR, Format
from scaledmm.formats.rules import RULES
from scaledmm.quantisation import layers, linears
from scaledmm.quantisation.lazy import Lazy, torch_dtype

_STORED_AS = {E2M1: (U8, I8, E2M1), E8M0: (U8, E8M0), F32: HIGH_PRECISION}


def stored(tensors: Tensors, name: str, n: int, k: int, scheme: Scheme) -> linears.Layer:
    """A linear that its tool has quantised."""
    return layer_of(plain(tensors, name, n, k, scheme), scheme)


def plain(tensors: Tensors, name: str, n: int, k: int, scheme: Scheme) -> dict[str, Lazy]:
    """Its tensors, with the scales as a plain matrix."""
    format = scheme.format
    grid = format.scale.grid(n, k)
    flatter: dict[Format, list[tuple[int, ...]]] = {FP8_TENSOR: [(1,), ()], FP8_ROW: [(n,)]}
    take_scales = _take_powers_of_two if scheme.power_of_two_scales else _take
    scales = take_scales(tensors, scheme.scales_of(name, tensors), format.scale.dtype, grid, *flatter.get(format, []))
    found = {
        "weight": _take(tensors, f"{name}.{scheme.elements}", format.element, (n, linears.stored_k(name, k, format))),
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
    return found


def layer_of(found: dict[str, Lazy], scheme: Scheme) -> linears.Layer:
    """From what `plain` gives."""
    format, n = scheme.format, found["weight"].shape[0]
    if format == FP8_TENSOR and scheme.rule and RULES[scheme.rule].scale.block_rows:
        format, found = FP8_ROW, found | {"scales": found["scales"].map(lambda scale: scale.repeat(n, 1))}
    return linears.layer_of(format, scheme.rule, found, layers.ScaledLinear)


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

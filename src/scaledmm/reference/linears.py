"""Linears that take high-precision activations, as Products."""

from __future__ import annotations

from torch import Tensor

from scaledmm.formats.rules import RULES
from scaledmm.reference import floats
from scaledmm.reference.product import Factor, Product
from scaledmm.reference.quantisers import quantise


def read_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Product:
    """Takes the arguments of `F.linear`. All but the last axis of `x` count as rows."""
    return Product(Factor(x[None].flatten(0, -2)), Factor(weight), bias, x.dtype)


def read_weight_only(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    global_scale: Tensor | None,
    bias: Tensor | None,
    block_rows: int | None,
    block_k: int | None,
    rule: str | None = None,
    element: str | None = None,
) -> Product:
    """The scales are a plain matrix with one entry for each block of the weight. `rule` quantises `x`."""
    if scales is None:
        return read_linear(x, weight, bias)
    factors = floats.widen(scales).repeat_interleave(block_rows or len(weight), 0)[: len(weight)]
    factors = factors if global_scale is None else factors * global_scale.double()
    return Product(quantised(x, rule) if rule else Factor(x), Factor(weight, factors, block_k, element), bias, x.dtype)


def quantised(x: Tensor, rule: str, calibration: Tensor | None = None, global_scale: Tensor | None = None) -> Factor:
    elements, scales = quantise(x, RULES[rule], calibration)
    factors = floats.widen(scales).expand(len(x), -1)
    factors = factors if global_scale is None else factors * global_scale.double()
    return Factor(elements, factors, RULES[rule].scale.block_k, RULES[rule].element.name)

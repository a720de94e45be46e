"""Elementwise ops, in terms of the few functions that have rows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from scaledmm.importer.decompositions.rules import Rule, in_float32, require, rule
from scaledmm.importer.graphs.editing import aten

_LARGE = 2.0**30  # beside its square, 1 is lost even in float64


def _on_floats(function: Rule) -> Rule:
    """Integers become float32 too."""

    def computed(*operands: Tensor) -> Tensor:
        dtype = torch.result_type(*operands) if len(operands) == 2 else operands[0].dtype
        return function(*(x.to(torch.float64 if dtype == torch.float64 else torch.float32) for x in operands))

    return computed


@rule(aten.tan)
@_on_floats
def _tan(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


def _half_exp(x: Tensor) -> Tensor:
    """Finite a little further than `exp` is."""
    root = (x * 0.5).exp()
    return root * 0.5 * root


@rule(aten.sinh)
@_on_floats
def _sinh(x: Tensor) -> Tensor:
    grown = x.abs().expm1()
    return torch.where(x.abs() > 20, _half_exp(x.abs()), (grown + grown / (grown + 1)) * 0.5).copysign(x)


@rule(aten.cosh)
@_on_floats
def _cosh(x: Tensor) -> Tensor:
    half = _half_exp(x.abs())
    return half + half.reciprocal() * 0.25


@rule(aten.asin)
@_on_floats
def _asin(x: Tensor) -> Tensor:
    return (x / ((1 - x) * (1 + x)).sqrt()).atan()


@rule(aten.acos)
@_on_floats
def _acos(x: Tensor) -> Tensor:
    return ((1 - x) / (1 + x)).sqrt().atan() * 2


@rule(aten.atan2)
@_on_floats
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    ratio = torch.where(x.isinf() & y.isinf(), 1.0, torch.where((y == 0) & (x == 0), 0.0, (y / x).abs()))
    return torch.where(x.signbit(), math.pi - ratio.atan(), ratio.atan()).copysign(y)


@rule(aten.asinh)
@_on_floats
def _asinh(x: Tensor) -> Tensor:
    size = x.abs()
    moderate = (size + x * x / (1 + (1 + x * x).sqrt())).log1p()
    return torch.where(size > _LARGE, size.log() + math.log(2), moderate).copysign(x)


@rule(aten.acosh)
@_on_floats
def _acosh(x: Tensor) -> Tensor:
    moderate = (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p()
    return torch.where(x > _LARGE, x.log() + math.log(2), moderate)


@rule(aten.atanh)
@_on_floats
def _atanh(x: Tensor) -> Tensor:
    return ((x.abs() * 2 / (1 - x.abs())).log1p() * 0.5).copysign(x)


@rule(aten.hypot)
@_on_floats
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    high, low = x.abs().maximum(y.abs()), x.abs().minimum(y.abs())
    ordinary = torch.where(high == 0, 0.0, high * (1 + (low / high) ** 2).sqrt())
    return torch.where(x.isinf() | y.isinf(), math.inf, ordinary)


@rule(aten.logical_xor)
def _logical_xor(x: Tensor, y: Tensor) -> Tensor:
    return x.bool() ^ y.bool()


@rule(aten.fmax)
def _fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(x.isnan() | (y > x), y, x)


@rule(aten.fmin)
def _fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(x.isnan() | (y < x), y, x)


@rule(aten.round.decimals)
@in_float32
def _round(x: Tensor, *, decimals: int) -> Tensor:
    unit = 10.0 ** abs(decimals)
    return (x * unit).round() / unit if decimals >= 0 else (x / unit).round() * unit


@rule(aten.binary_cross_entropy.default)
def _check_probabilities(x: Tensor, target: Tensor, *_: Any, **__: Any) -> Any:
    for name, values in ("an input", x), ("a target", target):
        require((values >= 0) & (values <= 1), f"{name} of binary_cross_entropy is not between 0 and 1")
    return NotImplemented


@rule(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
def _dropout(x: Tensor, p: float, train: bool) -> Any:
    return NotImplemented if train and p else x


@rule(aten.rrelu)
def _rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any) -> Any:
    return NotImplemented if training else aten.leaky_relu(x, (lower + upper) / 2)


@rule(aten.rrelu_with_noise_functional)
def _rrelu_with_noise(x: Tensor, noise: Tensor, *args: Any, **kwargs: Any) -> Any:
    return aten.rrelu(x, *args, **kwargs), noise

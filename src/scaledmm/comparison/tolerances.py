"""How far a tensor that is no matmul's result may be from eager's. Errors are shares of what is allowed."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from scaledmm.reference import floats

_FLOAT32_NOISE = 2.0**-16  # of polynomial approximations, and of sums in another order
_ONE_FLIPPED_CODE = 2.0**-6


def elementwise(got: Tensor, eager: Tensor) -> Tensor:
    """High-precision floats may be off by two last places, plus one of a typical element. All else must be the same."""
    if (got.shape, got.dtype) != (eager.shape, eager.dtype):
        return torch.tensor(math.inf)
    if not _is_high_precision(eager):
        return torch.where(_same(got, eager), 0.0, math.inf)
    size = eager.double().nan_to_num(0, 0, 0).abs()
    typical = size[size < torch.finfo(eager.dtype).max / 2].square().mean().nan_to_num(0).sqrt()  # but for masks
    allowed = 2 * floats.last_place(size, eager.dtype) + _precision(eager.dtype) * (size + typical)
    errors = ((got.double() - eager.double()).abs() / allowed).nan_to_num(math.inf, math.inf)
    return errors.masked_fill(_same(got, eager), 0)


def of_sums(got: Tensor, exact: Tensor, terms: Tensor) -> Tensor:
    """Each term may have been rounded to the result's type. `terms` are the sums of their magnitudes."""
    if got.shape != exact.shape:
        return torch.tensor(math.inf)
    allowed = floats.last_place(exact.double().abs(), got.dtype) + _precision(got.dtype) * terms.double()
    errors = ((got.double() - exact.double()).abs() / allowed).nan_to_num(math.inf, math.inf)
    return errors.masked_fill(_same(got, exact.to(got.dtype)), 0)


def end_to_end(shipped: Tensor, probed: Tensor, eager: Tensor, requantises: bool) -> tuple[float, float]:
    """The relative error of an output of the unprobed model against a plain eager run, and what is allowed.

    A permitted rounding can flip a code in the next quantiser, and such flips grow from layer to layer. The probed
    model, which is right at every step, shows how far that takes this program on these inputs.
    """
    if not shipped.shape == probed.shape == eager.shape:
        return math.inf, 0.0
    floor = _precision(eager.dtype) if _is_high_precision(eager) else 0.0
    shipped, probed, eager = map(floats.widen, (shipped, probed, eager))
    finite = probed.isfinite() & eager.isfinite()
    norm = float(eager[finite].norm()) or 1.0
    error, drift = (float((each - eager)[finite].norm()) / norm for each in (shipped, probed))
    agrees = (_same(shipped, probed) | (shipped.isfinite() & probed.isfinite())).all()
    return error if agrees else math.inf, 2 * drift + max(floor, _ONE_FLIPPED_CODE * requantises)


def _is_high_precision(tensor: Tensor) -> bool:
    return tensor.dtype in (*floats.HIGH_PRECISION, torch.float64)


def _precision(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps, _FLOAT32_NOISE)


def _same(first: Tensor, second: Tensor) -> Tensor:
    if first.dtype == floats.FP4:
        return first.view(torch.uint8) == second.view(torch.uint8)
    if not first.dtype.is_floating_point:
        return first == second
    first, second = floats.widen(first), floats.widen(second)
    return (first == second) | (first.isnan() & second.isnan())

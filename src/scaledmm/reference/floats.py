"""Between torch's float types and float64."""

from __future__ import annotations

import torch
from torch import Tensor

FP4 = torch.float4_e2m1fn_x2
E8M0 = torch.float8_e8m0fnu
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
HIGH_PRECISION = (torch.float32, torch.bfloat16, torch.float16)

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Stated here because `torch.finfo` gives a wrong `eps` for float8_e5m2fnuz.
_MANTISSA_BITS = dict(zip((*FP8, *HIGH_PRECISION, torch.float64), (3, 2, 3, 2, 23, 7, 10, 52), strict=True))


def widen(stored: Tensor) -> Tensor:
    """The values in float64. FP4 pairs are opened along the last axis, low nibble first."""
    if stored.dtype == FP4:
        values = stored.new_tensor([*_FP4_MAGNITUDES, *(-v for v in _FP4_MAGNITUDES)], dtype=torch.float64)
        pairs = torch.cartesian_prod(values, values).flip(1)
        return pairs[torch.atleast_1d(stored.view(torch.uint8)).int()].flatten(-2)
    if stored.dtype == E8M0:
        code = stored.view(torch.uint8).long()
        return torch.where(code == 255, torch.nan, _power_of_two(code - 127))
    return stored.double()


def last_place(value: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of `dtype` at each float64 value."""
    limits = torch.finfo(dtype)
    _, exponent = torch.frexp(value.abs().nan_to_num().clamp(limits.smallest_normal, limits.max))
    return _power_of_two(exponent.long() - 1) * 2.0 ** -_MANTISSA_BITS[dtype]


def saturate(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Only float8_e4m3fn saturates. The other types overflow to an infinity or to NaN."""
    return value.clamp(-448, 448) if dtype == torch.float8_e4m3fn else value


def round_once(value: Tensor, dtype: torch.dtype) -> Tensor:
    """To nearest even. Torch's own cast goes through float32, and so rounds twice."""
    step = last_place(value, dtype)
    return saturate((value / step).round() * step, dtype).to(dtype)


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 1023) << 52).view(torch.float64)

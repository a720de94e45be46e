"""Between torch's float types and float64."""

from __future__ import annotations

import torch
from torch import Tensor

FP4 = torch.float4_e2m1fn_x2
E8M0 = torch.float8_e8m0fnu
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
HIGH_PRECISION = (torch.float32, torch.bfloat16, torch.float16)

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# torch lacks these, so they are held as bytes and go by name. Four values of an `_x4` type share three bytes.
MXINT8, MXINT8_STEP = "mxint8", 1 / 64
FP6_MANTISSA_BITS = {"float6_e2m3fn": 3, "float6_e2m3fn_x4": 3, "float6_e3m2fn": 2}
# Stated here because `torch.finfo` gives a wrong `eps` for float8_e5m2fnuz.
_MANTISSA_BITS = dict(zip((*FP8, *HIGH_PRECISION, torch.float64), (3, 2, 3, 2, 23, 7, 10, 52), strict=True))


def widen(stored: Tensor, element: str | None = None) -> Tensor:
    """The values in float64. Packed ones are opened along the last axis, low bits first.

    `element` names the type of the values, which matters only if torch lacks it.
    """
    if element == MXINT8:
        return stored.double() * MXINT8_STEP
    if element in FP6_MANTISSA_BITS:
        magnitudes = fp6_magnitudes(element).to(stored.device)
        return torch.cat([magnitudes, -magnitudes])[_fp6_codes(stored, element) & 63]
    if stored.dtype == FP4:
        values = stored.new_tensor([*_FP4_MAGNITUDES, *(-v for v in _FP4_MAGNITUDES)], dtype=torch.float64)
        pairs = torch.cartesian_prod(values, values).flip(1)
        return pairs[torch.atleast_1d(stored.view(torch.uint8)).int()].flatten(-2)
    if stored.dtype == E8M0:
        code = stored.view(torch.uint8).long()
        return torch.where(code == 255, torch.nan, _power_of_two(code - 127))
    return stored.double()


def count(stored: Tensor, element: str | None = None) -> int:
    """How many values lie along the last axis."""
    size = stored.shape[-1]
    return size // 3 * 4 if element and element.endswith("_x4") else size * (2 if stored.dtype == FP4 else 1)


def fp6_magnitudes(element: str) -> Tensor:
    """The value of each code that has no sign."""
    bits = FP6_MANTISSA_BITS[element]
    steps, bias = 2**bits, 2 ** (4 - bits) - 1
    fields = (divmod(code, steps) for code in range(32))
    return torch.tensor([(1 + m / steps if e else 2 * m / steps) * 2.0 ** (e - bias) for e, m in fields]).double()


def fp6_bytes(codes: Tensor, element: str) -> Tensor:
    """As `element` stores these uint8 codes."""
    if not element.endswith("_x4"):
        return codes
    a, b, c, d = codes.unflatten(-1, (-1, 4)).unbind(-1)
    return torch.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], -1).flatten(-2)


def _fp6_codes(stored: Tensor, element: str) -> Tensor:
    """Their high bits are not cleared."""
    if not element.endswith("_x4"):
        return stored.int()
    a, b, c = stored.unflatten(-1, (-1, 3)).unbind(-1)
    return torch.stack([a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2], -1).flatten(-2).int()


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

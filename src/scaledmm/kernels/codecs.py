"""Exact conversions between float32 and the narrower floats, on scalars and vectors.

They work on the bits, because IREE's own conversions round some values wrongly, lose NaNs, drop a round trip
through bfloat16, and do not compile for every target.
"""

from __future__ import annotations

import functools
import math

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType, Encoding, Specials
from scaledmm.ir import tensors
from scaledmm.ir.types import F32, I8, I16, I32, Type
from scaledmm.ir.values import Value, select
from scaledmm.kernels.exact import BIAS, INFINITY, MAGNITUDE, MANTISSA_BITS, NAN, power_of_two, round_off

NAN_SCALE = 255  # in E8M0
_FLOAT16_BIAS = 15
_HALF = 1 << MANTISSA_BITS - 1
_WHOLE_NUMBERS = 1.5 * 2**MANTISSA_BITS  # a small number added to this is rounded to an integer, in the low bits


def decode(stored: Value, dtype: DType) -> Value:
    """The float32 that a stored element means. For FP4 and FP6, the code is in the low bits and the rest is ignored."""
    if dtype in (dtypes.F32, dtypes.F16):
        return stored.to(F32)
    if dtype.step:
        return stored.to(F32, signed=True) * dtype.step if dtype.step != 1 else stored.to(F32, signed=True)
    if dtype == dtypes.BF16:
        return (stored.bitcast(I16).to(I32) << 16).bitcast(F32)
    code = stored.to(I32)
    if dtype == dtypes.E8M0:
        return select(code.eq(NAN_SCALE), NAN, (code << MANTISSA_BITS).max(1 << MANTISSA_BITS - 1)).bitcast(F32)
    assert dtype.encoding is not None
    return _decode_small(code, dtype.encoding).bitcast(F32)


def halves(scale: Value) -> tuple[Value, Value]:
    """Two normal floats whose product is an E8M0 scale. The smallest scale is subnormal, and IREE would flush it."""
    code = scale.to(I32)
    second = (code >> 1).min(BIAS - 1) - BIAS // 2
    return select(code.eq(NAN_SCALE), math.nan, power_of_two(code - BIAS - second)), power_of_two(second)


def decoded(tensor: Value, dtype: DType) -> Value:
    """`decode` for a whole tensor. One of a packed type is a matrix."""
    if dtype.group > 1:
        return tensors.generate(_opened(tensor, dtype), F32, lambda row, column: decoded_at(tensor, row, column, dtype))
    return tensor if dtype == dtypes.F32 else tensors.elementwise([tensor], F32, lambda stored: decode(stored, dtype))


def unpacked(matrix: Value, dtype: DType) -> Value:
    """The codes of a packed type, one a byte."""
    mask = (1 << dtype.bits) - 1
    return tensors.generate(
        _opened(matrix, dtype), I8, lambda *at: (_code_at(matrix, at[0], at[1], dtype) & mask).to(I8)
    )


def _opened(matrix: Value, dtype: DType) -> list[tensors.Size]:
    rows, size = tensors.sizes(matrix)
    return [rows, size // dtype.stored_size(dtype.group) * dtype.group]


def decoded_at(matrix: Value, row: Value, column: Value, dtype: DType) -> Value:
    """One value of a stored matrix, packed or not."""
    stored = tensors.extract(matrix, row, column) if dtype.group == 1 else _code_at(matrix, row, column, dtype)
    return decode(stored, dtype)


def _code_at(matrix: Value, row: Value, column: Value, dtype: DType) -> Value:
    """Of a packed type, in the low bits of a word."""
    bit = column * dtype.bits
    word = tensors.extract(matrix, row, bit // 8).to(I32)
    if 8 % dtype.bits:  # then it may end in the next byte
        word |= tensors.extract(matrix, row, (bit + (dtype.bits - 1)) // 8).to(I32) << 8
    return word >> (bit % 8).to(I32)


def fits_float16_fields(dtype: DType) -> bool:
    """Whether each finite FP8 code, set into a float16's fields, is its value times `float16_gain`.

    That holds for subnormals too. Infinities and NaNs are kept only by a type that has IEEE's.
    """
    width = dtype.encoding.exponent_bits if dtype.encoding else 0
    return dtype.family == "FP8" and (width == 5 if dtype.specials is Specials.IEEE else width < 5)


def float16_gain(dtype: DType) -> float:
    assert dtype.encoding is not None
    return 2.0 ** (dtype.encoding.bias - _FLOAT16_BIAS)


def _decode_small(code: Value, encoding: Encoding) -> Value:
    sign_bit = 1 << encoding.magnitude_bits
    magnitude = code & sign_bit - 1
    normal = (magnitude << MANTISSA_BITS - encoding.mantissa_bits) + (BIAS - encoding.bias << MANTISSA_BITS)
    subnormal = magnitude.to(F32, signed=True) * encoding.value(1)
    bits = select(magnitude < 1 << encoding.mantissa_bits, subnormal.bitcast(I32), normal)
    if encoding.specials is Specials.NEGATIVE_ZERO:
        bits = select(code.eq(sign_bit), NAN, bits)
    elif encoding.specials is not Specials.NONE:
        bits = select(magnitude > encoding.largest_code, NAN, bits)
    if encoding.specials is Specials.IEEE:
        bits = select(magnitude.eq(encoding.largest_code + 1), INFINITY, bits)
    return bits | (code & sign_bit) << 31 - encoding.magnitude_bits


def encode(value: Value, dtype: DType) -> Value:
    """A float32 rounded to nearest even, as its storage type. Overflow and NaN are as in PyTorch's casts.

    Types without infinities saturate, except the fnuz ones, which give NaN. FP4 and FP6 codes take one byte each.
    For an integer type the value must be in range, or NaN, which gives 0.
    """
    storage = Type(dtype.storage)
    if dtype in (dtypes.F32, dtypes.F16):
        return value.to(storage)
    bits = value.bitcast(I32)
    is_nan = (bits & MAGNITUDE) > INFINITY
    if dtype.step:
        return select(is_nan, 0, (value + _WHOLE_NUMBERS * dtype.step).bitcast(I32)).to(storage)
    if dtype == dtypes.BF16:
        return select(is_nan, NAN >> 16, round_off(bits, 16)).to(I16).bitcast(storage)
    if dtype == dtypes.E8M0:
        # The sign is ignored, and a tie rounds up.
        size = bits & MAGNITUDE
        return select(size < _least_above_e8m0_zero(), 0, (size.min(INFINITY) + _HALF) >> MANTISSA_BITS).to(storage)
    assert dtype.encoding is not None
    return _encode_small(bits, is_nan, dtype.encoding).to(storage)


@functools.cache
def _least_above_e8m0_zero() -> int:
    """The bits of the least float32 that eager does not cast to 2^-127. It differs between PyTorch 2.14 and 2.16."""
    import torch

    just_above = torch.tensor(_HALF + 1, dtype=torch.int32, device="cpu").view(torch.float32)
    return _HALF + 1 if just_above.to(torch.float8_e8m0fnu).view(torch.uint8).item() else _HALF + _HALF // 2


def _encode_small(bits: Value, is_nan: Value, encoding: Encoding) -> Value:
    magnitude, sign_bit = bits & MAGNITUDE, 1 << encoding.magnitude_bits
    dropped, rebias = MANTISSA_BITS - encoding.mantissa_bits, BIAS - encoding.bias
    normal = round_off(magnitude - (rebias << MANTISSA_BITS), dropped)
    # Adding a float whose last place is the smallest subnormal leaves the rounded code in the low bits.
    anchor = rebias + 1 + dropped
    subnormal = (magnitude.bitcast(F32) + 2.0 ** (anchor - BIAS)).bitcast(I32) - (anchor << MANTISSA_BITS)
    code = select(magnitude < rebias + 1 << MANTISSA_BITS, subnormal, normal)
    sign = bits >> 31 << encoding.magnitude_bits
    if encoding.specials is Specials.NEGATIVE_ZERO:
        return select(code > encoding.largest_code, sign_bit, select(code.eq(0), 0, code | sign))
    code = code.min(encoding.largest_code + (encoding.specials is Specials.IEEE))
    if encoding.specials is not Specials.NONE:
        code = select(is_nan, sign_bit - 1, code)
    return code | sign


def round_to(value: Value, dtype: DType) -> Value:
    """The float32 that `value` becomes when it is stored as `dtype`."""
    return decode(encode(value, dtype), dtype)

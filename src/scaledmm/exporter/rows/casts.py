"""Conversions between element types, as eager makes them."""

from __future__ import annotations

from scaledmm.formats.dtypes import BOOL, F32, I32, I64, U8, DType
from scaledmm.ir import tosa
from scaledmm.ir.values import Value, emit
from scaledmm.kernels.tosa.arithmetic import Numbers
from scaledmm.kernels.tosa.body import rounded


def computing_type(dtype: DType) -> DType:
    return F32 if dtype.encoding else I64 if dtype == I64 else I32


def converted(x: Value, source: DType, wanted: DType) -> Value:
    """As eager converts. TOSA has casts between only some types, has no unsigned ones, and rounds a float."""
    if source == wanted:
        return x
    wide = Numbers(x).to(computing_type(source))
    if source == U8:
        wide = wide.combine("bitwise_and", 255)
    if wanted == BOOL:
        return (~wide.eq(0)).value
    if source.encoding and not wanted.encoding:
        wide = _truncated_to_int64(wide) if wanted == I64 else _truncated_to_int32(wide)
    elif wanted.encoding:
        wide = _nearest_float(wide) if source == I64 else wide.to(F32)
    return rounded(wide.value, wanted) if wanted.encoding else wide.to(computing_type(wanted), wanted).value


def _truncated_to_int32(x: Numbers) -> Numbers:
    """NaN and what is out of range give the least integer, as on x86."""
    whole = (x < 0).choose(x.apply("ceil"), x.apply("floor"))
    return (whole.apply("abs") < 2.0**31).choose(whole, -(2.0**31)).to(I32)


def _truncated_to_int64(x: Numbers) -> Numbers:
    """In three parts of 21 bits, since TOSA casts a float to at most 32."""
    fits = x.apply("abs") < 2.0**63
    rest, parts = fits.choose(x.apply("abs"), 0.0), []
    for shift in 42, 21, 0:
        part = (rest * 2.0**-shift).apply("floor")
        rest = rest - part * 2.0**shift
        parts.append(part.to(I32, I64) * 2**shift)
    size = parts[0] + parts[1] + parts[2]
    return fits.choose((x < 0).choose(size * -1, size), -(2**63))


def _nearest_float(x: Numbers) -> Numbers:
    """Of an int64, as the sum of two exact halves. A large one first loses 16 bits, to an odd number if any is set."""
    large = (x > 2**47) | (x < -(2**47))
    lost = x.combine("bitwise_and", 2**16 - 1).min(1)
    x = large.choose(shifted_right(x, 16).combine("bitwise_or", lost), x)
    high, low = shifted_right(x, 24).to(I32, F32), x.combine("bitwise_and", 2**24 - 1).to(I32, F32)
    return (high * 2.0**24 + low) * large.choose(2.0**16, 1.0)


def shifted_right(x: Numbers, count: Numbers | int) -> Numbers:
    given = [x.value, x.like(count).value]
    return Numbers(emit("tosa.arithmetic_right_shift", given, tosa.broadcast_type(*given), round=False))

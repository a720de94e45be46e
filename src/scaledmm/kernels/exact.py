"""IEEE float32 arithmetic, subnormals included, on scalars and vectors.

A GPU may flush subnormal operands and results to zero. Here the hardware only ever sees normal numbers.
"""

from __future__ import annotations

from scaledmm.ir.types import F32, I32
from scaledmm.ir.values import Value, as_value, fma, select

MANTISSA_BITS, BIAS = 23, 127
SIGN, MAGNITUDE, MANTISSA = 0x80000000, 0x7FFFFFFF, 0x007FFFFF
LEAST_NORMAL, ONE, INFINITY, NAN = 0x00800000, 0x3F800000, 0x7F800000, 0x7FC00000
LIFT = 64


def magnitude(x: Value) -> Value:
    """The bits of |x|. As integers they are ordered like the numbers, with NaN on top."""
    return x.bitcast(I32) & MAGNITUDE


def power_of_two(exponent: Value) -> Value:
    """Exact for the exponents of normal float32 values."""
    return (exponent + BIAS << MANTISSA_BITS).bitcast(F32)


def is_nan(x: Value) -> Value:
    return magnitude(x) > INFINITY


def is_zero(x: Value) -> Value:
    """LLVM would turn a test of the bits into a float comparison, which takes a subnormal for zero."""
    return lift(x).eq(0.0)


def is_tiny(x: Value) -> Value:
    """Whether `lift(x)` is below 1."""
    return magnitude(x) < BIAS - LIFT << MANTISSA_BITS


def lift(x: Value) -> Value:
    """x * 2^LIFT, which is never subnormal."""
    size = magnitude(x)
    subnormal = size.to(F32, signed=True) * 2.0 ** (LIFT - 149)
    return select(size < LEAST_NORMAL, _with_sign(subnormal.bitcast(I32), x), x * 2.0**LIFT)


def lift_if_tiny(x: Value, y: Value) -> tuple[Value, Value, Value]:
    """Whether both are tiny, and the two with the same order and ratio, such that no flush changes their sum."""
    tiny = is_tiny(x) & is_tiny(y)
    return tiny, select(tiny, lift(x), x), select(tiny, lift(y), y)


def add(x: Value, y: Value) -> Value:
    tiny, x, y = lift_if_tiny(x, y)
    total = x + y
    return join(total, select(tiny, as_value(-LIFT, total.type.holding(I32)), 0))


def multiply(x: Value, y: Value | float) -> Value:
    (left, left_exponent), (right, right_exponent) = split(x), split(as_value(y, x.type))
    product = left * right
    return join(product, left_exponent + right_exponent, fma(left, right, product * -1.0) * product)


def divide(x: Value, y: Value | float) -> Value:
    (left, left_exponent), (right, right_exponent) = split(x), split(as_value(y, x.type))
    quotient = left / right
    return join(quotient, left_exponent - right_exponent, fma(quotient * -1.0, right, left) * left)


def split(x: Value) -> tuple[Value, Value]:
    """A significand of magnitude in [1, 2), and an exponent. Zeros, infinities and NaN are their own significand."""
    size = magnitude(x)
    subnormal = size < LEAST_NORMAL
    bits = select(subnormal, size.to(F32, signed=True).bitcast(I32), size)
    exponent = (bits >> MANTISSA_BITS) - BIAS
    significand = select(_is_special(size), x, _with_sign(bits & MANTISSA | ONE, x))
    return significand, select(subnormal, exponent - 149, exponent)


def join(x: Value, exponent: Value, excess: Value | None = None) -> Value:
    """x * 2^exponent, rounded once. If x was itself rounded, `excess` has the sign of |true x| - |x|."""
    size = magnitude(x)
    biased = (size >> MANTISSA_BITS) + exponent
    quarters = (size & MANTISSA | LEAST_NORMAL) << 2
    if excess is not None:
        quarters = quarters + (excess > 0.0).to(I32) - (excess < 0.0).to(I32)
    subnormal = round_off(quarters, (3 - biased).max(3).min(28))
    bits = select(biased > 254, INFINITY, select(biased < 1, subnormal, size + (exponent << MANTISSA_BITS)))
    return select(_is_special(size), x, _with_sign(bits, x))


def round_off(bits: Value, count: Value | int) -> Value:
    """Drops the low `count` bits, to nearest even."""
    half = 1 << count - 1 if isinstance(count, int) else as_value(1, bits.type) << count - 1
    return (bits + (half - 1) + (bits >> count & 1)) >> count


def _is_special(size: Value) -> Value:
    """Zero, infinite or NaN, as one range so that it stays an integer test."""
    return (size - 1 & MAGNITUDE) >= INFINITY - 1


def _with_sign(size: Value, x: Value) -> Value:
    return (size | x.bitcast(I32) & SIGN).bitcast(F32)

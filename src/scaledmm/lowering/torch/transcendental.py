"""Mathematical functions on float32 and float64. IREE links no library for float64, so those are series."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from scaledmm.ir.types import F32, F64, I32, I64, Type
from scaledmm.ir.values import Value, as_value, emit, select
from scaledmm.kernels import exact

_LN2_PARTS = (0.6931471805599453, 2.3190468138462996e-17)  # float64 numbers whose sum is ln 2
_FRACTION_BITS = 1152
_TURNS_PER_RADIAN = int(  # the first bits of 1 / (2 pi) after the point
    "28be60db9391054a7f09d5f47d4d377036d8a5664f10e4107f9458eaf7aef1586dc91b8e909374b801924bba827464873f877ac72c4a69cf"
    "ba208d7d4baed1213a671c09ad17df904e64758e60d4ce7d272117e2ef7e4a0ec7fe25fff7816603fbcbc462d6829b47db4d9fb3c9f2c26d"
    "d3d18fd9a797fa8b5d49eeb1faf97c5ecf41ce7de294a4ba9afed7ec47e35742",
    16,
)


def builtin(name: str, *operands: Value) -> Value:
    return emit(f"math.{name}", operands, operands[0].type)


def bits_of(x: Value) -> Value:
    return x.bitcast(Type(f"i{x.type.bits}"))


def split(x: Value) -> tuple[Value, Value]:
    """Two i64, such that |x| is significand * 2^exponent."""
    mantissa_bits, bias = (23, 127) if x.type == F32 else (52, 1023)
    bits = bits_of(builtin("absf", x)).to(I64)
    field = (bits >> mantissa_bits).max(1)  # a subnormal has the least normal exponent, and no leading one
    return bits - (field - 1 << mantissa_bits), field - (bias + mantissa_bits)


def scaled(x: Value, exponent: Value) -> Value:
    """x * 2^exponent, for an i64 exponent of up to twice the type's range."""
    mantissa_bits, bias = (23, 127) if x.type == F32 else (52, 1023)
    half = exponent.shift_right_signed(1)
    for part in half, exponent - half:
        x = x * (part + bias << mantissa_bits).to(Type(f"i{x.type.bits}")).bitcast(x.type)
    return x


def _series(x: Value, coefficients: Sequence[float]) -> Value:
    """Of the powers of `x` from 0 up."""
    *rest, last = (as_value(coefficient, x.type) for coefficient in coefficients)
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(rest), last)


def _iree_has_float32(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: builtin(function.__name__, x) if x.type == F32 else function(x)


def exp(x: Value) -> Value:
    if x.type == F32:  # IREE's gives no subnormal
        low = x < -64.0
        return builtin("exp", select(low, x + 32.0, x)) * select(low, as_value(math.exp(-32), F32), 1.0)
    rest = select(x.ne(x), 0.0, x.max(-750.0).min(750.0))
    whole = builtin("floor", rest * (1 / math.log(2)) + 0.5)
    for part in _LN2_PARTS:
        rest = _minus_product(rest, whole, part)
    power = scaled(_series(rest, [1 / math.factorial(n) for n in range(15)]), whole.to(I32, True).to(I64, True))
    return select(x.ne(x), x, power)


def _minus_product(x: Value, whole: Value, factor: float) -> Value:
    """Exact for a small whole number, with no fused operation, which older CPUs lack for float64."""
    upper = math.ldexp(round(math.ldexp(factor, 32)), -32)
    return x - whole * upper - whole * (factor - upper)


def exp2(x: Value) -> Value:
    """Exact at every integer."""
    limit = 200.0 if x.type == F32 else 1100.0
    bounded = select(x.ne(x), 0.0, x.max(-limit).min(limit))
    whole = builtin("floor", bounded + 0.5)
    fraction, exponent = bounded - whole, whole.to(I32, signed=True)
    power = select(fraction.eq(0.0), 1.0, exp(fraction * math.log(2)))
    return select(x.ne(x), x, exact.join(power, exponent) if x.type == F32 else scaled(power, exponent.to(I64, True)))


def expm1(x: Value) -> Value:
    terms = 9 if x.type == F32 else 16
    return select(
        builtin("absf", x) < 0.5, x * _series(x, [1 / math.factorial(n + 1) for n in range(terms)]), exp(x) - 1
    )


def _around_one(x: Value) -> tuple[Value, Value]:
    """x as m * 2^e with m near 1. Zeros, infinities and NaN are their own m."""
    if x.type == F32:
        significand, exponent = exact.split(x)
    else:
        tiny = x < 2.0**-1000
        whole, wide = split(select(tiny, x * 2.0**64, x))
        wide = select(tiny, wide - 64, wide)
        ordinary = (x > 0.0) & (x < math.inf)
        significand, exponent = select(ordinary, whole.to(F64, True) * 2.0**-52, x), wide.to(I32) + 52
    upper = significand > math.sqrt(2)
    return select(upper, significand * 0.5, significand), (exponent + upper.to(I32)).to(x.type, signed=True)


def log(x: Value) -> Value:
    if x.type == F32:  # IREE's takes no subnormal
        tiny = x < 2.0**-126
        return builtin("log", select(tiny, x * 2.0**32, x)) - select(tiny, as_value(32 * math.log(2), F32), 0.0)
    significand, exponent = _around_one(x)
    ratio = (significand - 1) / (significand + 1)
    ordinary = ratio * _series(ratio * ratio, [2 / (2 * n + 1) for n in range(12)]) + exponent * math.log(2)
    return select(x < 0.0, math.nan, select(x.eq(0.0), -math.inf, select(x < math.inf, ordinary, x)))


def log2(x: Value) -> Value:
    """Exact at every power of two, and rounded well beside one, where `floor` and `ceil` would show an error."""
    significand, exponent = _around_one(x)
    return exponent + (builtin("log2", significand) if x.type == F32 else log(significand) * (1 / math.log(2)))


def log10(x: Value) -> Value:
    """As `log2`, at and beside a power of ten, so that its floor counts digits."""
    limit, factor = 38 if x.type == F32 else 308, math.log10(math.e)
    rough = log(x) * factor
    whole = builtin("floor", select(rough.ne(rough), 0.0, rough.max(-limit).min(limit)) + 0.5)
    count, power = builtin("absf", whole).to(I32, signed=True), as_value(1.0, x.type)
    for bit in range(limit.bit_length()):
        power = power * select((count >> bit & 1).eq(1), as_value(10.0 ** (1 << bit), x.type), 1.0)
    return whole + log(select(whole < 0.0, x * power, x / power)) * factor


def log1p(x: Value) -> Value:
    """Kahan's way: the quotient undoes the rounding of 1 + x."""
    rounded = x + 1
    return select(rounded.eq(1.0) | x.eq(math.inf), x, log(rounded) * (x / (rounded - 1)))


@_iree_has_float32
def tanh(x: Value) -> Value:
    grown = expm1(x.max(-20.0).min(20.0) * 2)
    return grown / (grown + 2)


def atan(x: Value) -> Value:
    size = builtin("absf", x)
    small = select(size > 1.0, 1.0 / size, size)
    for _ in range(2):  # each halves the angle
        small = small / (builtin("sqrt", small * small + 1) + 1)
    angle = small * _series(small * small, [4 * (-1) ** n / (2 * n + 1) for n in range(6 if x.type == F32 else 12)])
    return builtin("copysign", select(size > 1.0, math.pi / 2 - angle, angle), x)


@_iree_has_float32
def erf(x: Value) -> Value:
    size = builtin("absf", x)
    coefficients = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(26)]
    return select(size < 1.5, x * _series(x * x, coefficients), builtin("copysign", 1 - _erfc_of_large(size), x))


def quick_erf(x: Value) -> Value:
    """In float32, a rational function that is within 4e-7, in a third of the instructions of IREE's erf."""
    if x.type != F32:
        return erf(x)
    above = _series(x * x, [1.12837915, 0.190406961, 0.0527487931, 0.00376563938, 0.000284883435, 2.05008616e-06])
    below = _series(x * x, [1.0, 0.502076517, 0.11410932, 0.0149692614, 0.00116254133, 3.80917406e-05])
    return select(builtin("absf", x) >= 3.92, builtin("copysign", as_value(1.0, F32), x), x * above / below)


def erfc(x: Value) -> Value:
    return select(x < 1.5, 1 - erf(x), _erfc_of_large(x))


def _erfc_of_large(x: Value) -> Value:
    """Laplace's continued fraction, from 1.5 up."""
    fraction = x
    for n in range(24 if x.type == F32 else 100, 0, -1):
        fraction = x + n / 2 / fraction
    return exp(x * x * -1.0) / (fraction * math.sqrt(math.pi))


def sin(x: Value) -> Value:
    size = _sine(builtin("absf", x), 0)
    return select(bits_of(x) < 0, size * -1.0, size)


def cos(x: Value) -> Value:
    return _sine(builtin("absf", x), 1)


def _sine(x: Value, quarters_ahead: int) -> Value:
    turn = _fraction_of_turn(x)
    quarters, small = turn + (1 << 61) >> 62, x < math.pi / 4
    angle = select(small, x, (turn - (quarters << 62)).to(x.type, signed=True) * (math.tau * 2.0**-64))
    quarters = select(small, 0, quarters.to(I32)) + quarters_ahead
    terms = range(6 if x.type == F32 else 10)
    sine = angle * _series(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cosine = _series(angle * angle, [(-1) ** n / math.factorial(2 * n) for n in terms])
    size = select((quarters & 1).eq(0), sine, cosine)
    return select(x < math.inf, select((quarters & 2).eq(0), size, size * -1.0), math.nan)


def _fraction_of_turn(x: Value) -> Value:
    """x / (2 pi) modulo 1, in 64 bits, by Payne and Hanek's method. IREE's is off by 1e-3 at a long context's end."""
    significand, exponent = split(x)
    start = exponent.max(-64) + 64  # in the bits of 1 / (2 pi), with one word of zeros before them
    words = [_TURNS_PER_RADIAN >> shift & 2**64 - 1 for shift in range(_FRACTION_BITS, -1, -64)]

    def word(ahead: int) -> Value:
        chosen = as_value(words[ahead], I64)
        for index in range(1, 3 if x.type == F32 else 17):
            chosen = select(start >= 64 * index, words[index + ahead], chosen)
        return chosen

    first, second, third, shift = word(0), word(1), word(2), start & 63
    upper, lower = (left << shift | right >> 1 >> 63 - shift for left, right in ((first, second), (second, third)))
    middle = (significand & 0xFFFFFFFF) * (lower >> 32) >> 32
    if x.type == F64:
        middle = middle + (significand >> 32) * (lower >> 32) + ((significand >> 32) * (lower & 0xFFFFFFFF) >> 32)
    return significand * upper + middle


def power(base: Value, exponent: Value) -> Value:
    """IREE takes exp(exponent * log(base)), which is right only for a finite, positive base."""
    size = builtin("absf", base)
    result = select(size.eq(2.0), exp2(exponent), exp(exponent * log(size)))
    result = select(exponent.eq(0.0) | (size.eq(1.0) & (exponent.eq(exponent) | base.eq(1.0))), 1.0, result)
    whole = builtin("floor", exponent).eq(exponent)
    odd = whole & (builtin("floor", exponent * 0.5) * 2.0).ne(exponent)
    undefined = (base < 0.0) & (base > -math.inf) & ~whole
    return select(undefined, math.nan, select(odd, builtin("copysign", result, base), result))

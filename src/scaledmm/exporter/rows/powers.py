"""Powers, logarithms and the like, of float32. TOSA's own power is defined only for a positive, finite base."""

from __future__ import annotations

import functools
import math

from scaledmm.kernels.tosa.arithmetic import Numbers

_HALVINGS = (64, 32, 16, 8, 4, 2, 1)


def is_ordinary(x: Numbers) -> Numbers:
    """Neither 0, an infinity nor NaN."""
    size = x.apply("abs")
    return (size > 0) & (size < math.inf)


def split(x: Numbers) -> tuple[Numbers, Numbers]:
    """An ordinary |x| as m * 2^e, with m from 1 to below 2. Any other is taken for 1."""
    size, exponent = is_ordinary(x).choose(x.apply("abs"), 1.0), x.like(0)
    for _ in range(2):
        small = size < 1
        size, exponent = size * small.choose(2.0**75, 1.0), exponent - small.choose(75.0, 0.0)
    for shift in _HALVINGS:
        large = size >= 2.0**shift
        size, exponent = size * large.choose(2.0**-shift, 1.0), exponent + large.choose(shift, 0.0)
    return size, exponent


def scaled(x: Numbers, exponent: Numbers) -> Numbers:
    """x * 2^exponent, for a moderate x and a whole exponent. Only the last product can round."""
    rest, factors, is_up = exponent.apply("abs"), [], exponent > 0
    for shift in 64, *_HALVINGS:
        taken = rest >= shift
        factors.append(taken.choose(is_up.choose(2.0**shift, 2.0**-shift), 1.0))
        rest = rest - taken.choose(shift, 0.0)
    return functools.reduce(Numbers.__mul__, reversed(factors), x)


def sqrt(x: Numbers) -> Numbers:
    has_root = (x > 0) & (x < math.inf)
    return has_root.choose(has_root.choose(x, 1.0).combine("pow", 0.5), (x < 0).choose(math.nan, x))


def power(base: Numbers, exponent: Numbers) -> Numbers:
    size, is_finite = base.apply("abs"), exponent.apply("abs") < math.inf
    ordinary = is_ordinary(base).choose(size, 1.0).combine("pow", is_finite.choose(exponent, 0.0))
    extreme = ((size > 1) ^ (exponent < 0)).choose(math.inf, 0.0)
    result = (is_ordinary(base) & is_finite | size.eq(1)).choose(ordinary, extreme)
    is_whole = exponent.apply("floor").eq(exponent)
    is_odd = is_whole & ~((exponent * 0.5).apply("floor") * 2).eq(exponent)
    result = (is_odd & (base.min(base.apply("reciprocal")) < 0)).choose(result * -1.0, result)
    is_undefined = (base < 0) & (base > -math.inf) & ~is_whole | ~base.eq(base) | ~exponent.eq(exponent)
    return (exponent.eq(0) | base.eq(1)).choose(1.0, is_undefined.choose(math.nan, result))


def exp2(x: Numbers) -> Numbers:
    is_number = x.eq(x)
    return is_number.choose(x.like(2).combine("pow", is_number.choose(x, 0.0).clamp(200)), x)


def expm1(x: Numbers) -> Numbers:
    series = functools.reduce(
        lambda total, n: total * x + 1 / math.factorial(n), range(9, 0, -1), x.like(1 / math.factorial(10))
    )
    return x.apply("abs").if_above(0.5, x.apply("exp") - 1, series * x)


def log1p(x: Numbers) -> Numbers:
    """Kahan's way: the quotient undoes the rounding of 1 + x."""
    rounded = x + 1
    undoing = x.apply("abs").if_above(0.5, 1.0, x * (rounded - 1).apply("reciprocal"))
    return rounded.eq(1).choose(x, rounded.apply("log") * undoing)


def log2(x: Numbers) -> Numbers:
    """Exact at every power of two."""
    size, exponent = split(x)
    upper = size > math.sqrt(2)
    found = (size * upper.choose(0.5, 1.0)).apply("log") * math.log2(math.e) + (exponent + upper.choose(1.0, 0.0))
    return (is_ordinary(x) & (x > 0)).choose(found, x.apply("log"))


def log10(x: Numbers) -> Numbers:
    """Exact at the powers of ten that float32 holds."""
    return functools.reduce(
        lambda found, n: x.eq(10**n).choose(n, found), range(1, 11), x.apply("log") * math.log10(math.e)
    )


def integer_power(base: Numbers, exponent: Numbers) -> Numbers:
    """By squaring. A negative power is 0, unless the base is 1 or -1."""
    found, square = base.like(1), base
    for bit in range(base.value.type.bits - 1):
        found, square = exponent.combine("bitwise_and", 2**bit).eq(0).choose(found, found * square), square * square
    return ((exponent < 0) & ~base.eq(1) & ~base.eq(-1)).choose(0, found)


def log_add_exp(x: Numbers, y: Numbers) -> Numbers:
    high = x.max(y)
    return high.apply("abs").eq(math.inf).choose(high, high + log1p((x.min(y) - high).apply("exp")))


def atan(x: Numbers) -> Numbers:
    """Its series, about the nearest multiple of a quarter of pi."""
    size, low, high = x.apply("abs"), math.tan(math.pi / 8), math.tan(3 * math.pi / 8)
    near = size.if_above(low, (size - 1) * (size + 1).apply("reciprocal"), size)
    near = size.if_above(high, size.apply("reciprocal") * -1.0, near)
    square = near * near
    series = functools.reduce(
        lambda total, n: total * square + (-1) ** n / (2 * n + 1), range(8, -1, -1), x.like(-1 / 19)
    )
    angle = near * series + size.if_above(high, math.pi / 2, size.if_above(low, math.pi / 4, 0.0))
    return (x < 0).choose(angle * -1.0, angle)


def erfc(x: Numbers) -> Numbers:
    """By Laplace's continued fraction, where 1 - erf(x) would lose its digits."""
    fraction = functools.reduce(lambda rest, n: x + rest.apply("reciprocal") * (n / 2), range(16, 0, -1), x)
    tail = (x * x * -1.0).apply("exp") * (fraction * math.sqrt(math.pi)).apply("reciprocal")
    return x.if_above(1.5, tail, x.like(1) - x.apply("erf"))

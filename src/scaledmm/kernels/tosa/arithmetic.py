"""Float32 arithmetic that TOSA lacks, from its sums and products: division, and rounding to powers of two.

TOSA has no bitcast, and its reciprocal may be off in the last place. Each product whose rounding would matter here is
exact, so a back end may fuse it with a sum.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.ir import tosa
from scaledmm.ir.types import F32, I1, I32, tensor
from scaledmm.ir.values import Value, emit, scalar_attribute

_LARGEST_QUOTIENT = 2.0**100  # leaves room to split it
_WHOLE_NUMBERS = 1.5 * 2.0**23  # a float32 sum with this keeps no fraction


@dataclass(frozen=True)
class Numbers:
    """A TOSA tensor, mostly of float32. Those of one expression have one rank, and a number stands for a constant."""

    value: Value

    def __add__(self, other: Numbers | float) -> Numbers:
        return self.combine("add", other)

    def __sub__(self, other: Numbers | float) -> Numbers:
        return self.combine("sub", other)

    def __mul__(self, other: Numbers | float) -> Numbers:
        return Numbers(tosa.mul(self.value, self.like(other).value))

    def max(self, other: Numbers | float) -> Numbers:
        return self.combine("maximum", other)

    def min(self, other: Numbers | float) -> Numbers:
        return self.combine("minimum", other)

    def clamp(self, limit: float) -> Numbers:
        return Numbers(tosa.clamp(self.value, limit))

    def apply(self, name: str) -> Numbers:
        return Numbers(emit(f"tosa.{name}", [self.value], self.value.type))

    def largest(self, axis: int) -> Numbers:
        shape = tuple(1 if index == axis else size for index, size in enumerate(self.value.type.shape))
        return Numbers(emit("tosa.reduce_max", [self.value], tensor(shape, F32), axis=scalar_attribute(axis, I32)))

    def through(self, dtype: DType) -> Numbers:
        """Rounded by a cast, which does not saturate."""
        return self.to(dtype, dtypes.F32)

    def if_above(self, limit: Numbers | float, yes: Numbers | float, no: Numbers | float) -> Numbers:
        bound, yes, no = map(self.like, (limit, yes, no))
        return (self > bound).choose(yes, no)

    def __gt__(self, other: Numbers | float) -> Numbers:
        return self._test("greater", other)

    def __ge__(self, other: Numbers | float) -> Numbers:
        return self._test("greater_equal", other)

    def __lt__(self, other: Numbers | float) -> Numbers:
        return self.like(other) > self

    def eq(self, other: Numbers | float) -> Numbers:
        return self._test("equal", other)

    def __and__(self, other: Numbers) -> Numbers:
        return self.combine("logical_and", other)

    def __or__(self, other: Numbers) -> Numbers:
        return self.combine("logical_or", other)

    def __xor__(self, other: Numbers) -> Numbers:
        return self.combine("logical_xor", other)

    def __invert__(self) -> Numbers:
        return self.apply("logical_not")

    def choose(self, yes: Numbers | float, no: Numbers | float) -> Numbers:
        """By these conditions. Two plain numbers give float32."""
        like = next((each for each in (yes, no) if isinstance(each, Numbers)), None)
        unit = tosa.unit_type(self.value).holding(F32) if like is None else tosa.unit_type(like.value)
        choices = [each.value if isinstance(each, Numbers) else tosa.const(each, unit) for each in (yes, no)]
        return Numbers(emit("tosa.select", [self.value, *choices], tosa.broadcast_type(*choices, self.value)))

    def to(self, *steps: DType) -> Numbers:
        """By TOSA's casts, one after another."""
        return Numbers(functools.reduce(tosa.cast, steps, self.value))

    def like(self, other: Numbers | float) -> Numbers:
        if isinstance(other, Numbers):
            return other
        return Numbers(tosa.const(other, tosa.unit_type(self.value)))

    def _test(self, name: str, other: Numbers | float) -> Numbers:
        given = [self.value, self.like(other).value]
        return Numbers(emit(f"tosa.{name}", given, tosa.broadcast_type(*given).holding(I1)))

    def combine(self, name: str, other: Numbers | float) -> Numbers:
        given = [self.value, self.like(other).value]
        return Numbers(emit(f"tosa.{name}", given, tosa.broadcast_type(*given)))


_Float = TypeVar("_Float", Numbers, np.float32)


def moderators(size: Numbers) -> tuple[Numbers, Numbers]:
    """A power of two that brings a magnitude well inside float32's range, and its inverse."""
    first, second = (
        size.if_above(2.0**40, 2.0**-shift, size.if_above(2.0**-40, 1.0, 2.0**shift)) for shift in (64, -64)
    )
    return first, second


def divide(x: Numbers, divisor: Numbers) -> Numbers:
    """As IEEE 754 rounds it, for a positive divisor and a quotient from 2^-40 to 2^100. Others stay small, or large."""
    factor, _ = moderators(divisor)
    return divide_moderate(x * factor, divisor * factor)


def divide_by_number(size: Numbers, divisor: float) -> Numbers:
    factor, inverse = moderators(size)
    return divide_moderate(size * factor, divisor) * inverse


def divide_moderate(x: Numbers, divisor: Numbers | float) -> Numbers:
    """Corrects the product with the reciprocal by its remainder, which Dekker's product gives exactly."""
    if isinstance(divisor, Numbers):
        reciprocal, divisor_halves = divisor.apply("reciprocal"), [*_halves(divisor)]
    else:
        reciprocal = x.like(1 / divisor)
        divisor_halves = [x.like(float(half)) for half in _halves(np.float32(divisor)) if half]
    quotient, remainder = (x * reciprocal).clamp(_LARGEST_QUOTIENT), x
    for half in _halves(quotient):
        for other in divisor_halves:
            remainder = remainder - half * other
    return quotient + remainder * reciprocal


def _halves(x: _Float) -> tuple[_Float, _Float]:
    """Veltkamp's split into two numbers of 12 bits, whose products are exact."""
    spread = x * 2.0**12 + x
    high = spread - (spread - x)
    return high, x - high


def power_above(size: Numbers) -> Numbers:
    """The least power of two that is at least a moderate magnitude; 0 for 0. The method is Rump's."""
    large = size * 2.0**24
    return (((large + size) - large).apply("abs")).max(size)


def power_below(size: Numbers) -> Numbers:
    above = power_above(size)
    return above.if_above(size, above * 0.5, above)


def rounded_to(x: Numbers, dtype: DType) -> Numbers:
    """To the nearest even value of a low-precision type, saturating at its largest."""
    x, encoding = x.clamp(dtype.largest), dtype.encoding
    if encoding is None:
        return (x + _WHOLE_NUMBERS * dtype.least) - _WHOLE_NUMBERS * dtype.least
    if dtype in tosa.ORDINARY_FP8:
        return x.through(dtype)
    binade = (power_above(x.apply("abs")) * 0.5).max(2.0 ** (1 - encoding.bias))
    offset = binade * (_WHOLE_NUMBERS * 2.0**-encoding.mantissa_bits)
    return (x + offset) - offset

"""Float32 arithmetic that TOSA lacks, from its sums and products: division, and rounding to powers of two.

TOSA has no bitcast, and its reciprocal may be off in the last place. Each product whose rounding would matter here is
exact, so a back end may fuse it with a sum.
"""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.core import dtypes
from scaledmm.core.dtypes import DType
from scaledmm.ir import tosa
from scaledmm.ir.types import F32, I32, Type, tensor
from scaledmm.ir.values import Value, emit, scalar_attribute

_LARGEST_QUOTIENT = 2.0**100  # leaves room to split it
_WHOLE_NUMBERS = 1.5 * 2.0**23  # a float32 sum with this keeps no fraction


@dataclass(frozen=True)
class Floats:
    """A float32 tensor. The tensors of one expression have one rank, and a number stands for a constant."""

    value: Value

    def __add__(self, other: Floats | float) -> Floats:
        return self._with("add", other)

    def __sub__(self, other: Floats | float) -> Floats:
        return self._with("sub", other)

    def __mul__(self, other: Floats | float) -> Floats:
        return Floats(tosa.mul(self.value, self.like(other).value))

    def max(self, other: Floats | float) -> Floats:
        return self._with("maximum", other)

    def min(self, other: Floats | float) -> Floats:
        return self._with("minimum", other)

    def clamp(self, limit: float) -> Floats:
        return Floats(tosa.clamp(self.value, limit))

    def apply(self, name: str) -> Floats:
        return Floats(emit(f"tosa.{name}", [self.value], self.value.type))

    def largest(self, axis: int) -> Floats:
        shape = tuple(1 if index == axis else size for index, size in enumerate(self.value.type.shape))
        return Floats(emit("tosa.reduce_max", [self.value], tensor(shape, F32), axis=scalar_attribute(axis, I32)))

    def through(self, dtype: DType) -> Floats:
        """Rounded by a cast, which does not saturate."""
        return Floats(tosa.cast(tosa.cast(self.value, dtype), dtypes.F32))

    def if_above(self, limit: Floats | float, yes: Floats | float, no: Floats | float) -> Floats:
        bound, choices = self.like(limit).value, [self.like(each).value for each in (yes, no)]
        above = emit("tosa.greater", [self.value, bound], tosa.broadcast_type(self.value, bound).holding(Type("i1")))
        return Floats(emit("tosa.select", [above, *choices], tosa.broadcast_type(*choices, above)))

    def like(self, other: Floats | float) -> Floats:
        if isinstance(other, Floats):
            return other
        return Floats(tosa.const(other, tosa.unit_type(self.value)))

    def _with(self, name: str, other: Floats | float) -> Floats:
        given = [self.value, self.like(other).value]
        return Floats(emit(f"tosa.{name}", given, tosa.broadcast_type(*given)))


def moderators(size: Floats) -> tuple[Floats, Floats]:
    """A power of two that brings a magnitude well inside float32's range, and its inverse."""
    first, second = (
        size.if_above(2.0**40, 2.0**-shift, size.if_above(2.0**-40, 1.0, 2.0**shift)) for shift in (64, -64)
    )
    return first, second


def divide(x: Floats, divisor: Floats) -> Floats:
    """As IEEE 754 rounds it, for a positive divisor and a quotient from 2^-40 to 2^100. Others stay small, or large."""
    factor, _ = moderators(divisor)
    return divide_moderate(x * factor, divisor * factor)


def divide_by_number(size: Floats, divisor: float) -> Floats:
    factor, inverse = moderators(size)
    return divide_moderate(size * factor, size.like(divisor)) * inverse


def divide_moderate(x: Floats, divisor: Floats) -> Floats:
    """Corrects the product with the reciprocal by its remainder, which Dekker's product gives exactly."""
    reciprocal = divisor.apply("reciprocal")
    quotient, remainder = (x * reciprocal).clamp(_LARGEST_QUOTIENT), x
    divisor_halves = _halves(divisor)
    for half in _halves(quotient):
        for other in divisor_halves:
            remainder = remainder - half * other
    return quotient + remainder * reciprocal


def _halves(x: Floats) -> tuple[Floats, Floats]:
    """Veltkamp's split into two numbers of 12 bits, whose products are exact."""
    spread = x * 2.0**12 + x
    high = spread - (spread - x)
    return high, x - high


def power_above(size: Floats) -> Floats:
    """The least power of two that is at least a moderate magnitude; 0 for 0. The method is Rump's."""
    large = size * 2.0**24
    return (((large + size) - large).apply("abs")).max(size)


def power_below(size: Floats) -> Floats:
    above = power_above(size)
    return above.if_above(size, above * 0.5, above)


def rounded_to(x: Floats, dtype: DType, top: float) -> Floats:
    """To the nearest even value of a low-precision type, saturating at `top`."""
    x, encoding = x.clamp(top), dtype.encoding
    if encoding is None:
        return (x + _WHOLE_NUMBERS) - _WHOLE_NUMBERS
    if dtype in tosa.ORDINARY_FP8:
        return x.through(dtype)
    binade = (power_above(x.apply("abs")) * 0.5).max(2.0 ** (1 - encoding.bias))
    offset = binade * (_WHOLE_NUMBERS * 2.0**-encoding.mantissa_bits)
    return (x + offset) - offset

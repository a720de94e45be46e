"""Dynamic sizes, and Python's integer arithmetic on them, in TOSA's shape extension."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from scaledmm.ir import tosa
from scaledmm.ir.values import Value, emit

_Natural = int | Value  # the second is a shape of one size


@dataclass(frozen=True)
class Extent:
    """An integer that only a call knows. TOSA computes on sizes that are not negative, so it is a difference of two."""

    plus: _Natural
    minus: _Natural = 0

    def __add__(self, other: Size) -> Extent:
        other = _extent(other)
        return Extent(_sum(self.plus, other.plus), _sum(self.minus, other.minus))

    def __neg__(self) -> Extent:
        return Extent(self.minus, self.plus)

    def __sub__(self, other: Size) -> Extent:
        return self + -other

    def __rsub__(self, other: int) -> Extent:
        return -self + other

    def __mul__(self, other: Size) -> Extent:
        other = _extent(other)
        alike = _sum(_product(self.plus, other.plus), _product(self.minus, other.minus))
        return Extent(alike, _sum(_product(self.plus, other.minus), _product(self.minus, other.plus)))

    def __floordiv__(self, divisor: Size) -> Extent:
        """By a positive divisor, of which enough multiples are added to make the dividend natural."""
        if divisor == 1:
            return self
        raised = _natural(self + Extent(self.minus) * divisor)
        return Extent(_apply("div_floor", raised, _natural(divisor)), self.minus)

    def __rfloordiv__(self, dividend: int) -> Extent:
        return _extent(dividend) // self

    __radd__ = __add__
    __rmul__ = __mul__


Size = int | Extent


def larger(first: Size, second: Size) -> Size:
    if isinstance(first, int) and isinstance(second, int):
        return max(first, second)
    if 0 in (first, second) and is_natural(first) and is_natural(second):
        return first + second
    return _extreme("max", _extent(first), _extent(second))


def smaller(first: Size, second: Size) -> Size:
    if isinstance(first, int) and isinstance(second, int):
        return min(first, second)
    if 0 in (first, second) and is_natural(first) and is_natural(second):
        return 0
    return _extreme("min", _extent(first), _extent(second))


def is_natural(size: Size) -> bool:
    """Whether it is known not to be negative."""
    return _extent(size).minus == 0


def size_of(x: Value, axis: int) -> Size:
    if (static := x.type.shape[axis]) is not None:
        return static
    return Extent(tosa.shape([tosa.size(x, axis)]))


def sizes_of(x: Value) -> list[Size]:
    return [size_of(x, axis) for axis in range(len(x.type.shape))]


def shape(sizes: Sequence[Size]) -> Value:
    """None of them may be negative."""
    return tosa.shape([_natural(size) for size in sizes])


def declared(sizes: Sequence[Size]) -> tuple[int | None, ...]:
    """As a type has them."""
    return tuple(size if isinstance(size, int) else None for size in sizes)


def _extent(size: Size) -> Extent:
    return Extent(max(size, 0), max(-size, 0)) if isinstance(size, int) else size


def _natural(size: Size) -> _Natural:
    if isinstance(size, int):
        return size
    return size.plus if size.minus == 0 else _apply("sub", size.plus, size.minus)


def _extreme(name: str, first: Extent, second: Extent) -> Extent:
    raised = _sum(first.plus, second.minus), _sum(second.plus, first.minus)
    return Extent(_apply(name, *raised), _sum(first.minus, second.minus))


def _sum(first: _Natural, second: _Natural) -> _Natural:
    if isinstance(first, int) and isinstance(second, int):
        return first + second
    return second if first == 0 else first if second == 0 else _apply("add", first, second)


def _product(first: _Natural, second: _Natural) -> _Natural:
    if isinstance(first, int) and isinstance(second, int):
        return first * second
    if 0 in (first, second):
        return 0
    return second if first == 1 else first if second == 1 else _apply("mul", first, second)


def _apply(name: str, *sizes: _Natural) -> Value:
    given = [tosa.shape([size]) for size in sizes]
    return emit(f"tosa.{name}_shape", given, given[0].raw.type)

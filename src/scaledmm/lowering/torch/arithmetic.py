"""What each elementwise operation computes, on numbers of 32 or 64 bits."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from scaledmm.core import dtypes
from scaledmm.core.dtypes import DType
from scaledmm.ir.types import F32, I32, Type
from scaledmm.ir.values import Value, as_value, emit, fma, select
from scaledmm.kernels import exact

Binary = Callable[[Value, Value], Value]
_FLOAT32 = (dtypes.F32,)
_TAU_PARTS = (6.2831854820251465, -1.7484555314695172e-07, -6.860498e-15)  # float32 numbers whose sum is 2 pi


@dataclass(frozen=True)
class Unit:
    """The basic operations. `comparable` gives two numbers that the hardware orders as it should `x` and `y`."""

    add: Binary
    multiply: Binary
    divide: Binary
    comparable: Callable[[Value, Value], tuple[Value, Value]]


HARDWARE = Unit(operator.add, operator.mul, operator.truediv, lambda x, y: (x, y))
SUBNORMAL_SAFE = Unit(exact.add, exact.multiply, exact.divide, lambda x, y: exact.lift_if_tiny(x, y)[1:])


@dataclass(frozen=True)
class Formula:
    """`compute` takes a unit and the operands, all of one type, but for conditions, which stay booleans."""

    compute: Callable[..., Value]
    always: bool = False  # whether IREE gets it wrong, or lacks it, on 32-bit types too
    compares: bool = False  # whether the operands meet in their promoted type, and not in the result's
    condition: int | None = None  # the position of a condition
    wide_scalar: bool = False  # whether eager keeps a scalar second operand in float32
    computes_in: tuple[DType, ...] = (dtypes.F32, dtypes.F64, dtypes.I32, dtypes.I64)


def _math(name: str, *operands: Value) -> Value:
    return emit(f"math.{name}", operands, operands[0].type)


def _negated(x: Value) -> Value:
    return emit("arith.negf", [x], x.type) if x.type.is_float else 0 - x


def _add(unit: Unit, x: Value, y: Value, alpha: Value | None = None) -> Value:
    return unit.add(x, y if alpha is None else unit.multiply(y, alpha))


def _subtract(unit: Unit, x: Value, y: Value, alpha: Value | None = None) -> Value:
    return _add(unit, x, _negated(y), alpha)


def _comparison(relation: Binary) -> Formula:
    return Formula(lambda unit, x, y: relation(*unit.comparable(x, y)), compares=True)


def _extreme(unit: Unit, x: Value, y: Value, beats: Binary) -> Value:
    """A NaN wins, and `x` wins a tie."""
    better = beats(*unit.comparable(y, x))
    return select(better | y.ne(y) if y.type.is_float else better, y, x)


def _clamp(unit: Unit, x: Value, low: Value | None, high: Value | None = None) -> Value:
    x = x if low is None else _extreme(unit, x, low, operator.gt)
    return x if high is None else _extreme(unit, x, high, operator.lt)


def _whole(name: str) -> Formula:
    """Rounding up or down, which depends on the sign of a subnormal."""
    return Formula(lambda unit, x: _math(name, unit.comparable(x, x)[0]), computes_in=_FLOAT32)


def _sign(unit: Unit, x: Value) -> Value:
    x = unit.comparable(x, x)[0]
    return (x > 0.0).to(F32) - (x < 0.0).to(F32)


def _shift_left(unit: Unit, x: Value, count: Value) -> Value:
    return select((count < 0) | (count >= x.type.bits), 0, x << (count & x.type.bits - 1))


def _shift_right(unit: Unit, x: Value, count: Value) -> Value:
    return x.shift_right_signed(select(count < 0, x.type.bits - 1, count.min(x.type.bits - 1)))


def _exp2(unit: Unit, x: Value) -> Value:
    """Exact at every integer."""
    bounded = x.max(-200.0).min(200.0)
    whole = _math("roundeven", bounded)
    fraction = bounded - whole
    power = exact.join(select(fraction.eq(0.0), 1.0, _math("exp2", fraction)), whole.to(I32, signed=True))
    return select(x.ne(x), x, power)


def _log2(unit: Unit, x: Value) -> Value:
    """Exact at every power of two, and rounded well beside one, where `floor` and `ceil` would show an error."""
    significand, exponent = exact.split(x)
    upper = significand > math.sqrt(2)
    return (exponent + upper.to(I32)).to(F32, signed=True) + _math(
        "log2", select(upper, significand * 0.5, significand)
    )


def _periodic(name: str) -> Formula:
    """IREE reduces the angle with a float32 pi, which is off by 1e-3 at the positions of a long context."""

    def compute(unit: Unit, x: Value) -> Value:
        turns = _math("roundeven", x * (1 / math.tau))
        for part in _TAU_PARTS:
            x = fma(turns, as_value(-part, x.type), x)
        return _math(name, x)

    return Formula(compute, always=True, computes_in=_FLOAT32)


def _integer_power(base: Value, exponent: Value) -> Value:
    """By squaring. A negative power is 0, unless the base is 1 or -1."""
    power, square = as_value(1, base.type), base
    for bit in range(base.type.bits):
        power, square = select((exponent >> bit & 1).eq(1), power * square, power), square * square
    return select((exponent < 0) & base.ne(1) & base.ne(-1), 0, power)


def _power(unit: Unit, base: Value, exponent: Value) -> Value:
    """IREE takes exp(exponent * log(base)), which is right only for a finite, positive base."""
    if not base.type.is_float:
        return _integer_power(base, exponent)
    size = _math("absf", base)
    power = select(size.eq(2.0), _exp2(unit, exponent), _math("powf", size, exponent))
    power = select(exponent.eq(0.0) | size.eq(1.0), 1.0, power)
    whole = _math("floor", exponent).eq(exponent)
    odd = whole & (_math("floor", exponent * 0.5) * 2.0).ne(exponent)
    undefined = (base < 0.0) & (base > -math.inf) & ~whole
    return select(undefined, math.nan, select(odd, _math("copysign", power, base), power))


# Eager computes these powers without `pow`, and so more exactly.
CONSTANT_POWERS: dict[float, Formula] = {
    1: Formula(lambda unit, x, _: x),
    2: Formula(lambda unit, x, _: unit.multiply(x, x)),
    3: Formula(lambda unit, x, _: unit.multiply(unit.multiply(x, x), x)),
    -1: Formula(lambda unit, x, _: unit.divide(as_value(1, x.type), x)),
    -2: Formula(lambda unit, x, _: unit.divide(as_value(1, x.type), unit.multiply(x, x))),
    0.5: Formula(lambda unit, x, _: _math("sqrt", x), always=True),
    -0.5: Formula(lambda unit, x, _: 1.0 / _math("sqrt", x), always=True),
}


def _bitwise(name: str, compute: Callable[[Unit, Value, Value], Value], dunder: str) -> dict[str, Formula]:
    return dict.fromkeys((f"bitwise_{name}", f"__{dunder}__"), Formula(compute, always=True))


# By an operation's family.
FORMULAS: dict[str, Formula] = {
    "add": Formula(_add),
    "sub": Formula(_subtract),
    "rsub": Formula(lambda unit, x, y, alpha=None: _subtract(unit, y, x, alpha)),
    "mul": Formula(lambda unit, x, y: unit.multiply(x, y), wide_scalar=True),
    "div": Formula(lambda unit, x, y: unit.divide(x, y), wide_scalar=True),
    "reciprocal": Formula(lambda unit, x: unit.divide(as_value(1, x.type), x)),
    "eq": _comparison(Value.eq),
    "ne": _comparison(Value.ne),
    "lt": _comparison(operator.lt),
    "le": _comparison(operator.le),
    "gt": _comparison(operator.gt),
    "ge": _comparison(operator.ge),
    "isinf": Formula(lambda unit, x: _math("absf", x).eq(math.inf), always=True, compares=True, computes_in=_FLOAT32),
    "isfinite": Formula(lambda unit, x: (x - x).eq(0), always=True, compares=True),
    "clamp": Formula(_clamp, always=True),
    "clamp_min": Formula(_clamp, always=True),
    "clamp_max": Formula(lambda unit, x, high: _clamp(unit, x, None, high), always=True),
    "hardtanh": Formula(_clamp, always=True),
    "relu6": Formula(lambda unit, x: _clamp(unit, x, as_value(0, x.type), as_value(6, x.type)), always=True),
    "maximum": Formula(_clamp, always=True),
    "minimum": Formula(lambda unit, x, high: _clamp(unit, x, None, high), always=True),
    "where": Formula(lambda unit, condition, x, y: select(condition, x, y), condition=0),
    "masked_fill": Formula(lambda unit, x, condition, y: select(condition, y, x), condition=1),
    "ceil": _whole("ceil"),
    "floor": _whole("floor"),
    "sign": Formula(_sign, always=True, computes_in=_FLOAT32),
    "copysign": Formula(lambda unit, x, y: _math("copysign", x, y), always=True),
    "signbit": Formula(lambda unit, x: x.bitcast(Type(f"i{x.type.bits}")) < 0, always=True, compares=True),
    "exp2": Formula(_exp2, always=True, computes_in=_FLOAT32),
    "log2": Formula(_log2, always=True, computes_in=_FLOAT32),
    "log10": Formula(lambda unit, x: _math("log", x) * math.log10(math.e), always=True, computes_in=_FLOAT32),
    "sin": _periodic("sin"),
    "cos": _periodic("cos"),
    "pow": Formula(_power, always=True, computes_in=(dtypes.F32, dtypes.I32, dtypes.I64)),
    "ldexp": Formula(lambda unit, x, y: unit.multiply(x, _exp2(unit, y)), always=True, computes_in=_FLOAT32),
    **_bitwise("and", lambda unit, x, y: x & y, "and"),
    **_bitwise("or", lambda unit, x, y: x | y, "or"),
    **_bitwise("xor", lambda unit, x, y: x ^ y, "xor"),
    **_bitwise("left_shift", _shift_left, "lshift"),
    **_bitwise("right_shift", _shift_right, "rshift"),
}

"""What each elementwise operation computes, on numbers of 32 or 64 bits."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

from scaledmm.ir.types import F32
from scaledmm.ir.values import Value, as_value, emit, select
from scaledmm.kernels import exact
from scaledmm.lowering.torch import division, transcendental
from scaledmm.lowering.torch.transcendental import builtin

Binary = Callable[[Value, Value], Value]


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
    compares: bool = False  # whether the operands meet in their promoted type, and not in the result's
    condition: int | None = None  # the position of a condition
    wide_scalar: bool = False  # whether eager keeps a scalar second operand in float32
    stepwise: bool = False  # whether it takes a rounding too, as eager rounds each step in 16 bits, but for a scalar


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


def _whole(rounded: Callable[[Value], Value]) -> Formula:
    """Rounding up or down depends on the sign of a subnormal."""
    return Formula(lambda unit, x: rounded(unit.comparable(x, x)[0]) if x.type.is_float else x)


def _nearest_even(x: Value) -> Value:
    """A sum with a number whose last place is 1 rounds so, and needs no instruction that a target may lack."""
    size, anchor = builtin("absf", x), 2.0 ** (23 if x.type == F32 else 52)
    return builtin("copysign", select(size < anchor, size + anchor - anchor, size), x)


def _sign(unit: Unit, x: Value) -> Value:
    x = unit.comparable(x, x)[0]
    return (x > 0).to(x.type) - (x < 0).to(x.type)


def _shift_left(unit: Unit, x: Value, count: Value) -> Value:
    return select((count < 0) | (count >= x.type.bits), 0, x << (count & x.type.bits - 1))


def _shift_right(unit: Unit, x: Value, count: Value) -> Value:
    return x.shift_right_signed(select(count < 0, x.type.bits - 1, count.min(x.type.bits - 1)))


def _integer_power(base: Value, exponent: Value) -> Value:
    """By squaring. A negative power is 0, unless the base is 1 or -1."""
    power, square = as_value(1, base.type), base
    for bit in range(base.type.bits):
        power, square = select((exponent >> bit & 1).eq(1), power * square, power), square * square
    return select((exponent < 0) & base.ne(1) & base.ne(-1), 0, power)


def _power(unit: Unit, base: Value, exponent: Value) -> Value:
    return (transcendental.power if base.type.is_float else _integer_power)(base, exponent)


def _over_sigmoid(x: Value) -> Value:
    """Beside the 1, a subnormal power would not count."""
    return (transcendental.builtin("exp", _negated(x)) if x.type.bits == 32 else transcendental.exp(_negated(x))) + 1


def _gelu_by_tanh(x: Value) -> Value:
    return x * 0.5 * (transcendental.tanh((x * x * x * 0.044715 + x) * math.sqrt(2 / math.pi)) + 1)


def _plain(function: Callable[..., Value], compares: bool = False) -> Formula:
    return Formula(lambda unit, *operands: function(*operands), compares)


# Eager computes these powers without `pow`, and so more exactly.
CONSTANT_POWERS: dict[float, Formula] = {
    1: Formula(lambda unit, x, _: x),
    2: Formula(lambda unit, x, _: unit.multiply(x, x)),
    3: Formula(lambda unit, x, _: unit.multiply(unit.multiply(x, x), x)),
    -1: Formula(lambda unit, x, _: unit.divide(as_value(1, x.type), x)),
    -2: Formula(lambda unit, x, _: unit.divide(as_value(1, x.type), unit.multiply(x, x))),
    0.5: Formula(lambda unit, x, _: builtin("sqrt", x)),
    -0.5: Formula(lambda unit, x, _: 1.0 / builtin("sqrt", x)),
}


def _bitwise(name: str, compute: Callable[[Unit, Value, Value], Value], dunder: str) -> dict[str, Formula]:
    return dict.fromkeys((f"bitwise_{name}", f"__{dunder}__"), Formula(compute))


# By an operation's family, and its mode if it has one.
FORMULAS: dict[str, Formula] = {
    "add": Formula(_add),
    "sub": Formula(_subtract),
    "rsub": Formula(lambda unit, x, y, alpha=None: _subtract(unit, y, x, alpha)),
    "mul": Formula(lambda unit, x, y: unit.multiply(x, y), wide_scalar=True),
    "div": Formula(lambda unit, x, y: unit.divide(x, y), wide_scalar=True),
    "div trunc": replace(_plain(division.truncated_quotient), wide_scalar=True, stepwise=True),
    "div floor": replace(_plain(division.floored_quotient), wide_scalar=True, stepwise=True),
    "fmod": _plain(division.truncated_remainder),
    "remainder": _plain(division.floored_remainder),
    "reciprocal": Formula(lambda unit, x: unit.divide(as_value(1, x.type), x)),
    "neg": _plain(_negated),
    "abs": _plain(lambda x: builtin("absf", x) if x.type.is_float else x.max(0 - x)),
    "sign": Formula(_sign),
    "copysign": _plain(lambda x, y: builtin("copysign", x, y)),
    "signbit": _plain(lambda x: transcendental.bits_of(x) < 0, compares=True),
    "eq": _comparison(Value.eq),
    "ne": _comparison(Value.ne),
    "lt": _comparison(operator.lt),
    "le": _comparison(operator.le),
    "gt": _comparison(operator.gt),
    "ge": _comparison(operator.ge),
    "isnan": _plain(lambda x: x.ne(x), compares=True),
    "isinf": _plain(lambda x: builtin("absf", x).eq(math.inf) if x.type.is_float else x.ne(x), compares=True),
    "isfinite": _plain(lambda x: (x - x).eq(0), compares=True),
    "logical_not": _plain(lambda x: x.eq(0), compares=True),
    "logical_and": _plain(lambda x, y: x.ne(0) & y.ne(0), compares=True),
    "logical_or": _plain(lambda x, y: x.ne(0) | y.ne(0), compares=True),
    "clamp": Formula(_clamp),
    "clamp_min": Formula(_clamp),
    "clamp_max": Formula(lambda unit, x, high: _clamp(unit, x, None, high)),
    "hardtanh": Formula(_clamp),
    "relu": Formula(lambda unit, x: _clamp(unit, x, as_value(0, x.type))),
    "relu6": Formula(lambda unit, x: _clamp(unit, x, as_value(0, x.type), as_value(6, x.type))),
    "maximum": Formula(_clamp),
    "minimum": Formula(lambda unit, x, high: _clamp(unit, x, None, high)),
    "where": Formula(lambda unit, condition, x, y: select(condition, x, y), condition=0),
    "masked_fill": Formula(lambda unit, x, condition, y: select(condition, y, x), condition=1),
    "ceil": _whole(lambda x: builtin("ceil", x)),
    "floor": _whole(lambda x: builtin("floor", x)),
    "round": _plain(lambda x: _nearest_even(x) if x.type.is_float else x),
    "trunc": _whole(division.truncated),
    "sqrt": _plain(lambda x: builtin("sqrt", x)),
    "rsqrt": _plain(lambda x: 1.0 / builtin("sqrt", x)),
    **{
        name: _plain(getattr(transcendental, name))
        for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "atan", "tanh", "erf", "erfc")
    },
    "log10": _plain(transcendental.log10),
    "pow": Formula(_power),
    "ldexp": Formula(lambda unit, x, y: unit.multiply(x, transcendental.exp2(y))),
    "sigmoid": _plain(lambda x: 1.0 / _over_sigmoid(x)),
    "silu": _plain(lambda x: x / _over_sigmoid(x)),
    "gelu none": _plain(lambda x: x * 0.5 * (transcendental.quick_erf(x * math.sqrt(0.5)) + 1)),
    "gelu tanh": _plain(_gelu_by_tanh),
    "bitwise_not": _plain(operator.invert),
    **_bitwise("and", lambda unit, x, y: x & y, "and"),
    **_bitwise("or", lambda unit, x, y: x | y, "or"),
    **_bitwise("xor", lambda unit, x, y: x ^ y, "xor"),
    **_bitwise("left_shift", _shift_left, "lshift"),
    **_bitwise("right_shift", _shift_right, "rshift"),
}
FORMULAS["floor_divide"] = FORMULAS["div floor"]

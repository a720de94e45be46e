"""Elementwise operations. Those that PyTorch has too are computed by the same formulas."""

from __future__ import annotations

import operator
from collections.abc import Callable

from scaledmm.ir import tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands
from scaledmm.ir.types import F32, F64, I1, I32, I64, INDEX, Type
from scaledmm.ir.values import Value, as_value, select
from scaledmm.lowering.torch.arithmetic import FORMULAS, HARDWARE
from scaledmm.lowering.torch.transcendental import builtin
from scaledmm.lowering.tosa.pointwise import (
    Rule,
    broadcast,
    computed,
    on_numbers,
    only_element,
    require_none,
    saturated,
)
from scaledmm.targets import Target

_SAME_NAMES = """abs add sub ceil floor cos sin erf exp log reciprocal rsqrt sigmoid tanh
    bitwise_and bitwise_not bitwise_or bitwise_xor"""
_OTHER_NAMES = {"equal": "eq", "greater": "gt", "greater_equal": "ge", "logical_left_shift": "bitwise_left_shift"}


def _as_in_torch(name: str) -> Callable[..., Value]:
    return lambda *numbers: FORMULAS[name].compute(HARDWARE, *numbers)


def _plain(compute: Callable[..., Value]) -> Rule:
    return lambda operation, target: computed(operation, operands(operation), compute)


def extreme(operation: mlir.Operation, largest: bool) -> Callable[[Value, Value], Value]:
    """The larger or the smaller of two numbers, by the operation's `nan_mode`."""
    pick, ignores = Value.max if largest else Value.min, tosa.mode(operation, "nan_mode") == "IGNORE"

    def ignoring(x: Value, y: Value) -> Value:
        return select(x.ne(x), y, select(y.ne(y), x, pick(x, y))) if x.type.is_float else pick(x, y)

    return ignoring if ignores else pick


def _extreme(largest: bool) -> Rule:
    return lambda operation, target: computed(operation, operands(operation), extreme(operation, largest))


def _clamp(operation: mlir.Operation, target: Target) -> list[Value]:
    def compute(x: Value) -> Value:
        low, high = (as_value(operation.attributes[name].value, x.type) for name in ("min_val", "max_val"))
        return extreme(operation, True)(x, low).min(high)

    return computed(operation, operands(operation), compute)


def _mul(operation: mlir.Operation, target: Target) -> list[Value]:
    *factors, shift = operands(operation)
    type = Type.of(operation.result.type).element

    def of_integers(x: Value, y: Value) -> Value:
        if tosa.is_full_of(shift, 0):
            return x.to(type, signed=True) * y.to(type, signed=True)
        return _rounded_shift(x.to(I64, signed=True) * y.to(I64, signed=True), only_element(shift).to(I64)).to(type)

    return computed(operation, factors, operator.mul if type.is_float else of_integers)


def _rounded_shift(x: Value, count: Value) -> Value:
    """To the right. A tie rounds up."""
    shifted = _as_in_torch("bitwise_right_shift")
    return shifted(x, count) + select(count > 0, shifted(x, count - 1) & 1, 0)


def _arithmetic_right_shift(operation: mlir.Operation, target: Target) -> list[Value]:
    shift = _rounded_shift if tosa.flag(operation, "round") else _as_in_torch("bitwise_right_shift")
    return computed(operation, operands(operation), shift)


def _logical_right_shift(x: Value, count: Value) -> Value:
    return select((count < 0) | (count >= x.type.bits), 0, x >> (count & x.type.bits - 1))


def _power(base: Value, exponent: Value) -> Value:
    """TOSA has no other way to write a square root."""
    return select(exponent.eq(0.5) & (base > 0.0), builtin("sqrt", base), _as_in_torch("pow")(base, exponent))


def _intdiv(operation: mlir.Operation, target: Target) -> list[Value]:
    divisor = operands(operation)[1]
    require_none(divisor, lambda x: x.eq(0), operation, "tosa.intdiv divides by zero")
    return computed(operation, operands(operation), _as_in_torch("div trunc"))


def _negate(operation: mlir.Operation, target: Target) -> list[Value]:
    value, *zero_points = operands(operation)

    def of_integers(x: Value) -> Value:
        before, after = (only_element(zero).to(I64, signed=True) for zero in zero_points)
        return saturated(before - x.to(I64, signed=True) + after, x.type)

    return computed(operation, [value], _as_in_torch("neg") if value.type.is_float else of_integers)


def _cast(operation: mlir.Operation, target: Target) -> list[Value]:
    type, unsigned = Type.of(operation.result.type).element, tosa.flag(operation, "input_unsigned")

    def compute(x: Value) -> Value:
        if type == I1:
            return x.ne(0)
        if x.type.is_float and not type.is_float:
            return _nearest_integer(x, type)
        wanted = F32 if type.is_float and type != F64 else type
        return x.to(wanted, signed=not unsigned and x.type != I1)

    return computed(operation, operands(operation), compute)


def _nearest_integer(x: Value, type: Type) -> Value:
    """It saturates, and NaN gives 0."""
    limit, whole = 2 ** (type.bits - 1), _as_in_torch("round")(x)
    inside = select(builtin("absf", whole) < limit, whole, 0.0).to(I32 if type.bits <= 32 else I64, signed=True)
    return select(whole >= limit, limit - 1, select(whole <= -limit, -limit, inside.to(type)))


def _table(operation: mlir.Operation, target: Target) -> list[Value]:
    """A table of the right size has an entry for every value."""
    value, table = operands(operation)
    is_byte = value.type.bits == 8
    tosa.require_equal(tensors.dim(table, 0), 256 if is_byte else 513, operation)

    def look_up(x: Value) -> Value:
        place = x.to(I32, signed=True) + 2 ** (x.type.bits - 1)
        if is_byte:
            return tensors.extract(table, place.to(INDEX))
        low, high = (tensors.extract(table, ((place >> 7) + i).to(INDEX)).to(I32, signed=True) for i in (0, 1))
        return (low << 7) + (high - low) * (place & 127)

    return computed(operation, [value], look_up)


def scaled(x: Value, multiplier: Value, shift: Value, rounds_twice: bool = False) -> Value:
    """The specification's `apply_scale`, on three i64."""
    product = x * multiplier
    if rounds_twice:
        product = product + select(shift > 31, select(x < 0, as_value(-(2**30), I64), 2**30), 0)
    return _rounded_shift(product, shift)


def _rescale(operation: mlir.Operation, target: Target) -> list[Value]:
    value, multipliers, shifts, *zero_points = operands(operation)
    per_channel, type = tosa.flag(operation, "per_channel"), Type.of(operation.result.type)
    signed = [not tosa.flag(operation, f"{side}_unsigned") for side in ("input", "output")]
    for each in multipliers, shifts:
        tosa.require_equal(tensors.dim(each, 0), tensors.sizes(value)[-1] if per_channel else 1, operation)

    def compute(x: Value) -> Value:
        channel = tensors.loop_index(len(type.shape) - 1) if per_channel else 0
        multiplier, shift = (tensors.extract(each, channel).to(I64, signed=True) for each in (multipliers, shifts))
        before, after = (only_element(zero).to(I64, sign) for zero, sign in zip(zero_points, signed, strict=True))
        twice = tosa.mode(operation, "rounding_mode") == "DOUBLE_ROUND"
        return saturated(scaled(x.to(I64, signed[0]) - before, multiplier, shift, twice) + after, type, not signed[1])

    return computed(operation, [value], compute)


def _select(operation: mlir.Operation, target: Target) -> list[Value] | None:
    given = operands(operation)
    is_packed = tosa.stored_type(given[1].type).shape != given[1].type.shape
    return None if is_packed else broadcast(operation, given, select)


_RULES: dict[str, Rule] = {
    **{name: _plain(_as_in_torch(name)) for name in _SAME_NAMES.split()},
    **{name: _plain(_as_in_torch(other)) for name, other in _OTHER_NAMES.items()},
    **{f"logical_{name}": _plain(_as_in_torch(f"bitwise_{name}")) for name in ("and", "not", "or", "xor")},
    "arithmetic_right_shift": _arithmetic_right_shift,
    "cast": _cast,
    "clamp": _clamp,
    "clz": _plain(lambda x: builtin("ctlz", x)),
    "intdiv": _intdiv,
    "logical_right_shift": _plain(_logical_right_shift),
    "maximum": _extreme(largest=True),
    "minimum": _extreme(largest=False),
    "mul": _mul,
    "negate": _negate,
    "pow": _plain(_power),
    "rescale": _rescale,
    "table": _table,
}
RULES: dict[str, Rule] = {f"tosa.{name}": on_numbers(rule) for name, rule in _RULES.items()} | {"tosa.select": _select}

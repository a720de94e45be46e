"""Elementwise ops. As in eager, 16-bit floats are computed in float32, and rounded once."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from scaledmm.exporter.rows import division, powers
from scaledmm.exporter.rows.operands import (
    Declined,
    Rule,
    computing_type,
    converted,
    known_type,
    number,
    operand,
    result_of,
    static,
)
from scaledmm.formats.dtypes import BOOL, F32, I64, DType
from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands
from scaledmm.ir.torch_ops import dtype_of, family, is_none, items, literal, shape_of, tensor_operands, text
from scaledmm.ir.types import I32, tensor
from scaledmm.ir.values import Value, emit, scalar_attribute
from scaledmm.kernels.tosa.arithmetic import Numbers
from scaledmm.lowering.torch.pointwise import axis_of


def _computing(count: int, compute: Callable[..., Numbers], rounds_numbers: bool = False) -> Rule:
    """`compute` takes the first `count` operands in the computing type, and then the others.

    `rounds_numbers` says that eager first rounds a Python float to the result's type.
    """

    def rule(operation: mlir.Operation) -> Value:
        (shape, dtype), given = result_of(operation), operands(operation)
        if dtype == BOOL:
            raise Declined
        wide = computing_type(dtype)
        first = wide if dtype.encoding and not rounds_numbers else dtype
        tensors = [
            None if is_none(value) else Numbers(converted(operand(value, operation, first, len(shape)), first, wide))
            for value in given[:count]
        ]
        return converted(compute(*tensors, *given[count:]).value, wide, dtype)

    return rule


def _times(x: Numbers, alpha: Value) -> Numbers:
    return x if number(alpha) == 1 else x * number(alpha)


def _multiply(operation: mlir.Operation) -> Value:
    """TOSA's folder takes a product with 0 for 0, even that of an infinity."""
    by_zero = literal(operands(operation)[1]) == 0
    return _computing(2, lambda x, y: x - x if by_zero else x * y)(operation)


def _divide(operation: mlir.Operation) -> Value:
    _, divisor, *mode = operands(operation)
    rounding = "floor" if family(operation) == "floor_divide" else mode and text(mode[0])
    if rounding:  # eager keeps the quotient in float32 only if the divisor is one number
        kept = result_of(operation)[1] if dtype_of(divisor) and set(shape_of(divisor)) - {1} else F32
        quotient = division.floored_quotient if rounding == "floor" else division.truncated_quotient
        return _computing(2, lambda x, y, *_: quotient(x, y, kept))(operation)
    return _computing(2, lambda x, y, *_: division.divide(x, y, operation, literal(divisor)))(operation)


def _reciprocal(operation: mlir.Operation) -> Value:
    is_exact = division.EXACT in operation.attributes
    return _computing(1, lambda x: division.exactly(x.like(1), x) if is_exact else x.apply("reciprocal"))(operation)


def _mean(operation: mlir.Operation) -> Value:
    """torch-mlir multiplies by a reciprocal."""
    if division.EXACT not in operation.attributes:
        raise Declined
    (shape, dtype), (x, *how) = result_of(operation), operands(operation)
    sizes = static(shape_of(x))
    axes = [axis_of(axis, x) for axis in items(how[0])] if how[1:] and not is_none(how[0]) else []
    total, count = operand(x, operation, F32, len(sizes)), 1
    for axis in axes if axes and sizes else range(len(sizes)):
        count, sizes[axis] = count * sizes[axis], 1
        total = emit("tosa.reduce_sum", [total], tensor(tuple(sizes), F32), axis=scalar_attribute(axis, I32))
    flat = Numbers(tosa.reshape(total, static(shape)))
    return converted(division.exactly(flat, flat.like(count)).value, F32, dtype)


def _clamp(x: Numbers, low: Numbers | float | None, high: Numbers | None = None) -> Numbers:
    """torch-mlir takes the largest finite number for a missing bound."""
    x = x if low is None else x.max(low)
    return x if high is None else x.min(high)


def _gelu(x: Numbers, approximation: Value) -> Numbers:
    if text(approximation) == "tanh":
        odd = ((x * x * 0.044715 + 1.0) * x * math.sqrt(2 / math.pi)).apply("tanh")
    else:
        odd = (x * math.sqrt(0.5)).apply("erf")
    return x * 0.5 * (odd + 1.0)


def _power(operation: mlir.Operation) -> Value:
    exponent, is_float = literal(operands(operation)[1]), result_of(operation)[1].encoding
    if exponent in (1, 2, 3) or (not is_float and exponent in range(1, 64)):
        return _computing(1, lambda x, _: functools.reduce(operator.mul, [x] * int(exponent or 0)))(operation)
    if not is_float:
        raise Declined
    if exponent in (0.5, -0.5):
        return _computing(1, lambda x, _: powers.sqrt(x) if exponent == 0.5 else x.apply("rsqrt"))(operation)
    return _computing(2, powers.power)(operation)


def _comparing(compare: Callable[[Numbers, Numbers], Numbers]) -> Rule:
    def rule(operation: mlir.Operation) -> Value:
        rank, common = len(result_of(operation)[0]), _common_type(operation)
        given = (operand(value, operation, common, rank) for value in operands(operation))
        return compare(*(Numbers(converted(value, common, computing_type(common))) for value in given)).value

    return rule


def _common_type(operation: mlir.Operation) -> DType:
    """A number is compared in the type of the tensor, unless only the number is a float."""
    dtype, *others = {known_type(value) for value in tensor_operands(operation)}
    if others:
        raise Declined
    has_float = any(isinstance(number(value), float) for value in operands(operation) if dtype_of(value) is None)
    return dtype if dtype.encoding else F32 if has_float else I64 if dtype == BOOL else dtype


def _logical(name: str) -> Rule:
    def rule(operation: mlir.Operation) -> Value:
        shape, dtype = result_of(operation)
        if dtype != BOOL:
            raise Declined
        given = [operand(value, operation, BOOL, len(shape)) for value in operands(operation)]
        return emit(f"tosa.logical_{name}", given, tosa.broadcast_type(*given))

    return rule


def _selecting(condition: int, yes: int, no: int) -> Rule:
    def rule(operation: mlir.Operation) -> Value:
        (shape, dtype), given = result_of(operation), operands(operation)
        mask = operand(given[condition], operation, BOOL, len(shape))
        choices = [operand(given[index], operation, dtype, len(shape)) for index in (yes, no)]
        return emit("tosa.select", [mask, *choices], tosa.broadcast_type(*choices, mask))

    return rule


def _cast(operation: mlir.Operation) -> Value:
    shape, dtype = result_of(operation)
    return operand(operands(operation)[0], operation, dtype, len(shape))


RULES: dict[str, Rule] = {
    "add": _computing(2, lambda x, y, alpha: x + _times(y, alpha)),
    "sub": _computing(2, lambda x, y, alpha: x - _times(y, alpha)),
    "rsub": _computing(2, lambda x, y, alpha: y - _times(x, alpha)),
    "mul": _multiply,
    **dict.fromkeys(("div", "floor_divide"), _divide),
    "reciprocal": _reciprocal,
    "mean": _mean,
    "fmod": _computing(2, division.truncated_remainder, rounds_numbers=True),
    "remainder": _computing(2, division.floored_remainder, rounds_numbers=True),
    "pow": _power,
    **{name: _computing(1, getattr(powers, name)) for name in ("sqrt", "exp2", "expm1", "log2", "log10", "log1p")},
    "ldexp": _computing(2, lambda x, y: x * powers.exp2(y)),
    "relu": _computing(1, lambda x: _clamp(x, 0)),
    **dict.fromkeys(("clamp", "hardtanh"), _computing(3, _clamp)),
    **dict.fromkeys(("clamp_min", "maximum"), _computing(2, Numbers.max)),
    **dict.fromkeys(("clamp_max", "minimum"), _computing(2, Numbers.min)),
    "gelu": _computing(1, _gelu),
    "silu": _computing(1, lambda x: x * x.apply("sigmoid")),
    "eq": _comparing(Numbers.eq),
    "ne": _comparing(lambda x, y: ~x.eq(y)),
    "gt": _comparing(operator.gt),
    "lt": _comparing(operator.lt),
    "ge": _comparing(operator.ge),
    "le": _comparing(lambda x, y: y >= x),
    **{
        spelling: _logical(name)
        for name in ("and", "or", "xor", "not")
        for spelling in (f"logical_{name}", f"bitwise_{name}", f"__{name}__")
    },
    "where": _selecting(0, 1, 2),
    "masked_fill": _selecting(1, 2, 0),
    **dict.fromkeys(("to", "_to_copy", "type_as", "convert_element_type"), _cast),
}

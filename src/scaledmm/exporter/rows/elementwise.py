"""Elementwise ops. As in eager, 16-bit floats are computed in float32, and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable

from scaledmm.core.dtypes import BOOL, F32, I64, DType
from scaledmm.exporter.arithmetic import Floats
from scaledmm.exporter.rows.operands import Declined, Rule, converted, known_type, number, operand, result_of
from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands
from scaledmm.ir.torch_ops import dtype_of, tensor_operands
from scaledmm.ir.values import Value, emit
from scaledmm.lowering.torch.pointwise import text


def _op(name: str, *given: Value) -> Value:
    return emit(f"tosa.{name}", given, tosa.broadcast_type(*given))


def _test(name: str, x: Value, y: Value) -> Value:
    return emit(f"tosa.{name}", [x, y], tosa.broadcast_type(x, y).holding(tosa.element(BOOL)))


def _computing(count: int, compute: Callable[..., Value]) -> Rule:
    """`compute` takes the first `count` operands as tensors of the computing type, and then the others."""

    def rule(operation: mlir.Operation) -> Value:
        (shape, dtype), given = result_of(operation), operands(operation)
        if dtype == BOOL:
            raise Declined
        wide = F32 if dtype.encoding else dtype
        tensors = [operand(value, operation, wide, len(shape)) for value in given[:count]]
        return converted(compute(*tensors, *given[count:]), wide, dtype)

    return rule


def _times(x: Value, alpha: Value) -> Value:
    return x if number(alpha) == 1 else tosa.mul(x, tosa.const(number(alpha), tosa.unit_type(x)))


def _divide(x: Value, y: Value, mode: Value | None = None) -> Value:
    if mode is not None and text(mode):
        raise Declined
    return tosa.mul(x, _op("reciprocal", y))


def _gelu(x: Value, approximation: Value) -> Value:
    value = Floats(x)
    if text(approximation) == "tanh":
        odd = ((value * value * 0.044715 + 1.0) * value * math.sqrt(2 / math.pi)).apply("tanh")
    else:
        odd = (value * math.sqrt(0.5)).apply("erf")
    return (value * 0.5 * (odd + 1.0)).value


def _power(operation: mlir.Operation) -> Value:
    """TOSA's own power is undefined for a negative base."""

    def multiplied(x: Value, exponent: Value) -> Value:
        if number(exponent) not in (2, 3):
            raise Declined
        return tosa.mul(tosa.mul(x, x), x) if number(exponent) == 3 else tosa.mul(x, x)

    return _computing(1, multiplied)(operation)


def _comparing(compare: Callable[[Value, Value], Value]) -> Rule:
    def rule(operation: mlir.Operation) -> Value:
        given, rank = operands(operation), len(result_of(operation)[0])
        common = _common_type(operation)
        x, y = (operand(value, operation, common, rank) for value in given)
        return compare(*(tosa.cast(value, F32) if common.encoding else value for value in (x, y)))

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
        return _op(f"logical_{name}", *(operand(value, operation, BOOL, len(shape)) for value in operands(operation)))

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
    "add": _computing(2, lambda x, y, alpha: _op("add", x, _times(y, alpha))),
    "sub": _computing(2, lambda x, y, alpha: _op("sub", x, _times(y, alpha))),
    "rsub": _computing(2, lambda x, y, alpha: _op("sub", y, _times(x, alpha))),
    "mul": _computing(2, tosa.mul),
    "div": _computing(2, _divide),
    "pow": _power,
    "gelu": _computing(1, _gelu),
    "silu": _computing(1, lambda x: tosa.mul(x, _op("sigmoid", x))),
    "eq": _comparing(lambda x, y: _test("equal", x, y)),
    "ne": _comparing(lambda x, y: _op("logical_not", _test("equal", x, y))),
    "gt": _comparing(lambda x, y: _test("greater", x, y)),
    "lt": _comparing(lambda x, y: _test("greater", y, x)),
    "ge": _comparing(lambda x, y: _test("greater_equal", x, y)),
    "le": _comparing(lambda x, y: _test("greater_equal", y, x)),
    **{
        spelling: _logical(name)
        for name in ("and", "or", "xor", "not")
        for spelling in (f"logical_{name}", f"bitwise_{name}", f"__{name}__")
    },
    "where": _selecting(0, 1, 2),
    "masked_fill": _selecting(1, 2, 0),
    **dict.fromkeys(("to", "_to_copy", "type_as", "convert_element_type"), _cast),
}

"""The ordinary operations that the upstream passes or IREE would get wrong, such as casts, or would make slow."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from scaledmm.core import dtypes
from scaledmm.core.dtypes import DType
from scaledmm.ir import dialect, tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, replace
from scaledmm.ir.types import F32, Type
from scaledmm.ir.values import Value, create, emit, select
from scaledmm.kernels import codecs, exact
from scaledmm.targets import Target

_HALVES = (dtypes.BF16, dtypes.F16)
_ARITHMETIC = (
    *("abs", "add", "ceil", "cos", "equal", "erf", "exp", "floor", "greater", "greater_equal", "log", "maximum"),
    *("minimum", "mul", "pow", "reciprocal", "reduce_max", "reduce_min", "reduce_product", "reduce_sum", "rsqrt"),
    *("sigmoid", "sin", "sub", "tanh"),
)
_E4M3_ROUNDS_TO_LARGEST = 464.0


def is_ours(operation: mlir.Operation) -> bool:
    """Whether `operation` is in the function of a description, whose meaning it may take for granted."""
    return dialect.DESCRIPTION in operation.parent.attributes


def compute_in_float32(program: Program) -> None:
    """Arithmetic on 16-bit floats becomes float32 arithmetic that is rounded after each operation."""
    for operation in program.operations(*(f"tosa.{name}" for name in _ARITHMETIC)):
        given, type = operands(operation), Type.of(operation.result.type)
        if (dtype := tosa.dtype_of(given[0].type)) not in _HALVES:
            continue
        with before(operation):
            wide = [tosa.cast(value, dtypes.F32) if value.type.is_float else value for value in given]
            attributes = {name: operation.attributes[name] for name in operation.attributes}
            result = Value(
                create(operation.name, wide, [type.holding(F32) if type.is_float else type], **attributes).result
            )
            replace(operation, [tosa.cast(result, dtype) if type.is_float else result])


def _encode(value: Value, dtype: DType) -> Value:
    if dtype == dtypes.E4M3:  # TOSA's cast does not saturate
        value = select(exact.magnitude(value).bitcast(F32) > _E4M3_ROUNDS_TO_LARGEST, math.nan, value)
    return codecs.encode(value, dtype)


def _cast(operation: mlir.Operation, target: Target) -> list[Value] | None:
    (value,) = operands(operation)
    source, result = tosa.dtype_of(value.type), tosa.dtype_of(Type.of(operation.result.type))
    floats = (*dtypes.HIGH_PRECISION, *dtypes.FP8)
    if source is None or result is None or source not in floats or result not in floats:
        return None
    element = Type(result.storage)
    converted = tensors.elementwise([tosa.stored(value)], element, lambda x: _encode(codecs.decode(x, source), result))
    return [tosa.as_result(converted, operation.result)]


def _broadcasting(combine: Callable[[Value, Value], Value]) -> Callable[[mlir.Operation, Target], list[Value] | None]:
    """The upstream lowering branches on whether each dynamic size is 1. In our functions, dynamic sizes are equal."""

    def rule(operation: mlir.Operation, target: Target) -> list[Value] | None:
        if not is_ours(operation):
            return None
        x, y = operands(operation)[:2]
        shape = [tensors.dim(y if size == 1 else x, axis) for axis, size in enumerate(x.type.shape)]
        output = tensors.empty(shape, F32), "ijk"
        return [tensors.generic([_spread(x), _spread(y)], output, lambda p, q, _: combine(p, q))]

    return rule


def _spread(value: Value) -> tuple[Value, str]:
    """A tensor of rank 3 without its axes of size 1, and the letters of those that are left."""
    kept = [axis for axis, size in enumerate(value.type.shape) if size != 1]
    return tensors.reshape(value, [tensors.dim(value, axis) for axis in kept]), "".join("ijk"[axis] for axis in kept)


def _extreme(name: str, start: float) -> Callable[[mlir.Operation, Target], list[Value] | None]:
    """The upstream lowering starts from a finite value, which is wrong for a row of infinities."""

    def rule(operation: mlir.Operation, target: Target) -> list[Value] | None:
        (value,), axis = operands(operation), operation.attributes["axis"].value
        if value.type.element != F32 or "IGNORE" in str(operation.attributes["nan_mode"]):
            return None
        sizes, letters = tensors.sizes(value), tensors.AXES[: len(value.type.shape)]
        output = tensors.full(sizes[:axis] + sizes[axis + 1 :], start, F32), letters.replace(letters[axis], "")
        reduced = tensors.generic([(value, letters)], output, lambda x, so_far: emit(name, [x, so_far], F32))
        return [tosa.as_result(tensors.reshape(reduced, [*sizes[:axis], 1, *sizes[axis + 1 :]]), operation.result)]

    return rule


RULES = {
    "tosa.add": _broadcasting(operator.add),
    "tosa.cast": _cast,
    "tosa.mul": _broadcasting(operator.mul),
    "tosa.reduce_max": _extreme("arith.maximumf", -math.inf),
    "tosa.reduce_min": _extreme("arith.minimumf", math.inf),
}

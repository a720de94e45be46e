"""Constants, shapes and reshapes, where the upstream passes cannot take low-precision elements or dynamic sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.formats.packing import packed_array
from scaledmm.ir import control, tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.literals import LiteralReader
from scaledmm.ir.program import operands, origin, producer
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value, as_value, emit
from scaledmm.targets import Target

# For dynamic sizes, and for static ones.
_ON_SIZES: dict[str, tuple[Callable[..., Value], Callable[..., int]]] = {
    **{name: (getattr(operator, name),) * 2 for name in ("add", "sub", "mul", "mod")},
    "div_floor": (operator.floordiv, operator.floordiv),
    "div_ceil": (lambda x, y: (x + y - 1) // y, lambda x, y: -(-x // y)),
    "max": (Value.max, max),
    "min": (Value.min, min),
}


def _const(operation: mlir.Operation, target: Target) -> list[Value] | None:
    type = Type.of(operation.result.type)
    dtype, stored = tosa.dtype_of(type), tosa.stored_type(type)
    if dtype is None or stored == type:
        return None
    codes = packed_array(LiteralReader(control.enclosing_module()).read(operation.attributes["values"], dtype), dtype)
    literal = mlir.DenseElementsAttr.get(np.ascontiguousarray(codes).view(np.int8), type=stored.build())
    return [tosa.retyped(emit("arith.constant", [], stored, value=literal), type)]


def sizes_of(shape: Value) -> list[tensors.Size]:
    operation = producer(shape)
    if operation is not None and operation.name == "tosa.const_shape":
        return np.array(list(operation.attributes["values"]), np.uint64).view(np.int64).tolist()  # read as unsigned
    if operation is not None and operation.name == "tosa.dim":
        return [tensors.dim(tosa.stored(operands(operation)[0]), operation.attributes["axis"].value)]
    if operation is not None and operation.name == "tosa.concat_shape":
        return [size for part in operands(operation) for size in sizes_of(part)]
    if operation is not None and (name := operation.name.removeprefix("tosa.").removesuffix("_shape")) in _ON_SIZES:
        pairs = zip(*map(sizes_of, operands(operation)), strict=True)
        return [_computed(operation, name, *pair) for pair in pairs]
    reason = "a shape must come from tosa.const_shape, tosa.dim, tosa.concat_shape and arithmetic on those"
    raise UnsupportedProgramError(reason if operation is None else Diagnostic(origin(operation), reason))


def _computed(operation: mlir.Operation, name: str, first: tensors.Size, second: tensors.Size) -> tensors.Size:
    """TOSA divides only a size that is not negative, and by a positive one."""
    on_values, on_numbers = _ON_SIZES[name]
    is_static = isinstance(first, int) and isinstance(second, int)
    if name in ("div_floor", "div_ceil", "mod"):
        tosa.require_sizes(first >= 0, operation)
        tosa.require_sizes(second > 0, operation)
        second = second if isinstance(second, int) else second.max(1)
    return on_numbers(first, second) if is_static else on_values(as_value(first), second)


def _reshaped(value: Value, sizes: list[tensors.Size], result: mlir.Value, operation: mlir.Operation) -> Value:
    """`sizes` are those of the stored result. One of them may be -1, which stands for whatever is left."""
    value = tosa.stored(value)
    total = math.prod(tensors.sizes(value))
    known = math.prod(size for size in sizes if isinstance(size, Value) or size >= 0)
    sizes = [size if isinstance(size, Value) or size >= 0 else quotient(total, known) for size in sizes]
    tosa.require_equal(math.prod(sizes), total, operation)
    return tosa.as_result(tensors.reshape(value, sizes), result)


def quotient(total: tensors.Size, part: tensors.Size) -> tensors.Size:
    return total // part if isinstance(part, int) else as_value(total) // part.max(1)


def _reshape(operation: mlir.Operation, target: Target) -> list[Value] | None:
    value, shape = operands(operation)
    is_static = None not in value.type.shape and producer(shape, "tosa.const_shape") is not None
    if is_static or tosa.stored_type(value.type).shape != value.type.shape:
        return None
    return [_reshaped(value, sizes_of(shape), operation.result, operation)]


def _reshape_block_scaled(operation: mlir.Operation, target: Target) -> list[Value]:
    *values, shape = operands(operation)
    sizes = sizes_of(shape)
    dtype = tosa.dtype_of(values[0].type)
    divisors = (dtype.per_byte if dtype else 1, tosa.BLOCK)
    return [
        _reshaped(value, [*sizes[:-1], *(k // divisor for k in sizes[-1:])], result, operation)
        for value, result, divisor in zip(values, operation.results, divisors, strict=False)
    ]


RULES = {"tosa.const": _const, "tosa.reshape": _reshape, "tosa.reshape_block_scaled": _reshape_block_scaled}

"""Reshapes with several dynamic sizes. torch-mlir guesses which axes belong together, and can silently guess wrong."""

from __future__ import annotations

import functools
import operator

from scaledmm.core import views
from scaledmm.ir import tensors
from scaledmm.ir.program import Program, before, operands, replace
from scaledmm.ir.torch_ops import dtype_of, items, literal, shape_of
from scaledmm.ir.torch_types import from_builtin, to_builtin
from scaledmm.ir.types import I64, INDEX, Type
from scaledmm.ir.values import Value, as_value, emit


def lower_reshapes(program: Program) -> None:
    for operation in program.operations(*(f"torch.aten.{name}" for name in views.RESHAPES_TO_SHAPE)):
        (source, sizes), result = operands(operation), Value(operation.result)
        if dtype_of(source) is None or dtype_of(result) is None or len(items(sizes)) != len(shape_of(result)):
            continue
        if max(shape_of(source).count(None), shape_of(result).count(None)) > 1:
            with before(operation):
                replace(operation, [_reshaped(to_builtin(source), items(sizes), result)])


def _reshaped(source: Value, given: list[Value], result: Value) -> Value:
    sizes = [_size(size) if static is None else static for size, static in zip(given, shape_of(result), strict=True)]
    known = [size for size in sizes if size is not None]
    shape = [_count(tensors.sizes(source)) // _count(known).max(1) if size is None else size for size in sizes]
    reshaped = tensors.cast(tensors.reshape(source, shape), Type(source.type.scalar, shape_of(result), "tensor"))
    return from_builtin(reshaped, result.raw.type)


def _size(size: Value) -> Value | None:
    """None for -1, which stands for what the other sizes leave."""
    return None if literal(size) == -1 else emit("torch_c.to_i64", [size], I64).to(INDEX)


def _count(sizes: list[tensors.Size]) -> Value:
    return functools.reduce(operator.mul, sizes, as_value(1, INDEX))

"""A Torch op's operands as TOSA tensors of the type and the rank that it computes in."""

from __future__ import annotations

from collections.abc import Callable

from scaledmm.core import dtypes
from scaledmm.core.dtypes import BOOL, F32, I32, I64, DType
from scaledmm.core.scale_shapes import Shape
from scaledmm.exporter.bridge import to_tosa
from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.torch_ops import dtype_of, literal, shape_of
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value, emit

Rule = Callable[[mlir.Operation], Value]  # gives the op's result, or raises Declined
_TYPES = (BOOL, I32, I64, *dtypes.HIGH_PRECISION)


class Declined(Exception):
    pass


def result_of(operation: mlir.Operation) -> tuple[Shape, DType]:
    result = Value(operation.result)
    return shape_of(result), known_type(result)


def known_type(value: Value) -> DType:
    if (dtype := dtype_of(value)) is None or dtype not in _TYPES:
        raise Declined
    return dtype


def number(value: Value) -> int | float:
    if (known := literal(value)) is None:
        raise Declined
    return known


def static(shape: Shape) -> list[int]:
    if None in shape:
        raise Declined
    return [size or 0 for size in shape]


def operand(value: Value, operation: mlir.Operation, dtype: DType, rank: int) -> Value:
    """A tensor or a number, with axes of size 1 in front."""
    if dtype_of(value) is None:
        return constant(number(value), dtype, rank)
    source, x = known_type(value), to_tosa(value, operation)
    own = len(x.type.shape)
    return converted(
        tosa.reshape(x, [*[1] * (rank - own), *(tosa.size(x, axis) for axis in range(own))]), source, dtype
    )


def constant(value: float, dtype: DType, rank: int) -> Value:
    return tosa.const(bool(value) if dtype == BOOL else value, tensor((1,) * rank, tosa.element(dtype)))


def converted(x: Value, source: DType, wanted: DType) -> Value:
    """TOSA has casts between only some types. Its cast of a float to an integer rounds, where PyTorch's truncates."""
    if source == wanted:
        return x
    if wanted == BOOL:
        x = tosa.cast(x, F32) if source.encoding else x
        zero = tosa.const(0, tosa.unit_type(x))
        equal = emit("tosa.equal", [x, zero], x.type.holding(tosa.element(BOOL)))
        return emit("tosa.logical_not", [equal], equal.type)
    if source.encoding and not wanted.encoding:
        raise Declined
    steps = ([] if source.encoding else [I32]) + ([F32] if wanted.encoding else [])
    for step in (*steps, wanted):
        x = tosa.cast(x, step)
    return x

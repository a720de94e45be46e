"""Reading at indices, each as one `tosa.gather`. An index that is out of range is not checked."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from scaledmm.core.dtypes import BOOL, I32, I64
from scaledmm.exporter.bridge import to_tosa
from scaledmm.exporter.rows.operands import Declined, Rule, constant, converted, known_type, operand, result_of, static
from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands
from scaledmm.ir.torch_ops import dtype_of, items, shape_of
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value, emit


def _gathered(operation: mlir.Operation, x: Value, indices: Sequence[Value]) -> Value:
    """`x` at an index for each of its first axes. The indices broadcast."""
    (shape, dtype), sizes = result_of(operation), static(shape_of(x))
    if any(dtype_of(index) in (None, BOOL) or known_type(index).encoding for index in indices):
        raise Declined
    result, rank = static(shape), max(len(shape_of(index)) for index in indices)
    offsets = []
    for axis, index in enumerate(indices):
        place = _from_the_start(operand(index, operation, I32, rank), sizes[axis])
        offsets.append(tosa.mul(place, constant(math.prod(sizes[axis + 1 : len(indices)]), I32, rank)))
    rows, width = math.prod(sizes[: len(indices)]), math.prod(sizes[len(indices) :])
    count, moved = math.prod(result) // width, I32 if dtype == BOOL else dtype
    table = tosa.reshape(converted(to_tosa(x, operation), dtype, moved), [1, rows, width])
    flat = tosa.reshape(functools.reduce(tosa.add, offsets), [1, count])
    flat = tosa.cast(flat, I64) if dtype == I64 else flat  # TOSA gathers int64 only at int64 indices
    found = emit("tosa.gather", [table, flat], tensor((1, count, width), table.type.element))
    return converted(tosa.reshape(found, result), moved, dtype)


def _from_the_start(index: Value, size: int) -> Value:
    zero, whole = (constant(number, I32, len(index.type.shape)) for number in (0, size))
    is_negative = emit("tosa.greater", [zero, index], index.type.holding(tosa.element(BOOL)))
    return emit("tosa.select", [is_negative, tosa.add(index, whole), index], index.type)


def _embedding(operation: mlir.Operation) -> Value:
    weight, indices, *_ = operands(operation)
    return _gathered(operation, weight, [indices])


def _index(operation: mlir.Operation) -> Value:
    x, indices = operands(operation)
    return _gathered(operation, x, items(indices))


RULES: dict[str, Rule] = {"embedding": _embedding, "index": _index, "_unsafe_index": _index}

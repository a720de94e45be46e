"""Reading at indices, each as one `tosa.gather`. An index that is out of range stays so, for a back end to report."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from scaledmm.exporter.bridge import to_tosa
from scaledmm.exporter.rows.operands import Declined, Rule, converted, known_type, operand, result_of, static
from scaledmm.formats.dtypes import BOOL, I32, I64
from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands
from scaledmm.ir.torch_ops import LIST, dtype_of, family, items, shape_of
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value, emit
from scaledmm.kernels.tosa.arithmetic import Numbers


def _gathered(operation: mlir.Operation, x: Value, indices: Sequence[Value]) -> Value:
    """`x` at an index for each of its first axes. The indices broadcast."""
    (shape, dtype), sizes = result_of(operation), static(shape_of(x))
    if any(dtype_of(index) not in (I32, I64) for index in indices):
        raise Declined
    result, rank = static(shape), max(len(shape_of(index)) for index in indices)
    offsets = []
    for axis, index in enumerate(indices):
        place, size = Numbers(operand(index, operation, known_type(index), rank)), sizes[axis]
        if family(operation) != "embedding":
            place = Numbers(_from_the_start(place.value, size))
        if family(operation) == "_unsafe_index":  # a decomposition discards what it reads out of range
            place = place.min(size - 1).max(0)
        elif len(indices) > 1 or dtype_of(index) == I64:  # neither a sum nor a cast may bring it back in
            place = ((place < 0) | (place >= size)).choose(-math.prod(sizes[: axis + 1]), place)
        offsets.append((place.to(I32) * math.prod(sizes[axis + 1 : len(indices)])).value)
    rows, width = math.prod(sizes[: len(indices)]), math.prod(sizes[len(indices) :])
    count, moved = math.prod(result) // width, I32 if dtype == BOOL else dtype
    table = tosa.reshape(converted(to_tosa(x, operation), dtype, moved), [1, rows, width])
    flat = tosa.reshape(functools.reduce(tosa.add, offsets), [1, count])
    flat = tosa.cast(flat, I64) if dtype == I64 else flat  # TOSA gathers int64 only at int64 indices
    found = emit("tosa.gather", [table, flat], tensor((1, count, width), table.type.element))
    return converted(tosa.reshape(found, result), moved, dtype)


def _from_the_start(index: Value, size: int) -> Value:
    place = Numbers(index)
    return (place < 0).choose(place + size, place).value


def _embedding(operation: mlir.Operation) -> Value:
    weight, indices, *_ = operands(operation)
    return _gathered(operation, weight, [indices])


def _index(operation: mlir.Operation) -> Value:
    x, indices = operands(operation)
    return _gathered(operation, x, items(indices))


def _index_put(operation: mlir.Operation) -> Value:
    """torch-mlir converts it, but does not count a negative index from the end."""
    x, indices, *_ = operands(operation)
    given = items(indices)
    for axis, (index, size) in enumerate(zip(given, static(shape_of(x)), strict=False)):
        if dtype_of(index) in (I32, I64):
            place = _from_the_start(to_tosa(index, operation), size)
            given[axis] = emit("torch_c.from_builtin_tensor", [place], index.raw.type)
    operation.operands[1] = emit(LIST, given, indices.raw.type).raw
    raise Declined


RULES: dict[str, Rule] = {"index_put": _index_put, "embedding": _embedding, "index": _index, "_unsafe_index": _index}

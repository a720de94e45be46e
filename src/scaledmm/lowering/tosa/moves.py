"""Operations that move elements. The upstream lowerings trust every dynamic size and index, and read out of bounds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.ir import control, tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, origin, producer
from scaledmm.ir.tensors import AXES, Size
from scaledmm.ir.types import I1, I8, I64, INDEX
from scaledmm.ir.values import Value, as_value
from scaledmm.lowering.torch.scatters import scattered
from scaledmm.lowering.tosa.pointwise import Rule, is_ours, require_none
from scaledmm.lowering.tosa.shapes import sizes_of
from scaledmm.targets import Target

Move = Callable[..., Value]  # takes the operation and its stored operands


def _rule(move: Move, always: bool = False) -> Rule:
    def rule(operation: mlir.Operation, target: Target) -> list[Value] | None:
        given = operands(operation)
        shapes = [value for value in given if not value.type.container]
        is_static = all(producer(shape, "tosa.const_shape") for shape in shapes) and (
            is_ours(operation) or all(None not in value.type.shape for value in given)
        )
        is_packed = (dtype := tosa.dtype_of(given[0].type)) is not None and dtype.per_byte > 1
        if is_packed or (is_static and not always):
            return None
        return [tosa.as_result(move(operation, *map(tosa.stored, given)), operation.result)]

    return rule


def _at_most(size: Size, limit: Size) -> Value | bool:
    return as_value(size) <= limit if tensors.dynamic([size, limit]) else size <= limit


def _concat(operation: mlir.Operation, *parts: Value) -> Value:
    axis, shape = operation.attributes["axis"].value, tensors.sizes(parts[0])
    shape[axis] = functools.reduce(operator.add, (tensors.dim(part, axis) for part in parts))
    whole, starts = tensors.empty(shape, parts[0].type.element), list[Size]([0] * len(shape))
    for part in parts:
        sizes = tensors.sizes(part)
        for other in set(range(len(shape))) - {axis}:
            tosa.require_equal(sizes[other], shape[other], operation)
        whole = tensors.with_part(whole, starts, sizes, part)
        starts[axis] += sizes[axis]
    return whole


def _pad(operation: mlir.Operation, x: Value, padding: Value, fill: Value) -> Value:
    widths, sizes = sizes_of(padding), tensors.sizes(x)
    for width in widths:
        tosa.require_sizes(_at_most(0, width), operation)
    shape = [size + before + after for size, before, after in zip(sizes, widths[::2], widths[1::2], strict=True)]
    filled = tensors.generate(shape, x.type.element, lambda *_: tensors.extract(fill, 0))
    return tensors.with_part(filled, widths[::2], sizes, x)


def _slice(operation: mlir.Operation, x: Value, start: Value, size: Value) -> Value:
    """A size of -1 takes the rest of its axis."""
    starts, sizes = sizes_of(start), sizes_of(size)
    for axis, whole in enumerate(tensors.sizes(x)):
        sizes[axis] = whole - starts[axis] if sizes[axis] == -1 else sizes[axis]
        for low, high in (0, starts[axis]), (0, sizes[axis]), (starts[axis] + sizes[axis], whole):
            tosa.require_sizes(_at_most(low, high), operation)
    return tensors.part(x, starts, sizes)


def _reverse(operation: mlir.Operation, x: Value) -> Value:
    axis, sizes = operation.attributes["axis"].value, tensors.sizes(x)

    def entry(*at: Value) -> Value:
        return tensors.extract(x, *at[:axis], sizes[axis] - 1 - at[axis], *at[axis + 1 :])

    return tensors.generate(sizes, x.type.element, entry)


def _tile(operation: mlir.Operation, x: Value, multiples: Value) -> Value:
    sizes, counts = tensors.sizes(x), sizes_of(multiples)
    for count in counts:
        if isinstance(count, int):
            tosa.require_sizes(count >= 0, operation)

    def entry(*index: Value) -> Value:
        return tensors.extract(x, *(at % size for at, size in zip(index, sizes, strict=True)))

    return tensors.generate(list(map(operator.mul, sizes, counts)), x.type.element, entry)


def _transpose(operation: mlir.Operation, x: Value) -> Value:
    order = list(operation.attributes["perms"])
    output = tensors.empty([tensors.dim(x, axis) for axis in order], x.type.element)
    return tensors.generic([(x, AXES[: len(order)])], (output, "".join(AXES[axis] for axis in order)), lambda x, _: x)


def _in_range(operation: mlir.Operation, rows: Value, indices: Value, run: int = 1) -> Callable[[Value, Value], Value]:
    """Checks the indices [N, W] into the rows [N, K, C]. Returns what reads one, clamped, so that any is safe.

    Each index is the first of a `run` of rows.
    """
    count, size, _ = tensors.sizes(rows)
    tosa.require_equal(tensors.dim(indices, 0), count, operation)
    limit = as_value(size).to(I64) - (run - 1)
    cause = f"an index of {operation.name} is out of range" + (f" for {size} rows" if isinstance(size, int) else "")
    control.require((limit > 0) | as_value(tensors.dim(indices, 1)).eq(0), str(Diagnostic(origin(operation), cause)))
    require_none(indices, lambda index: (index < 0) | (index.to(I64, signed=True) >= limit), operation, cause)
    return lambda *at: tensors.extract(indices, *at).to(I64, signed=True).min(limit - 1).max(0)


def _gather(operation: mlir.Operation, rows: Value, indices: Value) -> Value:
    index, shape = _in_range(operation, rows, indices), [*tensors.sizes(indices), tensors.dim(rows, 2)]
    return tensors.generate(
        shape, rows.type.element, lambda n, w, c: tensors.extract(rows, n, index(n, w).to(INDEX), c)
    )


def _row_gather(operation: mlir.Operation, target: Target) -> list[Value]:
    """Each index gives a run of rows, of one tensor or of both planes of a block-scaled one."""
    *planes, indices, row_count = map(tosa.stored, operands(operation))
    run, (batch, count) = _length_of_run(operation, indices, row_count), tensors.sizes(indices)
    index, (*rows, width) = _in_range(operation, planes[0], indices, run), tensors.sizes(planes[0])
    if planes[1:]:
        per_byte = getattr(tosa.dtype_of(operands(operation)[0].type), "per_byte", 1)
        *found, blocks = tensors.sizes(planes[1])
        for size, needed in zip([*found, blocks * tosa.BLOCK], [*rows, width * per_byte], strict=True):
            tosa.require_equal(size, needed, operation)

    def gathered(plane: Value) -> Value:
        def entry(n: Value, w: Value, c: Value) -> Value:
            return tensors.extract(plane, n, index(n, w // run).to(INDEX) + w % run, c)

        return tensors.generate([batch, count * run, tensors.dim(plane, 2)], plane.type.element, entry)

    return [tosa.as_result(gathered(plane), result) for plane, result in zip(planes, operation.results, strict=True)]


def _length_of_run(operation: mlir.Operation, indices: Value, row_count: Value) -> int:
    """It sets the size of the result, so it cannot vary between calls."""
    literal, total, count = producer(row_count, "tosa.const"), operation.results[0].type.shape[1], indices.type.shape[1]
    if literal is not None:
        run = int(literal.attributes["values"][0])
    elif total > 0 and count:
        run = total // count
        cause = f"the row_count of {operation.name} must be {run}, by the size of its result"
        require_none(row_count, lambda given: given.ne(run), operation, cause)
    else:
        reason = f"the row_count of {operation.name} must be a tosa.const where the number of rows is dynamic"
        raise UnsupportedProgramError(Diagnostic(origin(operation), reason))
    tosa.require_sizes(run > 0, operation)
    return run


def _scatter(operation: mlir.Operation, rows: Value, indices: Value, updates: Value) -> Value:
    index, shape = _in_range(operation, rows, indices), [*tensors.sizes(indices), tensors.dim(rows, 2)]
    for found, needed in zip(tensors.sizes(updates), shape, strict=True):
        tosa.require_equal(found, needed, operation)
    places, element = tensors.generate(tensors.sizes(updates), I64, lambda n, w, _: index(n, w)), rows.type.element
    if element != I1:
        # IREE would write in place, under other readers of the rows.
        return scattered(tensors.materialised(tensors.copied(rows)), 1, places, updates)
    rows, updates = (tensors.elementwise([each], I8, lambda x: x.to(I8)) for each in (rows, updates))
    return tensors.elementwise([scattered(rows, 1, places, updates)], I1, lambda x: x.ne(0))


RULES: dict[str, Rule] = {
    "tosa.concat": _rule(_concat),
    "tosa.gather": _rule(_gather, always=True),
    "tosa.identity": _rule(lambda operation, x: x, always=True),
    "tosa.pad": _rule(_pad),
    "tosa.reverse": _rule(_reverse, always=True),
    "tosa.row_gather": _row_gather,
    "tosa.row_gather_block_scaled": _row_gather,
    "tosa.scatter": _rule(_scatter, always=True),
    "tosa.slice": _rule(_slice, always=True),
    "tosa.tile": _rule(_tile),
    "tosa.transpose": _rule(_transpose),
}

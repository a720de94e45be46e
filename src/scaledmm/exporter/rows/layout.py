"""Moving the elements of TOSA tensors, at static and dynamic sizes. A move that would change nothing is not emitted."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from scaledmm.exporter import constants
from scaledmm.exporter.rows.extents import Extent, Size, declared, shape, size_of, sizes_of
from scaledmm.formats import dtypes
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.types import I32, I64, tensor
from scaledmm.ir.values import Value, emit, scalar_attribute
from scaledmm.kernels.tosa.arithmetic import Numbers

_MOST_PARTS = 64  # of one `tosa.concat`, at the level 8K
_DIGIT, _DIGITS = 1024, 3  # a dynamic count is written in this base


def reshaped(x: Value, sizes: Sequence[Size], result: Shape | None = None) -> Value:
    """`result` is the shape of the type, where that knows less than `sizes`."""
    type = tensor(declared(sizes) if result is None else result, x.type.element)
    return x if type == x.type and type.shape.count(None) < 2 else emit("tosa.reshape", [x, shape(sizes)], type)


def with_rank(x: Value, rank: int, after: int = 0) -> Value:
    """With `after` axes of size 1 at the end, and as many at the start as make up the rank."""
    missing = rank - len(x.type.shape)
    return reshaped(x, [*[1] * (missing - after), *sizes_of(x), *[1] * after]) if missing else x


def permuted(x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    moved = [axis for axis in order if x.type.shape[axis] != 1]
    if moved == sorted(moved):
        return reshaped(x, [size_of(x, axis) for axis in order])
    type = tensor(tuple(x.type.shape[axis] for axis in order), x.type.element)
    return emit("tosa.transpose", [x], type, perms=mlir.DenseI32ArrayAttr.get(list(order)))


def moved_axis(x: Value, source: int, target: int) -> Value:
    order = list(range(len(x.type.shape)))
    order.insert(target % len(order), order.pop(source))
    return permuted(x, order)


def sliced(x: Value, axis: int, start: Size, count: Size) -> Value:
    if isinstance(count, int) and count == x.type.shape[axis]:
        return x
    starts, sizes = list[Size]([0] * len(x.type.shape)), sizes_of(x)
    starts[axis], sizes[axis] = start, count
    return emit("tosa.slice", [x, shape(starts), shape(sizes)], tensor(declared(sizes), x.type.element))


def padded(x: Value, axis: int, before: Size, after: Size, fill: Value | float) -> Value:
    """`fill` has one element."""
    if before == after == 0:
        return x
    widths, sizes = list[Size]([0] * 2 * len(x.type.shape)), sizes_of(x)
    widths[2 * axis : 2 * axis + 2], sizes[axis] = (before, after), sizes[axis] + before + after
    fill = reshaped(fill, [1]) if isinstance(fill, Value) else tosa.const(fill, tensor((1,), x.type.element))
    return emit("tosa.pad", [x, shape(widths), fill], tensor(declared(sizes), x.type.element))


def tiled(x: Value, counts: Sequence[Size]) -> Value:
    if all(count == 1 for count in counts):
        return x
    sizes = tuple(own and count and own * count for own, count in zip(x.type.shape, declared(counts), strict=True))
    return emit("tosa.tile", [x, shape(counts)], tensor(sizes, x.type.element))


def broadcast(x: Value, sizes: Sequence[Size]) -> Value:
    """Only a static size of 1 is repeated."""
    x = with_rank(x, len(sizes))
    return tiled(x, [size if own == 1 else 1 for own, size in zip(x.type.shape, sizes, strict=True)])


def joined(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_PARTS:
        return joined([joined(parts[at : at + _MOST_PARTS], axis) for at in range(0, len(parts), _MOST_PARTS)], axis)
    sizes, lengths = list(parts[0].type.shape), [part.type.shape[axis] for part in parts]
    sizes[axis] = None if None in lengths else sum(filter(None, lengths))
    return emit("tosa.concat", parts, tensor(tuple(sizes), parts[0].type.element), axis=scalar_attribute(axis, I32))


def reduced(x: Value, name: str, axes: Sequence[int]) -> Value:
    """The axes stay, with a size of 1."""
    for axis in (axis for axis in axes if x.type.shape[axis] != 1):
        type = tensor((*x.type.shape[:axis], 1, *x.type.shape[axis + 1 :]), x.type.element)
        x = emit(f"tosa.reduce_{name}", [x], type, axis=scalar_attribute(axis, I32))
    return x


def gathered(rows: Value, places: Value) -> Value:
    """Of `rows` [N, K, C], at the int32 `places` [N, W]."""
    type = tensor((*places.type.shape, rows.type.shape[2]), rows.type.element)
    return emit("tosa.gather", [rows, _index_for(rows, places)], type)


def scattered(rows: Value, places: Value, updates: Value) -> Value:
    """The inverse of `gathered`, for places that differ."""
    return emit("tosa.scatter", [rows, _index_for(rows, places), updates], rows.type)


def _index_for(rows: Value, places: Value) -> Value:
    """TOSA moves int64 only at int64 indices."""
    return tosa.cast(places, dtypes.I64) if rows.type.element == I64 else places


def taken(x: Value, axis: int, places: Value) -> Value:
    """Along one axis, at a vector of places."""
    sizes, count = sizes_of(x), size_of(places, 0)
    outer, inner = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
    found = gathered(reshaped(x, [outer, sizes[axis], inner]), broadcast(places, [outer, 1]))
    return reshaped(found, [*sizes[:axis], count, *sizes[axis + 1 :]])


def counting(count: Size, digits: int = _DIGITS) -> Value:
    """The int32 from 0 to below `count`. TOSA has no such op, so those of a dynamic count are built digit by digit."""
    if isinstance(count, int):
        return constants.const(np.arange(count, dtype=np.int32), tensor((count,), I32))
    numbers = counting(_DIGIT)
    if digits > 1:
        rows = (count + (_DIGIT - 1)) // _DIGIT
        high = Numbers(with_rank(counting(rows, digits - 1), 2, after=1))
        numbers = reshaped((high * _DIGIT + Numbers(with_rank(numbers, 2))).value, [rows * _DIGIT])
    return sliced(numbers, 0, 0, count)


def counted(size: Size, rank: int) -> Numbers:
    """A size as an int32 of one element. No op makes a tensor of a dynamic one, so that many ones are summed."""
    if isinstance(size, int):
        return Numbers(tosa.const(size, tensor((1,) * rank, I32)))

    def total(natural: int | Value) -> Numbers:
        if isinstance(natural, int):
            return counted(natural, 1)
        return Numbers(reduced(tiled(counted(1, 1).value, [Extent(natural)]), "sum", [0]))

    # One more of each, since a tensor cannot be empty.
    return Numbers(reshaped((total((size + 1).plus) - total((-size + 1).plus)).value, [1] * rank))

"""Reading and writing at indices. An index that is out of range stays so, for a back end to report."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass

from scaledmm.exporter.bridge import to_tosa
from scaledmm.exporter.rows import layout
from scaledmm.exporter.rows.casts import computing_type, converted
from scaledmm.exporter.rows.extents import Size, size_of, sizes_of
from scaledmm.exporter.rows.operands import Declined, Rule, axis, known_type, number, operand, result_of
from scaledmm.exporter.rows.shapes import with_slice
from scaledmm.formats.dtypes import I32, DType
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands
from scaledmm.ir.torch_ops import family, is_none, items, shape_of, text
from scaledmm.ir.values import Value
from scaledmm.kernels.tosa.arithmetic import Numbers

_FROM_THE_END = ("index", "_unsafe_index", "index_put")  # these take negative indices
_REDUCTIONS = {"sum": "sum", "prod": "product", "amax": "max", "amin": "min"}
_STEPS = {"sum": operator.add, "product": operator.mul, "max": Numbers.max, "min": Numbers.min}


def _with_axes(value: Value, operation: mlir.Operation) -> Value:
    """A 0-d tensor is indexed as one of size 1."""
    return layout.with_rank(to_tosa(value, operation), max(1, len(shape_of(value))))


def _places(operation: mlir.Operation, indices: Mapping[int, Value], sizes: list[Size], rank: int) -> Value:
    """The int32 offsets into the indexed axes of a tensor, taken as one. The indices broadcast."""
    flat, outside = None, []
    for along, index in indices.items():
        place = Numbers(operand(index, operation, dtype := known_type(index), rank))
        length = layout.counted(sizes[along], rank)
        limit = place.like(known) if isinstance(known := sizes[along], int) else length.to(dtype)
        if family(operation) in _FROM_THE_END:
            place = (place < 0).choose(place + limit, place)
        if family(operation) == "_unsafe_index":  # a decomposition discards what it reads out of range
            place = place.min(limit - 1).max(0)
        else:  # neither a sum nor a cast may bring it back in
            outside.append((place < 0) | (place >= limit))
        flat = place.to(I32) if flat is None else flat * length + place.to(I32)
    assert flat is not None
    return (functools.reduce(operator.or_, outside).choose(-1, flat) if outside else flat).value


@dataclass(frozen=True)
class _Indexed:
    """A tensor as a matrix, whose rows some indices name."""

    order: list[int]  # of its axes, with the indexed ones first
    sizes: list[Size]  # in that order
    rows: Value  # [1, K, C]
    places: Value  # [1, W]
    picked: list[Size]  # the shape of the indices, and then that of a row
    picked_order: list[int]  # the order in which eager has those axes

    @classmethod
    def of(cls, operation: mlir.Operation, x: Value, indices: Mapping[int, Value], least_rank: int = 0) -> _Indexed:
        rank, own = max(least_rank, *(len(shape_of(index)) for index in indices.values())), sizes_of(x)
        order = [*indices, *(each for each in range(len(own)) if each not in indices)]
        sizes, places = [own[each] for each in order], _places(operation, indices, own, rank)
        front, row = sizes[: len(indices)], sizes[len(indices) :]
        first = min(indices) if max(indices) - min(indices) < len(indices) else 0  # neighbours keep their place
        return cls(
            order,
            sizes,
            layout.reshaped(layout.permuted(x, order), [1, math.prod(front), math.prod(row)]),
            layout.reshaped(places, [1, math.prod(sizes_of(places))]),
            [*sizes_of(places), *row],
            [*range(rank, rank + first), *range(rank), *range(rank + first, rank + len(row))],
        )

    def read(self) -> Value:
        return layout.permuted(layout.reshaped(layout.gathered(self.rows, self.places), self.picked), self.picked_order)

    def write(self, values: Value, dtype: DType, reduction: str | None) -> Value:
        values = layout.permuted(layout.with_rank(values, len(self.picked)), _inverse(self.picked_order))
        updates = layout.broadcast(values, self.picked)
        updates = layout.reshaped(updates, [1, size_of(self.places, 1), size_of(self.rows, 2)])
        rows = _written(self.rows, self.places, updates, dtype, reduction)
        return layout.permuted(layout.reshaped(rows, self.sizes), _inverse(self.order))


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _written(rows: Value, places: Value, updates: Value, dtype: DType, reduction: str | None) -> Value:
    """TOSA forbids equal indices. So the last of them writes for all, and the others go to spare rows."""
    (batch, count), length = sizes_of(places), size_of(rows, 1)
    same = Numbers(layout.reshaped(places, [batch, count, 1])).eq(Numbers(layout.reshaped(places, [batch, 1, count])))
    if reduction:
        updates = _combined(layout.gathered(rows, places), same, updates, dtype, reduction)
    if count == 1:
        return layout.scattered(rows, places, updates)
    turns = layout.counting(count)
    is_later = Numbers(layout.with_rank(turns, 3)) > Numbers(layout.with_rank(turns, 3, after=1))
    is_lost = Numbers(layout.reshaped(layout.reduced((same & is_later).value, "any", [2]), [batch, count]))
    spare = Numbers(layout.with_rank(turns, 2)) + layout.counted(length, 2)
    longer = layout.padded(rows, 1, 0, count, 0)
    return layout.sliced(layout.scattered(longer, is_lost.choose(spare, Numbers(places)).value, updates), 1, 0, length)


def _combined(old: Value, same: Numbers, updates: Value, dtype: DType, reduction: str) -> Value:
    """Each old row with all the updates of its place."""
    if reduction == "product" and not dtype.encoding:
        raise Declined("TOSA has no product of integers along an axis")
    wide, (batch, count, width) = computing_type(dtype), sizes_of(updates)
    terms = converted(updates, dtype, wide)
    own, others = (Numbers(layout.reshaped(terms, [batch, *axes, width])) for axes in ((count, 1), (1, count)))
    neutral = {"sum": others.like(0), "product": others.like(1)}.get(reduction, own)
    spread = Numbers(layout.with_rank(same.value, 4, after=1)).choose(others, neutral)
    totals = Numbers(layout.reshaped(layout.reduced(spread.value, reduction, [2]), [batch, count, width]))
    return converted(_STEPS[reduction](Numbers(converted(old, dtype, wide)), totals).value, wide, dtype)


def _embedding(operation: mlir.Operation) -> Value:
    weight, indices, *_ = operands(operation)
    return _Indexed.of(operation, to_tosa(weight, operation), {0: indices}).read()


def _at_indices(operation: mlir.Operation) -> _Indexed:
    x, listed, *_ = operands(operation)
    indices = {along: index for along, index in enumerate(items(listed)) if not is_none(index)}
    return _Indexed.of(operation, to_tosa(x, operation), indices)


def _along_an_axis(operation: mlir.Operation) -> _Indexed:
    x, dim, index, *_ = operands(operation)
    return _Indexed.of(operation, _with_axes(x, operation), {axis(dim, x): index}, least_rank=1)


def _index_put(operation: mlir.Operation) -> Value:
    (_, _, values, accumulates), dtype = operands(operation), result_of(operation)[1]
    indexed, given = _at_indices(operation), operand(values, operation, dtype, len(shape_of(values)))
    if (extra := len(given.type.shape) - len(indexed.picked)) > 0:  # eager drops these axes of size 1
        given = layout.reshaped(given, sizes_of(given)[extra:])
    return indexed.write(given, dtype, "sum" if number(accumulates) else None)


def _index_copy(operation: mlir.Operation) -> Value:
    reduction = "sum" if family(operation) == "index_add" else None
    values = to_tosa(operands(operation)[3], operation)
    return _along_an_axis(operation).write(values, result_of(operation)[1], reduction)


def _lines(x: Value, along: int) -> Value:
    """As [N, K, 1], where K is that axis."""
    sizes = sizes_of(x)
    return layout.reshaped(
        layout.moved_axis(x, along, -1), [math.prod(sizes[:along] + sizes[along + 1 :]), sizes[along], 1]
    )


def _from_lines(lines: Value, along: int, sizes: list[Size]) -> Value:
    return layout.moved_axis(layout.reshaped(lines, [*sizes[:along], *sizes[along + 1 :], sizes[along]]), -1, along)


def _places_in_lines(operation: mlir.Operation, x: Value, along: int) -> tuple[Value, list[Size]]:
    """For `gather` and `scatter`. Also the sizes of the index."""
    places = _places(operation, {along: operands(operation)[2]}, sizes_of(x), len(x.type.shape))
    lines = _lines(places, along)
    return layout.reshaped(lines, sizes_of(lines)[:2]), sizes_of(places)


def _gather(operation: mlir.Operation) -> Value:
    source, dim, *_ = operands(operation)
    x, along = _with_axes(source, operation), axis(dim, source)
    places, sizes = _places_in_lines(operation, x, along)
    for other in (each for each in range(len(sizes)) if each != along):
        x = layout.sliced(x, other, 0, sizes[other])
    return _from_lines(layout.gathered(_lines(x, along), places), along, sizes)


def _scatter(operation: mlir.Operation) -> Value:
    """The index may be smaller than both the tensor and the source."""
    (target, dim, _, source, *how), dtype = operands(operation), result_of(operation)[1]
    x, values, along = _with_axes(target, operation), _with_axes(source, operation), axis(dim, target)
    reduction = _REDUCTIONS[text(how[0]) or ""] if how else "sum" if family(operation) == "scatter_add" else None
    (places, sizes), wholes = _places_in_lines(operation, x, along), []
    for each, length in enumerate(sizes):
        values = layout.sliced(values, each, 0, length)
        if each != along and (part := layout.sliced(x, each, 0, length)) is not x:
            wholes.append((x, each))
            x = part
    x = _from_lines(_written(_lines(x, along), places, _lines(values, along), dtype, reduction), along, sizes_of(x))
    for whole, each in reversed(wholes):
        x = with_slice(whole, x, each, 0)
    return x


RULES: dict[str, Rule] = {
    "embedding": _embedding,
    **dict.fromkeys(("index", "_unsafe_index"), lambda operation: _at_indices(operation).read()),
    "index_select": lambda operation: _along_an_axis(operation).read(),
    "gather": _gather,
    "index_put": _index_put,
    **dict.fromkeys(("index_copy", "index_add"), _index_copy),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), _scatter),
}

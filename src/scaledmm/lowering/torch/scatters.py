"""Writing into a tensor at indices, which `checks` has put in range. Updates of one element apply in order."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from scaledmm.formats.dtypes import BOOL
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.tensors import Size
from scaledmm.ir.torch_ops import family, literal, text
from scaledmm.ir.types import I64, Type
from scaledmm.ir.values import Value, as_value
from scaledmm.lowering.torch import gathers
from scaledmm.lowering.torch.casts import cast, convert
from scaledmm.lowering.torch.pointwise import axis_of, computing_type, type_of

Combine = Callable[[Value, Value], Value]
_COMBINES: dict[str | None, Combine] = {"sum": operator.add, "prod": operator.mul, "amax": Value.max, "amin": Value.min}


def lower_index_put(operation: mlir.Operation, x: Value, indices: Value, values: Value, accumulate: Value) -> Value:
    def put(target: Value, updates: Value, combine: Combine | None) -> Value:
        return _put(target, gathers.index_list(indices), updates, combine)

    return _computed(x, values, operator.add if literal(accumulate) else None, put)


def lower_index_copy(operation: mlir.Operation, x: Value, dim: Value, index: Value, values: Value, *_: Value) -> Value:
    """And `index_add`."""

    def put(target: Value, updates: Value, combine: Combine | None) -> Value:
        return _put(target, [*[None] * axis_of(dim, x), gathers.with_an_axis(index)], updates, combine)

    return _computed(x, values, operator.add if family(operation) == "index_add" else None, put)


def lower_scatter(operation: mlir.Operation, x: Value, dim: Value, index: Value, values: Value, *how: Value) -> Value:
    def put(target: Value, updates: Value, combine: Combine | None) -> Value:
        indices, axis = gathers.with_an_axis(index), axis_of(dim, x)
        gathers.require_within(indices, target, skipped=axis)
        gathers.require_within(indices, updates)
        used = tensors.part(updates, [0] * len(indices.type.shape), tensors.sizes(indices))
        return scattered(target, axis, indices, used, combine)

    combine = _COMBINES[text(how[0])] if how else operator.add if family(operation) == "scatter_add" else None
    return _computed(x, values, combine, put)


def _computed(x: Value, values: Value, combine: Combine | None, put: Callable[..., Value]) -> Value:
    """Runs `put` on builtin tensors of a type that IREE can combine and store."""
    dtype = type_of(x)
    working = computing_type(dtype) if combine or dtype == BOOL else dtype
    result = put(gathers.with_an_axis(cast(x, working)), gathers.with_an_axis(cast(values, working)), combine)
    if working != dtype:
        result = tensors.elementwise([result], Type(dtype.storage), lambda element: convert(element, working, dtype))
    return gathers.shaped_as(result, x.raw)


def _put(target: Value, indices: Sequence[Value | None], values: Value, combine: Combine | None) -> Value:
    selection, sizes = gathers.Selection(target, indices), tensors.sizes(target)
    gathers.require_broadcast(values, selection.sizes)
    leading = selection.sizes[: len(selection.sizes) - len(sizes) + selection.depth]
    offsets = tensors.generate(leading, I64, lambda *at: _offset(selection.place(*at), sizes))
    if values.type != tensors.shaped(selection.sizes, values.type.element):
        given = values
        values = tensors.generate(selection.sizes, given.type.element, lambda *at: gathers.broadcast_element(given, at))
    return _scatter(target, selection.depth, offsets, values, combine)


def scattered(target: Value, axis: int, indices: Value, values: Value, combine: Combine | None = None) -> Value:
    """As `torch.scatter`, on builtin tensors."""
    sizes = tensors.sizes(target)
    offsets = tensors.elementwise(
        [indices], I64, lambda index: _offset(gathers.place_along(axis, index, target), sizes)
    )
    return _scatter(target, len(sizes), offsets, values, combine)


def _offset(place: Sequence[Value], sizes: Sequence[Size]) -> Value:
    offset = as_value(0)
    for index, size in zip(place, sizes, strict=False):
        offset = offset * size + index
    return offset.to(I64)


def _scatter(target: Value, depth: int, offsets: Value, values: Value, combine: Combine | None) -> Value:
    """Each offset counts along the first `depth` axes of `target`, and takes a slice of its other axes."""
    sizes, count = tensors.sizes(target), math.prod(tensors.sizes(offsets))
    # IREE would compute an operand inside the scatter, on a stack that no dynamic size fits. A reshape prevents that,
    # and an axis of size 1 keeps each from being dropped.
    if offsets.type.shape[1:] == (1,):  # it has the shape of `indices` already
        column = offsets
        offsets = tensors.generate([count], I64, lambda row: tensors.extract(column, row, 0))
    width = [math.prod(sizes[depth:]), 1]
    rows = tensors.reshape(target, [math.prod(sizes[:depth]), *width])
    updates, indices = tensors.reshape(values, [count, *width]), tensors.reshape(offsets, [count, 1])
    rows = tensors.scatter(
        rows, indices, updates, lambda new, old: combine(old, new) if combine else new, distinct=False
    )
    return tensors.reshape(rows, sizes)

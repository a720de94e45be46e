"""Stable sorts along one axis, and searches in a sorted one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.control import loop
from scaledmm.ir.tensors import AXES, Size
from scaledmm.ir.torch_ops import literal
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import F32, I32, I64, INDEX, Type
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels.cpu import radix_sort
from scaledmm.kernels.exact import BIAS, MANTISSA_BITS
from scaledmm.kernels.gpu.matmul import flow
from scaledmm.lowering.torch import gathers
from scaledmm.lowering.torch.casts import cast
from scaledmm.lowering.torch.pointwise import axis_of, computing_type, require_of_sizes, type_of
from scaledmm.lowering.torch.reductions import ordered_keys
from scaledmm.lowering.torch.scatters import scattered

# The longest axes on which counting is the quickest way.
_SHORT_ON_CPUS, _SHORT_ON_GPUS = 128, 4096
_MERGES_AT_ONCE = 8  # for a dynamic length, since IREE submits each round of a loop on its own


def lower_sort(operation: mlir.Operation, x: Value, *arguments: Value, on_cpu: bool = False) -> list[Value]:
    dim, descending = arguments[-2:]
    axis, keys = axis_of(dim, x), ordered_keys(gathers.with_an_axis(cast(x, computing_type(type_of(x)))))
    if literal(descending):
        keys = tensors.elementwise([keys], keys.type.element, lambda key: ~key)
    length = keys.type.shape[axis]
    if length == 1:
        order = tensors.full(tensors.sizes(keys), 0, I64)
    elif length is not None and length <= (_SHORT_ON_CPUS if on_cpu else _SHORT_ON_GPUS):
        order = _by_counting(keys, axis)
    else:
        order = (radix_sort.order if on_cpu else _by_merging)(keys, axis)
    values = gathers.with_an_axis(x) if length == 1 else gathers.gathered(gathers.with_an_axis(x), axis, order)
    return [gathers.shaped_as(value, x.raw) for value in (values, order)]


def _by_counting(keys: Value, axis: int) -> Value:
    """An element's place is the count of those that precede it: n^2 comparisons, but all independent."""
    sizes, letters = tensors.sizes(keys), AXES[: len(keys.type.shape)]

    def counted(key: Value, other: Value, count: Value) -> Value:
        earlier = tensors.loop_index(len(sizes)).to(I32) < tensors.loop_index(axis).to(I32)
        return count + ((other < key) | (other.eq(key) & earlier)).to(I32)

    both = [(keys, letters), (keys, letters.replace(letters[axis], "z"))]
    places = tensors.generic(both, (tensors.full(sizes, 0, I32), letters), counted)
    positions = tensors.generate(sizes, I64, lambda *at: at[axis].to(I64))
    return scattered(tensors.full(sizes, 0, I64), axis, places, positions)


def _by_merging(keys: Value, axis: int) -> Value:
    """Each launch merges pairs of sorted runs. Every place finds by bisection how many before it are from the left."""
    length = (sizes := tensors.sizes(keys))[axis]

    def merged(order: Value, step: Size, *at: Value) -> Value:
        def read(tensor: Value, place: Value) -> Value:
            return tensors.extract(tensor, *at[:axis], place.max(0).min(length - 1), *at[axis + 1 :])

        def left_comes_first(first: Value, second: Value) -> Value:
            return read(keys, first.to(INDEX)) <= read(keys, second.to(INDEX))

        def is_taken(from_left: Value) -> Value:
            return left_comes_first(read(order, left + from_left), read(order, right + taken - from_left - 1))

        width = as_value(1) << step
        taken = at[axis] & 2 * width - 1
        left = at[axis] - taken
        right = (left + width).min(length)
        on_left, on_right = right - left, (right + width).min(length) - right
        count = _bisect((taken - on_right).max(0), taken.min(on_left), as_value(step + 1), is_taken)
        first, second = read(order, left + count), read(order, right + taken - count)
        takes_left = (count < on_left) & ((taken - count >= on_right) | left_comes_first(first, second))
        return select(takes_left, first, second)

    def after(steps: Iterable[Size], order: Value) -> Value:
        for step in steps:
            order = flow.gather(sizes, I64, functools.partial(merged, order, step))
        return order

    order = tensors.generate(sizes, I64, lambda *at: at[axis].to(I64))
    if isinstance(length, int):
        return after(range((length - 1).bit_length()), order)
    needed = _bit_length(length.max(1) - 1)

    def one_round(first: Value, order: Value) -> list[Value]:
        """A step past those that are needed has no run on its right, and changes nothing."""
        return [after([(first + i).min(needed) for i in range(_MERGES_AT_ONCE)], tensors.known_as(order, sizes))]

    return tensors.known_as(loop(0, needed, _MERGES_AT_ONCE, one_round, [order])[0], sizes)


def lower_searchsorted(operation: mlir.Operation, ordered: Value, values: Value, *flags: Value) -> Value:
    """It halves at the same places as eager, and so agrees even where NaN leaves the boundaries unordered."""
    boundaries, wanted = (to_builtin(cast(x, computing_type(type_of(x)))) for x in (ordered, values))
    *batch, length = tensors.sizes(boundaries)
    for own, theirs in zip(batch, sizes := tensors.sizes(wanted), strict=False):
        if tensors.dynamic([own, theirs]):
            require_of_sizes(lambda own=own, theirs=theirs: as_value(own).eq(theirs))
    element = Type(type_of(Value(operation.result)).storage)

    def place(value: Value) -> Value:
        row = [tensors.loop_index(axis) for axis in range(len(batch))]

        def is_below(at: Value) -> Value:
            boundary = tensors.extract(boundaries, *row, at.min(length - 1))
            return ~(boundary > value if literal(flags[1]) else boundary >= value)

        return _bisect(as_value(0), as_value(length), _bit_length(length), is_below).to(element)

    if isinstance(length, int):
        return tensors.elementwise([wanted], element, place)
    return flow.one_launch(sizes, element, lambda: tensors.elementwise([wanted], element, place))


def _bit_length(size: Size) -> Size:
    """Or one more. It is read from a float's exponent, since Vulkan cannot count the leading zeros of 64 bits."""
    if isinstance(size, int):
        return size.bit_length()
    return ((size.to(I64).to(F32).bitcast(I32) >> MANTISSA_BITS) - (BIAS - 1)).max(0).to(INDEX)


def _bisect(low: Value, high: Value, steps: Size, holds: Callable[[Value], Value]) -> Value:
    """The first index from `low` at which `holds` fails, or else `high`. It may be asked about `high` too.

    `steps` that are an int are unrolled, so that IREE can fuse and vectorise them.
    """

    def halve(_: object, low: Value, high: Value) -> list[Value]:
        middle = low + high >> 1
        above = holds(middle) & (low < high)
        return [select(above, middle + 1, low), select(above, high, middle)]

    if isinstance(steps, Value):
        return loop(0, steps, 1, halve, [low, high])[0]
    for step in range(steps):
        low, high = halve(step, low, high)
    return low

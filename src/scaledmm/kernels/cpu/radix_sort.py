"""A stable sort of integers along one axis, a byte at a time from the lowest, in time that is linear in the axis."""

from __future__ import annotations

import hashlib
import math

from scaledmm.ir import tensors, vectors
from scaledmm.ir.control import loop, require, when
from scaledmm.ir.dispatch import Buffer, dispatch, scratch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I32, I64, INDEX, vector
from scaledmm.ir.values import Value, as_value, constant

_DIGITS = 256
_LANES = 16
_SHORT = 96  # up to here, comparing all pairs costs less than going through the digits' counts
_MOST_WORKGROUPS = 64


def order(keys: Value, axis: int) -> Value:
    """The positions along `axis` that put the signed `keys` in ascending order."""
    sizes, element = tensors.sizes(keys), keys.type.element
    length, stride = sizes[axis], math.prod(sizes[axis + 1 :])
    rows = math.prod(sizes[:axis]) * stride
    groups = min(rows, _MOST_WORKGROUPS) if isinstance(rows, int) else rows.min(_MOST_WORKGROUPS)

    def body(rows: Size, groups: Size, length: Size, stride: Size, given: Buffer, found: Buffer, *room: Buffer) -> None:
        own_keys, own_positions = (each.window(workgroup() * 2 * length) for each in room)
        counts, short = scratch(_DIGITS, I64), (scratch(_SHORT, element), scratch(_SHORT, I32))

        def sort(index: Value) -> None:
            start = index // stride * length * stride + index % stride
            row = _Row(given.window(start), found.window(start), length, stride)
            is_short = as_value(length) <= _SHORT
            when(is_short, lambda: row.by_counting(*short), lambda: row.by_digits(own_keys, own_positions, counts))

        loop(workgroup() * rows // groups, (workgroup() + 1) * rows // groups, 1, sort)

    require((as_value(length).to(I64) - 1) < 1 << 32, "a sort takes at most 2^32 elements along its axis")
    name = f"scaledmm_sort_{hashlib.sha256(repr((keys.type, axis)).encode()).hexdigest()[:12]}"
    outputs = [(sizes, I64), ([groups * 2 * length], element), ([groups * 2 * length], I32)]
    return dispatch(name, [groups], [rows, groups, length, stride], [keys], outputs, body)[0]


class _Row:
    def __init__(self, keys: Buffer, order: Buffer, length: Size, stride: Size) -> None:
        self.keys, self.order, self.length, self.stride = keys, order, length, stride

    def by_counting(self, keys: Buffer, places: Buffer) -> None:
        """An element's place is the count of those that precede it."""

        def place(first: Value) -> None:
            own = keys.load(first, _LANES)
            at = constant(range(_LANES), vector(_LANES, I32)) + vectors.splat(first.to(I32), _LANES)

            def count(other: Value, total: Value) -> list[Value]:
                theirs, earlier = vectors.splat(keys.item(other), _LANES), vectors.splat(other.to(I32), _LANES) < at
                return [total + ((theirs < own) | (theirs.eq(own) & earlier)).to(I32)]

            places.store(first, loop(0, self.length, 1, count, [constant(0, at.type)])[0])

        loop(0, self.length, 1, lambda at: keys.store(at, self.keys.item(at * self.stride)))
        loop(0, self.length, _LANES, place)
        loop(0, self.length, 1, lambda at: self.order.store(places.item(at).to(INDEX) * self.stride, at.to(I64)))

    def by_digits(self, keys: Buffer, positions: Buffer, counts: Buffer) -> None:
        """`keys` and `positions` each have room for the row twice, and every pass goes from one half to the other."""
        length, element, first = self.length, keys.element, self.keys.item(0)

        def copy_in(at: Value, varying: Value) -> list[Value]:
            key = self.keys.item(at * self.stride)
            keys.store(at, key ^ 1 << element.bits - 1)  # ordered as unsigned
            positions.store(at, at.to(I32))
            return [varying | key ^ first]

        def deal(shift: Value, source: Value) -> list[Value]:
            target = length - source

            def advance(key: Value) -> Value:
                digit = (key >> shift & _DIGITS - 1).to(INDEX)
                counts.store(digit, (count := counts.item(digit)) + 1)
                return count.to(INDEX)

            def count(at: Value) -> None:
                advance(keys.item(at))

            def start(digit: Value, total: Value) -> list[Value]:
                count = counts.item(digit)
                counts.store(digit, total)
                return [total + count]

            def move(at: Value) -> None:
                place = advance(key := keys.item(at))
                keys.store(place, key)
                positions.store(place, positions.item(at))

            loop(0, _DIGITS, 8, lambda digit: counts.store(digit, constant(0, vector(8, I64))))
            loop(source, source + length, 1, count)
            loop(0, _DIGITS, 1, start, [target.to(I64)])
            loop(source, source + length, 1, move)
            return [target]

        def deal_if_it_varies(bit: Value, source: Value) -> list[Value]:
            shift = bit.to(element)
            return when((varying >> shift & _DIGITS - 1).ne(0), lambda: deal(shift, source), lambda: [source], [INDEX])

        (varying,) = loop(0, length, 1, copy_in, [constant(0, element)])
        (source,) = loop(0, element.bits, 8, deal_if_it_varies, [as_value(0)])
        loop(0, length, 1, lambda at: self.order.store(at * self.stride, positions.item(source + at).to(I64)))

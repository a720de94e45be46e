"""Long sums and scans in blocks, where no wider type is at hand. Rounding errors then grow only within a block."""

from __future__ import annotations

import operator
from collections.abc import Callable

from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import tensors
from scaledmm.ir.tensors import AXES, Size
from scaledmm.ir.values import Value, as_value, select

Combine = Callable[[Value, Value], Value]
LENGTH = 1024
_LEVELS = 2  # of blocks, after which 2^30 terms are one more block


def summed(source: Value, axis: int, levels: int = _LEVELS) -> Value:
    sizes, letters = tensors.sizes(source), AXES[: len(source.type.shape)]
    if levels and not _is_short(sizes[axis]):
        return summed(summed(_cut(source, axis), axis + 1, 0), axis, levels - 1)
    start = tensors.full(_with(sizes, axis), 0, source.type.element)
    return tensors.generic([(source, letters)], (start, letters.replace(letters[axis], "")), operator.add)


def scanned(
    source: Value, axis: int, scan: Callable[[Value, int], Value], combine: Combine, levels: int = _LEVELS
) -> Value:
    """`scan` in each block, combined with the running total of the blocks before."""
    if not levels or _is_short(tensors.dim(source, axis)):
        return scan(source, axis)
    within = scan(_cut(source, axis), axis + 1)
    sizes, element = tensors.sizes(within), source.type.element
    length = sizes.pop(axis + 1)
    ends = tensors.generate(sizes, element, lambda *at: tensors.extract(within, *_with(at, axis, at[axis], length - 1)))
    earlier = scanned(ends, axis, scan, combine, levels - 1)

    def total(*at: Value) -> Value:
        block = at[axis] // LENGTH
        own = tensors.extract(within, *_with(at, axis, block, at[axis] % LENGTH))
        return select(block.eq(0), own, combine(tensors.extract(earlier, *_with(at, axis, block.max(1) - 1)), own))

    return tensors.generate(tensors.sizes(source), element, total)


def _is_short(size: Size) -> bool:
    return isinstance(size, int) and size <= LENGTH


def _cut(source: Value, axis: int) -> Value:
    """With the blocks along `axis`, and their elements along the next. Zeros fill the last block."""
    sizes = tensors.sizes(source)
    size = sizes[axis]

    def element(*at: Value) -> Value:
        place = at[axis] * LENGTH + at[axis + 1]
        found = tensors.extract(source, *at[:axis], place.min(as_value(size) - 1), *at[axis + 2 :])
        return select(place < size, found, 0)

    length = LENGTH if isinstance(size, int) else size.min(LENGTH)
    blocks = tensors.generate(_with(sizes, axis, ceil_div(size, LENGTH), length), source.type.element, element)
    return tensors.materialised(blocks)


def _with(place: tuple[Size, ...] | list[Size], axis: int, *items: Size) -> list[Size]:
    return [*place[:axis], *items, *place[axis + 1 :]]

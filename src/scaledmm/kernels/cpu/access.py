"""Reads and writes that stop at the ragged end of a row."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from scaledmm.formats.dtypes import DType
from scaledmm.formats.packing import pack, unpack
from scaledmm.ir import vectors
from scaledmm.ir.control import when
from scaledmm.ir.dispatch import Buffer
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import vector
from scaledmm.ir.values import Value
from scaledmm.kernels import codecs


def load_padded(buffer: Buffer, row: Size, at: Value, lanes: int, length: int) -> Value:
    """Elements from position `at` of the row of `length` that starts at `row`, and zeros past its end.

    `at` is a multiple of `lanes`, and lies within the row.
    """
    if length % lanes == 0:
        return buffer.load(at + row, lanes)

    def last() -> list[Value]:
        return [vectors.zero_padded(buffer.load(at + row, length % lanes), lanes)]

    if length < lanes:
        return last()[0]
    return when(at <= length - lanes, lambda: [buffer.load(at + row, lanes)], last, [vector(lanes, buffer.element)])[0]


def store_clipped(buffer: Buffer, row: Size, at: Value, value: Value, length: int) -> None:
    """The inverse of `load_padded`."""
    lanes = vectors.lanes_of(value)
    if length % lanes == 0:
        buffer.store(at + row, value)
        return
    kept = range(length % lanes)
    when(
        at <= length - lanes,
        lambda: buffer.store(at + row, value),
        lambda: buffer.store(at + row, vectors.shuffle(value, kept)),
    )


def load_up_to(buffer: Buffer, row: Size, at: Value, lanes: int, length: Size) -> Value:
    """`load_padded` for a length that may be dynamic."""
    if isinstance(length, int):
        return load_padded(buffer, row, at, lanes, length)
    whole, part = (lambda: [buffer.load(at + row, lanes)]), (lambda: [buffer.load_first(at + row, lanes, length - at)])
    return when(at + lanes <= length, whole, part, [vector(lanes, buffer.element)])[0]


def store_up_to(buffer: Buffer, row: Size, at: Value, value: Value, length: Size) -> None:
    """`store_clipped` for a length that may be dynamic."""
    if isinstance(length, int):
        store_clipped(buffer, row, at, value, length)
        return
    fits = at + vectors.lanes_of(value) <= length
    when(fits, lambda: buffer.store(at + row, value), lambda: buffer.store_first(at + row, value, length - at))


def widen(stored: Value, dtype: DType) -> Value:
    """Whole groups of a buffer's elements as float32."""
    return codecs.decode(unpacked(stored, dtype), dtype)


def unpacked(stored: Value, dtype: DType) -> Value:
    """One code a lane, whose high bits are not cleared."""
    return _recut(stored, dtype.stored_size(dtype.group), unpack, dtype)


def packed(codes: Value, dtype: DType) -> Value:
    return _recut(codes, dtype.group, pack, dtype)


def _recut(lanes: Value, size: int, recut: Callable[[Sequence[Value], DType], list[Value]], dtype: DType) -> Value:
    """Each `size` neighbours are one group."""
    if dtype.group == 1:
        return lanes
    total = vectors.lanes_of(lanes)
    return vectors.interleave(*recut([vectors.shuffle(lanes, range(at, total, size)) for at in range(size)], dtype))

"""The form of a constant FP6 weight, in which no code lies across two bytes.

Sixteen codes of a column are three words. The first two hold their low four bits, and the third their high two.
Code `4 * i + j` lies in byte `j` of those words, in the `i`-th field of its width.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.ir import tensors, vectors
from scaledmm.ir.types import I8, I16, I32, I64
from scaledmm.ir.values import Value, constant, select

UNIT, ORDER = 12, tuple(range(16))
_STEP = 4  # what the high bits count in, as `fields` leaves them


def packed(codes: Array) -> Array:
    """Of uint8 [rows, whole strips]."""
    low, high = (np.moveaxis(part.reshape(len(codes), -1, 4, 4), 2, 0) for part in (codes & 15, codes >> 4))
    words = low[0] | low[1] << 4, low[2] | low[3] << 4, high[0] | high[1] << 2 | high[2] << 4 | high[3] << 6
    return np.stack(words, 2).reshape(len(codes), -1)


def fields(strip: Value) -> list[tuple[Value, Value]]:
    """For each four codes of every column, bytes that end in their low bits, and their high bits times four."""
    first, second, third = (word.bitcast(I16) for word in vectors.split(strip, vectors.lanes_of(strip) // 3))
    lows, highs = (first, first >> 4, second, second >> 4), (third << 2, third, third >> 2, third >> 4)
    return [(low.bitcast(I8), high.bitcast(I8) & 3 * _STEP) for low, high in zip(lows, highs, strict=True)]


def original(packed: Value, start: Value, stride: int, index: Value, codes: Sequence[int]) -> Value:
    """The code that one of a column's sixteen had before it became one of `codes`. Its words lie `stride` apart."""

    def field(word: Value | int, shift: Value) -> Value:
        return tensors.extract(packed, start + index % 4 + word * stride).to(I32) >> shift.to(I32)

    stored = field(index // 8, index // 4 % 2 * 4) & 15 | (field(2, index // 4 * 2) & 3) << 4
    inverse, eight = bytes(codes.index(code) if code in codes else 0 for code in range(64)), constant(0, I64)
    for first in range(0, 64, 8):  # the table is in constants, as this runs inside the loop of a lookup
        eight = select(stored >= first, int.from_bytes(inverse[first : first + 8], "little"), eight)
    return (eight >> (stored % 8 * 8).to(I64)).to(I32) & 63


def as_sums(values: Sequence[int]) -> tuple[list[int], tuple[int, ...]]:
    """Sixteen bases, and a new code for each value, which is then `bases[low] + 4 * high`: one lookup and one sum.

    That works since E2M3's values, as whole numbers, fall into sixteen runs of four that are four apart.
    """
    bases: list[int] = []
    codes: dict[int, int] = {}
    for value in sorted(values):
        if value not in codes:
            codes |= {value + _STEP * high: len(bases) + 16 * high for high in range(4)}
            bases.append(value)
    assert len(bases) == 16
    return bases, tuple(codes[value] for value in values)

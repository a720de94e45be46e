"""Products of matrices that need no scales, for attention, convolutions and batched matmuls.

A tile is a few rows by one panel of columns, two registers wide. Each word of A is broadcast to a row of B's panel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scaledmm.formats.dtypes import BF16, DType
from scaledmm.formats.layouts import ceil_div, round_up
from scaledmm.ir import tensors, vectors
from scaledmm.ir.control import loop, when
from scaledmm.ir.dispatch import Buffer, scratch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, F64, I32, Type, vector
from scaledmm.ir.values import Value, as_value, constant, select
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.access import store_up_to
from scaledmm.kernels.cpu.isa import Isa
from scaledmm.kernels.cpu.matmul.engines import Floats, Pairs
from scaledmm.kernels.cpu.matmul.plan import LINE

Put = Callable[[Size, Value], None]  # takes a row of a panel of B in float32, with its place in its group
Read = Callable[[Value], Callable[[Value, Put], None]]  # `read(column)(group, put)` puts the rows of a group in order
Finish = Callable[[Value, Value], Value]  # what is stored, of a row and its sums
_Write = Callable[[Value, Value, Value], None]  # of a row, a column and a panel of sums, perhaps twice

_CHUNK_WORDS = 4096  # of B on the stack, where they stay in L1
_BAND = 288  # rows that share one copy of B, at most
_MOST_PANELS = 16  # of one workgroup
_LONG = 1 << 15  # a K past which a float32 sum of its chunks would drift


def tile_height(isa: Isa, rows: Size) -> int:
    """As many rows as leave their sums in registers."""
    most = 6 if isa.registers == 16 else 12
    return min(most, rows) if isinstance(rows, int) else most


def encode(engine: Floats | Pairs, values: Value, dtype: DType) -> Value:
    """As `codecs.encode`. Pairs have flushed their subnormals already, so the instruction that does so too serves."""
    return engine.isa.to_bfloat16(values) if isinstance(engine, Pairs) else codecs.encode(values, dtype)


def multiply_tile(
    engine: Floats | Pairs,
    sums: Sequence[Value],
    a: Buffer,
    rows: Sequence[Size],
    b: Buffer,
    words: Size,
    meanwhile: Callable[[Value], None] = lambda word: None,
) -> list[Value]:
    """Adds to each row's sums the product of the `words` of A that start at `rows`, and of B's rows."""
    panel = vectors.lanes_of(sums[0])

    def step(word: Value, *sums: Value) -> list[Value]:
        meanwhile(word)
        of_b = b.load(word * panel, panel)
        of_a = (vectors.splat(_word(a, word + row), panel) for row in rows)
        return [engine.dot(total, of_b, factor) for total, factor in zip(sums, of_a, strict=True)]

    return loop(0, words, 1, step, sums)


def _word(buffer: Buffer, at: Value) -> Value:
    return (
        buffer.item(at).bitcast(I32) if buffer.element.bits == 32 else vectors.lane(buffer.load_as(at * 2, 1, I32), 0)
    )


def engine_for(isa: Isa, dtype: DType, k: int | None) -> Floats | Pairs:
    """Only a static K can be padded to whole pairs."""
    return Pairs(isa, row) if dtype == BF16 and (row := isa.dot(BF16)) and k else Floats(isa)


def left_operand(engine: Floats | Pairs, tensor: Value, dtype: DType, k: Size) -> Value:
    """Its rows of `k` values, as whole words of the engine."""
    if isinstance(engine, Floats):
        return codecs.decoded(tensor, dtype)
    assert isinstance(k, int)
    if k % 2 == 0:
        return tensor
    return tensors.with_columns(tensors.reshape(tensor, [math.prod(tensors.sizes(tensor)) // k, k]), k + 1)


@dataclass(frozen=True)
class Gemm:
    """A `left_operand` [m, k] times a B [k, n] that a function reads, for each item of the caller's batch."""

    engine: Floats | Pairs
    m: Size
    n: Size
    k: Size
    group: int = 1  # rows of B that are read together

    @property
    def panel(self) -> int:
        return 2 * self.engine.isa.lanes

    @property
    def _words(self) -> Size:
        return ceil_div(self.k, self.engine.depth)

    @property
    def _whole_panels(self) -> int:
        """How many panels of B fit on the stack with all their K."""
        return min(_MOST_PANELS, _CHUNK_WORDS // (self._words * self.panel)) if isinstance(self._words, int) else 0

    @property
    def _columns(self) -> int:
        """Of one workgroup."""
        return self.panel * max(self._whole_panels, 1)

    @property
    def _height(self) -> int:
        """Of those that keep the multipliers busy, the one whose last tile repeats the fewest rows."""
        most, m = tile_height(self.engine.isa, self.m), self.m
        return min(range(most, (2 * most - 1) // 3, -1), key=lambda each: -m % each) if isinstance(m, int) else most

    @property
    def _total(self) -> Type:
        """In which the chunks' sums are added."""
        return F32 if isinstance(self.k, int) and self.k <= _LONG else F64

    @property
    def _band(self) -> int:
        """Whole tiles. A static M is dealt out evenly."""
        most = _BAND * F32.bits // self._total.bits // self._height * self._height
        return round_up(ceil_div(self.m, ceil_div(self.m, most)), self._height) if isinstance(self.m, int) else most

    def grid(self, batch: Size) -> list[Size]:
        return [ceil_div(self.n, self._columns), ceil_div(self.m, self._band) * batch]

    def item(self) -> Value:
        """Which of the batch this workgroup computes."""
        return workgroup(1) // ceil_div(self.m, self._band)

    def run(self, a: Buffer, matrix: Value, read: Read, finish: Finish, result: Buffer) -> None:
        """The work of one workgroup, with this matrix of `a`."""
        first, column = workgroup(1) % ceil_div(self.m, self._band) * self._band, workgroup(0) * self._columns
        a = a.window(matrix * self.m * self._words * self.engine.depth)
        result = result.window(self.item() * self.m * self.n)
        ahead = self._height * self.n if self._whole_panels else self.panel  # to what will be written next

        def write(row: Value, column: Value, sums: Value) -> None:
            for at in range(0, self.panel, 8 * LINE // result.element.bits):
                result.prefetch(row * self.n + column + ahead + at, level=2)
            store_up_to(result, row * self.n, column, finish(row, sums), self.n)

        way = self._at_once if self._whole_panels else self._by_chunks
        way(a, read, write, first, (first + self._band).min(self.m), column)

    def _at_once(self, a: Buffer, read: Read, write: _Write, first: Value, last: Value, column: Value) -> None:
        """With a short K, writing the result takes most of the time. So it goes from the registers, along its rows."""
        staged, words = scratch(_CHUNK_WORDS, I32), self._words
        columns = as_value(self.n - column).min(self._columns)

        def tile(row: Value, at: Value) -> None:
            rows, zeros = self._rows(row, last), [self._zeros()] * self._height
            found = multiply_tile(self.engine, zeros, a, [x * words for x in rows], staged.window(at * words), words)
            for index, sums in zip(rows, found, strict=True):
                write(index, column + at, sums)

        loop(0, columns, self.panel, lambda at: self._stage(read, column + at, 0, words, staged.window(at * words)))
        loop(first, last, self._height, lambda row: loop(0, columns, self.panel, lambda at: tile(row, at)))

    def _by_chunks(self, a: Buffer, read: Read, write: _Write, first: Value, last: Value, column: Value) -> None:
        panel, height, chunk = self.panel, self._height, _CHUNK_WORDS // self.panel // self.group * self.group
        staged, totals = scratch(_CHUNK_WORDS, I32), scratch(self._band * panel, self._total)

        def add_chunk(start: Value) -> None:
            length = (self._words - start).min(chunk)

            def add_tile(row: Value) -> None:
                """The last chunk's sums are written at once, so that the next tile hides the stores."""
                rows, places = self._rows(row, last), [(row - first + index) * panel for index in range(height)]
                starts, zeros = [each * self._words + start for each in rows], [self._zeros()] * height

                def fetch_next_tile(word: Value) -> None:
                    """A line holds 16 words, and a tile has fewer rows than that."""
                    a.prefetch(((row + height + word % 16) * self._words + start + word // 16 * 16) * self.engine.depth)

                found = multiply_tile(self.engine, zeros, a, starts, staged, length, fetch_next_tile)
                sums = [totals.load(at, panel) + each.to(self._total) for at, each in zip(places, found, strict=True)]

                def finish() -> None:
                    for index, each in zip(rows, sums, strict=True):
                        write(index, column, each.to(F32))

                def keep() -> None:
                    for at, each in zip(places, sums, strict=True):
                        totals.store(at, each)

                when((start + length).eq(self._words), finish, keep)

            self._stage(read, column, start, length, staged)
            loop(first, last, height, add_tile)

        zeros = self._zeros().to(self._total)
        loop(0, round_up(last - first, height), 1, lambda row: totals.store(row * panel, zeros))
        loop(0, as_value(self._words).max(1), chunk, add_chunk)  # a K of 0 has a result too

    def _stage(self, read: Read, column: Value, start: Size, length: Size, staged: Buffer) -> None:
        """A step takes as many groups as a word has values, so it fills as many words as a group has rows."""
        fill, depth, group = read(column), self.engine.depth, self.group

        def step(word: Value) -> None:
            def put(skipped: int, place: Size, row: Value) -> None:
                k, bits = as_value(skipped + place), row.bitcast(I32)
                at = (word + k // depth) * self.panel
                if depth > 1:
                    bits = select((k % 2).eq(0), bits >> 16, staged.load(at, self.panel) | bits)
                staged.store(at, bits)

            first = (word + start) // group * depth
            fill(first, functools.partial(put, 0))
            if depth > 1:
                when((first + 1) * group < self.k, lambda: fill(first + 1, functools.partial(put, group)))

        loop(0, length, group, step)

    def _rows(self, first: Value, last: Value) -> list[Value]:
        """Of a tile. Those past the band's last repeat it."""
        return [(first + index).min(last - 1) for index in range(self._height)]

    def _zeros(self) -> Value:
        return constant(0.0, vector(self.panel, F32))

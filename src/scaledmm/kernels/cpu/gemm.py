"""Products of matrices that need no scales, for attention, convolutions and batched matmuls.

A tile is a few rows by one panel of columns, two registers wide. Each word of A is broadcast to a row of B's panel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scaledmm.formats.dtypes import BF16, DType
from scaledmm.formats.layouts import ceil_div, round_up
from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, scratch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, I32, vector
from scaledmm.ir.values import Value, as_value, constant
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.isa import Isa
from scaledmm.kernels.cpu.matmul.engines import Floats, Pairs

Read = Callable[[Value, Value], Value]
Write = Callable[[Value, Value, Value], None]

_CHUNK_WORDS = 4096  # of B on the stack, where they stay in L1
_BAND = 192  # rows that share one copy of B
_MOST_PANELS = 16  # of one workgroup


def tile_height(isa: Isa, rows: Size) -> int:
    """As many rows as leave their sums in registers."""
    most = 6 if isa.registers == 16 else 12
    return min(most, rows) if isinstance(rows, int) else most


def encode(engine: Floats | Pairs, values: Value, dtype: DType) -> Value:
    """As `codecs.encode`. Pairs have flushed their subnormals already, so the instruction that does so too serves."""
    return engine.isa.to_bfloat16(values) if isinstance(engine, Pairs) else codecs.encode(values, dtype)


def multiply_tile(
    engine: Floats | Pairs, sums: Sequence[Value], a: Buffer, rows: Sequence[Size], b: Buffer, words: Size
) -> list[Value]:
    """Adds to each row's sums the product of the `words` of A that start at `rows`, and of B's rows."""
    panel = vectors.lanes_of(sums[0])

    def step(word: Value, *sums: Value) -> list[Value]:
        of_b = b.load(word * panel, panel)
        of_a = (vectors.splat(_word(a, word + row), panel) for row in rows)
        return [engine.dot(total, of_b, factor) for total, factor in zip(sums, of_a, strict=True)]

    return loop(0, words, 1, step, sums)


def _word(buffer: Buffer, at: Value) -> Value:
    return (
        buffer.item(at).bitcast(I32) if buffer.element.bits == 32 else vectors.lane(buffer.load_as(at * 2, 1, I32), 0)
    )


def engine_for(isa: Isa, dtype: DType, k: int | None) -> Floats | Pairs:
    """A row of bfloat16 is read as it lies, so it must be whole pairs."""
    return Pairs(isa, row) if dtype == BF16 and (row := isa.dot(BF16)) and k and k % 2 == 0 else Floats(isa)


def left_operand(engine: Floats | Pairs, tensor: Value, dtype: DType) -> Value:
    return tensor if isinstance(engine, Pairs) else codecs.decoded(tensor, dtype)


@dataclass(frozen=True)
class Gemm:
    """A `left_operand` [m, k] times a B [k, n] that a function reads. The grid's last axis is the caller's batch."""

    engine: Floats | Pairs
    m: Size
    n: Size
    k: Size

    @property
    def panel(self) -> int:
        return 2 * self.engine.isa.lanes

    @property
    def _words(self) -> Size:
        return self.k // self.engine.depth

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
        """The rows of a single band are dealt out evenly, so that its last tile repeats few."""
        most = tile_height(self.engine.isa, self.m)
        return ceil_div(self.m, ceil_div(self.m, most)) if isinstance(self.m, int) and self.m < _BAND else most

    def grid(self, batch: Size) -> list[Size]:
        return [ceil_div(self.n, self._columns), ceil_div(self.m, _BAND), batch]

    def run(self, a: Buffer, read: Read, write: Write) -> None:
        """The work of one workgroup.

        `read(k, column)` gives a panel of B in float32, and `write(row, column, sums)` takes one, perhaps twice.
        """
        first, column = workgroup(1) * _BAND, workgroup(0) * self._columns
        way = self._at_once if self._whole_panels else self._by_chunks
        way(a, read, write, first, (first + _BAND).min(self.m), column)

    def _at_once(self, a: Buffer, read: Read, write: Write, first: Value, last: Value, column: Value) -> None:
        """With a short K, writing the result takes most of the time. So it goes from the registers, along its rows."""
        staged, words = scratch(_CHUNK_WORDS, I32), self._words
        columns = as_value(self.n - column).min(self._columns)

        def tile(row: Value, at: Value) -> None:
            rows = self._rows(row, last)
            for index, sums in zip(rows, self._tile(a, rows, 0, staged.window(at * words), words), strict=True):
                write(index, column + at, sums)

        loop(0, columns, self.panel, lambda at: self._stage(read, column + at, 0, words, staged.window(at * words)))
        loop(first, last, self._height, lambda row: loop(0, columns, self.panel, lambda at: tile(row, at)))

    def _by_chunks(self, a: Buffer, read: Read, write: Write, first: Value, last: Value, column: Value) -> None:
        panel, height, chunk = self.panel, self._height, _CHUNK_WORDS // self.panel
        staged, totals = scratch(_CHUNK_WORDS, I32), scratch((_BAND + height) * panel, F32)

        def add_chunk(start: Value) -> None:
            length = (self._words - start).min(chunk)

            def add_tile(row: Value) -> None:
                for index, sums in enumerate(self._tile(a, self._rows(row, last), start, staged, length)):
                    at = (row - first + index) * panel
                    totals.store(at, totals.load(at, panel) + sums)

            self._stage(read, column, start, length, staged)
            loop(first, last, height, add_tile)

        loop(0, round_up(last - first, height), 1, lambda row: totals.store(row * panel, self._zeros()))
        loop(0, self._words, chunk, add_chunk)
        loop(first, last, 1, lambda row: write(row, column, totals.load((row - first) * panel, panel)))

    def _stage(self, read: Read, column: Value, start: Size, length: Size, staged: Buffer) -> None:
        def words_of_b(word: Value) -> Value:
            if isinstance(self.engine, Floats):
                return read(word, column).bitcast(I32)
            return read(word * 2, column).bitcast(I32) >> 16 | read(word * 2 + 1, column).bitcast(I32)

        loop(0, length, 1, lambda word: staged.store(word * self.panel, words_of_b(word + start)))

    def _rows(self, first: Value, last: Value) -> list[Value]:
        """Of a tile. Those past the band's last repeat it."""
        return [(first + index).min(last - 1) for index in range(self._height)]

    def _tile(self, a: Buffer, rows: list[Value], start: Size, staged: Buffer, length: Size) -> list[Value]:
        starts = [row * self._words + start for row in rows]
        return multiply_tile(self.engine, [self._zeros()] * len(rows), a, starts, staged, length)

    def _zeros(self) -> Value:
        return constant(0.0, vector(self.panel, F32))

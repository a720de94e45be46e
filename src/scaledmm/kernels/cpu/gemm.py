"""Products of matrices that need no scales, for attention, convolutions and batched matmuls.

A tile is a few rows by one panel of columns, two registers wide. Each word of A is broadcast to a row of B's panel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scaledmm.core.dtypes import BF16, DType
from scaledmm.core.layouts import ceil_div
from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, scratch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, I32, vector
from scaledmm.ir.values import Value, as_value, constant
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.isa import Isa
from scaledmm.kernels.cpu.matmul.engines import Floats, Pairs

_CHUNK_WORDS = 4096  # of B on the stack, where they stay in L1
_BAND = 192  # rows that share one copy of B
_SMALL = 4096  # multiply-adds for one column, below which a workgroup takes several panels


def tile_height(isa: Isa, rows: Size) -> int:
    """As many rows as leave their sums in registers."""
    most = 6 if isa.registers == 16 else 12
    return min(most, rows) if isinstance(rows, int) else most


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
    return Pairs(isa) if isa.pair_dot and dtype == BF16 and k and k % 2 == 0 else Floats(isa)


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
    def _columns(self) -> int:
        """Of one workgroup."""
        work = self.m * self.k
        return self.panel * (16 if isinstance(work, int) and work < _SMALL else 1)

    def grid(self, batch: Size) -> list[Size]:
        return [ceil_div(self.n, self._columns), ceil_div(self.m, _BAND), batch]

    def run(
        self, a: Buffer, read: Callable[[Value, Value], Value], write: Callable[[Value, Value, Value], None]
    ) -> None:
        """The work of one workgroup.

        `read(k, column)` gives a panel of B in float32, and `write(row, column, sums)` takes one.
        """
        panel, height, chunk = self.panel, tile_height(self.engine.isa, self.m), _CHUNK_WORDS // self.panel
        staged, totals = scratch(_CHUNK_WORDS, I32), scratch((_BAND + height) * panel, F32)
        first, zeros = workgroup(1) * _BAND, constant(0.0, vector(panel, F32))
        count, words = (self.m - first).min(_BAND), self.k // self.engine.depth

        def words_of_b(word: Value, column: Value) -> Value:
            if isinstance(self.engine, Floats):
                return read(word, column).bitcast(I32)
            return read(word * 2, column).bitcast(I32) >> 16 | read(word * 2 + 1, column).bitcast(I32)

        def add_chunk(column: Value, start: Value) -> None:
            length = (words - start).min(chunk)

            def add_tile(row: Value) -> None:
                """Rows past the last repeat it."""
                rows = [(first + row + index).min(self.m - 1) * words + start for index in range(height)]
                tile = multiply_tile(self.engine, [zeros] * height, a, rows, staged, length)
                for index, sums in enumerate(tile):
                    totals.store((row + index) * panel, totals.load((row + index) * panel, panel) + sums)

            loop(0, length, 1, lambda k: staged.store(k * panel, words_of_b(start + k, column)))
            loop(0, count, height, add_tile)

        def multiply_panel(column: Value) -> None:
            loop(0, ceil_div(count, height) * height, 1, lambda row: totals.store(row * panel, zeros))
            loop(0, words, chunk, lambda start: add_chunk(column, start))
            loop(0, count, 1, lambda row: write(first + row, column, totals.load(row * panel, panel)))

        start = workgroup(0) * self._columns
        loop(start, as_value(self.n).min(start + self._columns), panel, multiply_panel)

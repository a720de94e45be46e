"""The microkernel: some rows of prepared A times one chunk of one panel of B."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, I32, vector
from scaledmm.ir.values import Value, as_value, constant
from scaledmm.kernels.cpu.matmul.engines import Bytes, Integers
from scaledmm.kernels.cpu.matmul.plan import CHUNK, LINE, CpuPlan
from scaledmm.kernels.cpu.matmul.sources import Abreast, Packed, Source


@dataclass(frozen=True)
class Tile:
    plan: CpuPlan
    prepared: Buffer
    record: Size  # of the first row
    height: int
    b: Source

    def multiply(self, length: Value) -> list[Value]:
        """For each row, its scaled sums with the panel's columns over the chunk's `length` values."""
        if self.plan.scaling is None:
            return self._sums(as_value(0), length)
        zeros = [constant(0.0, vector(self.plan.panel, F32))] * self.height
        return loop(0, length, self.plan.span, lambda at, *totals: self._add_block(at, length, totals), zeros)

    def _add_block(self, at: Value, length: Value, totals: Sequence[Value]) -> list[Value]:
        plan, scaling = self.plan, self.plan.scaling
        assert scaling is not None
        sums, b = self._sums(at, (at + plan.block).min(length)), self.b.scales(at)
        if plan.span > plan.block:  # B's two scales come first, which saves a product with A's
            sums, second = [row * b[0] for row in sums], at + plan.block
            later, (scale,) = self._sums(second, second + plan.block), self.b.scales(second)
            sums, b = [plan.isa.multiply_add(row, scale, first) for first, row in zip(sums, later, strict=True)], []

        def a(row: int) -> list[Value]:
            return [self._word(row, at // plan.block, plan.part_at(part)).bitcast(F32) for part in range(plan.parts)]

        return [scaling.add(totals[row], sums[row], a(row), b) for row in range(self.height)]

    def _sums(self, start: Value, stop: Value) -> list[Value]:
        """The unscaled sums of one block."""
        plan, engine = self.plan, self.plan.engine
        by_pairs = isinstance(engine, Bytes) and engine.row.matrix and self.height % 2 == 0
        if isinstance(engine, Integers):
            zero = constant(0, vector(plan.panel, I32))
            rows = range(self.height)
            sums = [self._word(row, start // plan.block, plan.starts_at) if plan.has_starts else zero for row in rows]
        else:
            # One sum for each row at any height, so that a row's bits do not depend on its batch.
            # To hide a multiply-add's latency, overlap whole blocks or panels, and never split this sum.
            sums = [constant(0.0, vector(plan.panel, F32))] * self.height
        step = self._step_by_pairs if by_pairs else self._step
        sums = step(start, *sums) if self._run == plan.block else loop(start, stop, self._run, step, sums)
        sums = _rows_of_pairs(sums) if by_pairs else sums
        sums = list(map(engine.total, sums)) if isinstance(engine, Integers) else sums
        # A's block scales, if it has any, undo the gain for free.
        return sums if plan.parts or plan.sum_gain == 1 else [row * (1 / plan.sum_gain) for row in sums]

    @property
    def _run(self) -> int:
        return self.plan.step(self.height)

    def _step(self, at: Value, *carried: Value) -> list[Value]:
        engine, sums = self.plan.engine, list(carried)
        self._prefetch_next_tile(at)
        for index, b in enumerate(self.b.words(at, self._run)):
            for row in range(self.height):
                sums[row] = engine.dot(sums[row], b, self._word(row, at // engine.depth, index))
            if self.plan.abreast > 1 and self.plan.isa.registers == 16:  # too few for two panels' decoded words
                sums = list(map(self.plan.isa.pinned, sums))
        return sums

    def _step_by_pairs(self, at: Value, *carried: Value) -> list[Value]:
        """Two rows and two words at a time. Their sums lie in 2 x 2 matrices, one for each two columns."""
        engine, panel, sums, words = self.plan.engine, self.plan.panel, list(carried), self.b.words(at, self._run)
        assert isinstance(engine, Bytes)
        self._prefetch_next_tile(at)
        for index, pair in enumerate(zip(words, words, strict=True)):
            b, first = vectors.interleave(*pair), at // engine.depth + 2 * index
            for row in range(0, self.height, 2):
                a = vectors.concatenate([self.prepared.load(first + self._record(row + i), 2) for i in (0, 1)])
                a = vectors.shuffle(a, (lane % 4 for lane in range(2 * panel)))
                total = engine.multiply_matrices(vectors.concatenate(sums[row : row + 2]), a, b)
                sums[row : row + 2] = vectors.split(total, panel)
        return sums

    def _prefetch_next_tile(self, at: Value) -> None:
        if isinstance(self.b, Packed | Abreast):  # then A is small enough to be in the cache
            return
        words = self.height * self.plan.record
        share = ceil_div(words, CHUNK // self._run)
        for line in range(0, share, LINE // 4):
            self.prepared.prefetch(at // self._run * share + self.record + (words + line))

    def _word(self, row: int, variable: Value, fixed: int) -> Value:
        """A word of a row's record, in every lane."""
        return vectors.splat(self.prepared.item(variable + self._record(row) + fixed), self.plan.panel)

    def _record(self, row: int) -> Size:
        return self.record + row * self.plan.record


def _rows_of_pairs(sums: Sequence[Value]) -> list[Value]:
    columns = range(vectors.lanes_of(sums[0]))
    return [
        vectors.shuffle(first, (column // 2 * 4 + row * 2 + column % 2 for column in columns), second)
        for first, second in zip(sums[::2], sums[1::2], strict=True)
        for row in (0, 1)
    ]

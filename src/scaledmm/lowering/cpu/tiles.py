"""The microkernel: some rows of prepared A times one chunk of one panel of B."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, I32, Type, vector
from scaledmm.ir.values import Value, as_value, constant
from scaledmm.layouts import ceil_div
from scaledmm.lowering.cpu.engines import Bytes
from scaledmm.lowering.cpu.plan import CHUNK, LINE, Plan

_AHEAD = 2048  # bytes of packed B that are asked for before they are needed
_SCALES_AHEAD = 512
_CHAINS = 4  # sums in flight, of two registers each, that hide the latency of a multiply-add
_UNROLLED = 96  # panel-wide multiply-adds in a loop's body, at most


class Source(Protocol):
    """A chunk of a panel of B. `at` counts values from the chunk's start."""

    def words(self, at: Value, count: int) -> list[Callable[[], list[Value]]]:
        """For each strip of `count` values from `at`, a function that emits its words."""

    def scales(self, at: Value) -> list[Value]:
        """The parts of the scales of the block that starts at `at`."""


@dataclass(frozen=True)
class Packed:
    """Decodes B as it is read from memory."""

    plan: Plan
    packed: Buffer
    panel: Value
    chunk: Value

    def words(self, at: Value, count: int) -> list[Callable[[], list[Value]]]:
        plan, start = self.plan, self.prefetch(at, count, _AHEAD, level=1)

        def strip(index: int) -> list[Value]:
            raw = self.packed.load(start + index * plan.strip_bytes, plan.strip_bytes)
            return [word.bitcast(I32) for word in plan.decoder.decode(raw)]

        return [functools.partial(strip, index) for index in range(count // plan.strip_depth)]

    def scales(self, at: Value) -> list[Value]:
        plan, scale = self.plan, self.plan.matmul.b.scale
        if not plan.parts(plan.matmul.b):
            return []
        assert plan.scaling and scale
        start = plan.scales_at(self.panel, self.chunk * (CHUNK // plan.block) + at // plan.block)
        for line in range(0, plan.scale_bytes, LINE):
            self.packed.prefetch(start + (_SCALES_AHEAD + line))
        storage = (
            Type(f"i{8 * plan.scale_bytes // plan.panel}")
            if scale.dtype.storage == "bf16"
            else Type(scale.dtype.storage)
        )
        return plan.scaling.decode(self.packed.load_as(start, plan.panel, storage), False)

    def prefetch(self, at: Value, count: int, ahead: int, level: int) -> Size:
        """Asks for what lies `ahead` bytes after these values, and returns where they start."""
        plan = self.plan
        start = plan.strip_at(self.panel, self.chunk * (CHUNK // plan.strip_depth) + at // plan.strip_depth)
        for line in range(0, count // plan.strip_depth * plan.strip_bytes, LINE):
            self.packed.prefetch(start + (ahead + line), level)
        return start


@dataclass(frozen=True)
class Staged:
    """B decoded once into a buffer on the stack, for many tiles to read."""

    origin: Packed
    buffer: Buffer

    @staticmethod
    def size(plan: Plan) -> int:
        return plan.part_at(plan.parts(plan.matmul.b)) * plan.panel

    def fill(self, length: Value) -> None:
        plan = self.origin.plan

        def words(at: Value) -> None:
            decoded = (word for strip in self.origin.words(at, count) for word in strip())
            for index, word in enumerate(decoded):
                self.buffer.store(self._word_at(at, index), word)

        def scales(at: Value) -> None:
            for part, values in enumerate(self.origin.scales(at)):
                self.buffer.store(self._part_at(at, part), values)

        count = max(plan.strip_depth, 4 * plan.engine.depth)
        loop(0, length, count, words)
        loop(0, length, plan.block, scales)

    def words(self, at: Value, count: int) -> list[Callable[[], list[Value]]]:
        plan = self.origin.plan
        # The tiles' time is when the next chunk comes from memory.
        self.origin.prefetch(at, count, CHUNK // plan.strip_depth * plan.strip_bytes, level=2)

        def word(index: int) -> list[Value]:
            return [self.buffer.load(self._word_at(at, index), plan.panel)]

        return [functools.partial(word, index) for index in range(count // plan.engine.depth)]

    def scales(self, at: Value) -> list[Value]:
        plan = self.origin.plan
        parts = range(plan.parts(plan.matmul.b))
        return [self.buffer.load_as(self._part_at(at, part), plan.panel, F32) for part in parts]

    def _word_at(self, at: Value, index: int) -> Value:
        plan = self.origin.plan
        return at * (plan.panel // plan.engine.depth) + index * plan.panel

    def _part_at(self, at: Value, part: int) -> Value:
        plan = self.origin.plan
        return at // plan.block * plan.panel + plan.part_at(part) * plan.panel


@dataclass(frozen=True)
class Tile:
    plan: Plan
    prepared: Buffer
    record: Size  # of the first row
    height: int
    b: Source

    def multiply(self, length: Value) -> list[Value]:
        """For each row, its scaled sums with the panel's columns over the chunk's `length` values."""
        if self.plan.scaling is None:
            return self._sums(as_value(0), length)
        zeros = [constant(0.0, vector(self.plan.panel, F32))] * self.height
        return loop(0, length, self.plan.block, lambda at, *totals: self._add_block(at, length, totals), zeros)

    def _add_block(self, at: Value, length: Value, totals: Sequence[Value]) -> list[Value]:
        plan = self.plan
        assert plan.scaling is not None
        sums, b_parts = self._sums(at, (at + plan.block).min(length)), self.b.scales(at)

        def add(row: int) -> Value:
            places = (plan.part_at(part) for part in range(plan.parts(plan.matmul.a)))
            a_parts = [self._word(row, at // plan.block, place).bitcast(F32) for place in places]
            assert plan.scaling is not None
            return plan.scaling.add(totals[row], sums[row], [side for side in (a_parts, b_parts) if side])

        return [add(row) for row in range(self.height)]

    def _sums(self, start: Value, stop: Value) -> list[Value]:
        """The unscaled sums of one block."""
        plan, engine = self.plan, self.plan.engine
        if isinstance(engine, Bytes):
            zero = constant(0, vector(plan.panel, I32))
            rows = range(self.height)
            sums = [self._word(row, start // plan.block, plan.starts_at) if plan.has_starts else zero for row in rows]
        else:
            # Short blocks need no extra chains: the processor overlaps one block with the next.
            chains = max(1, _CHAINS // self.height) if plan.block > 32 else 1
            sums = [constant(0.0, vector(plan.panel, F32))] * (self.height * chains)
        sums = self._step(start, *sums) if self._run == plan.block else loop(start, stop, self._run, self._step, sums)
        return [engine.total(functools.reduce(operator.add, sums[row :: self.height])) for row in range(self.height)]

    @property
    def _run(self) -> int:
        """How many values along K the innermost loop's body takes."""
        plan = self.plan
        words = 16 if self.height * 16 <= _UNROLLED else 8
        return min(plan.grain, words * plan.engine.depth)

    def _step(self, at: Value, *carried: Value) -> list[Value]:
        engine, sums = self.plan.engine, list(carried)
        self._prefetch_next_tile(at)
        words = (word for strip in self.b.words(at, self._run) for word in strip())
        for index, b in enumerate(words):
            for row in range(self.height):
                chain = (index * self.height + row) % len(sums)
                sums[chain] = engine.dot(sums[chain], b, self._word(row, at // engine.depth, index))
        return sums

    def _prefetch_next_tile(self, at: Value) -> None:
        if isinstance(self.b, Packed):  # then this is the only tile
            return
        words = self.height * self.plan.record
        share = ceil_div(words, CHUNK // self._run)
        for line in range(0, share, LINE // 4):
            self.prepared.prefetch(at // self._run * share + self.record + (words + line))

    def _word(self, row: int, variable: Value, fixed: int) -> Value:
        """A word of a row's record, in every lane."""
        return vectors.splat(
            self.prepared.item(variable + self.record + (row * self.plan.record + fixed)), self.plan.panel
        )

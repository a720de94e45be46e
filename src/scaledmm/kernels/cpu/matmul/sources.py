"""Where a tile gets one chunk of one panel of B from. `at` counts values from the chunk's start."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, stored_as
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, I32, Type
from scaledmm.ir.values import Value, as_value
from scaledmm.kernels.cpu.isa import NEAR
from scaledmm.kernels.cpu.matmul.decoders import quick_scales
from scaledmm.kernels.cpu.matmul.plan import CHUNK, LINE, CpuPlan, block_scale

_FRACTION_BITS = 16


@dataclass(frozen=True)
class Pace:
    """A tile's place among those that share a chunk. Each asks for its part of the next, so that memory never rests."""

    length: Value  # of the chunk
    row: Value
    height: int
    per_row: Value  # from `share_of_a_row`

    @staticmethod
    def share_of_a_row(rows: Value) -> Value:
        return as_value(1 << _FRACTION_BITS) // rows.max(1)

    def progress(self, at: Value) -> Value:
        """How many of the chunk's values all its tiles together have got through."""
        return (self.row * self.length + at * self.height) * self.per_row >> _FRACTION_BITS


@dataclass(frozen=True)
class Packed:
    """Decodes B as it is read from memory."""

    plan: CpuPlan
    packed: Buffer
    panel: Value
    chunk: Value
    pace: Pace | None = None  # None for a lone row

    def start(self, ahead: int) -> None:
        """Asks at once for all that the tiles will take as asked for."""
        plan, elements, scales = self.plan, self._round_at(0), self.plan.scales_at(self.panel, 0)

        def ask(offset: Value) -> None:
            for stream in range(plan.streams):
                self.packed.prefetch(elements + offset + stream * plan.stream_bytes)
            if plan.scale_bytes:
                self.packed.prefetch(scales + offset // 2)

        loop(0, ahead, LINE, ask)

    def words(self, at: Value, count: int) -> Iterator[Value]:
        self.prefetch(at, count, level=1)
        return self.decoded(at, count)

    def decoded(self, at: Value, count: int) -> Iterator[Value]:
        """The words of `count` values, each emitted only when it is asked for, so that few are live at once."""
        plan, start = self.plan, self._round_at(at)
        for strip in range(count // plan.strip_depth):
            raw = self.packed.load(start + plan.strip_at(0, strip), plan.strip_bytes)
            yield from (word.bitcast(I32) for word in plan.decoder.decode(raw))

    def scales(self, at: Value) -> list[Value]:
        """The decoded scales of the block that starts here, if B has any."""
        plan, scale = self.plan, block_scale(self.plan.matmul.b)
        if scale is None or plan.scaling is None:
            return []
        start = plan.scales_at(self.panel, self.chunk * (CHUNK // plan.block) + at // plan.block)
        for line in range(0, plan.scale_bytes, LINE):
            self.packed.prefetch(start + (max(plan.isa.ahead // 2, NEAR) + line))
        stored = self.packed.load_as(start, plan.panel, stored_as(Type(scale.dtype.storage)))
        return [(quick_scales if plan.missed_scales else plan.scaling.decode)(stored, scale.dtype)]

    def prefetch(self, at: Value, count: int, level: int) -> None:
        """Asks for as much as these whole rounds take, further on in each stream."""
        plan = self.plan
        if self.pace is None:
            start = self._round_at(at) + plan.lone_ahead
        else:
            ahead = max(plan.isa.ahead, CHUNK // plan.round * plan.share)
            start = self._round_at(0) + self.pace.progress(at) * plan.share // plan.round + ahead
        for line in range(0, count // plan.round * plan.share, LINE):
            for stream in range(plan.streams):
                self.packed.prefetch(start + (stream * plan.stream_bytes + line), level)

    def _round_at(self, at: Size) -> Size:
        plan = self.plan
        return plan.round_at(self.panel, self.chunk * (CHUNK // plan.round) + at // plan.round)


@dataclass(frozen=True)
class Staged:
    """B decoded once into a buffer on the stack, for many tiles to read: the words, and then the scales."""

    plan: CpuPlan
    origin: Packed
    buffer: Buffer

    @staticmethod
    def size(plan: CpuPlan) -> int:
        return (CHUNK // plan.engine.depth + CHUNK // plan.block) * plan.panel

    def fill(self, length: Value) -> None:
        count = self.plan.round

        def words(at: Value) -> None:
            for index, word in enumerate(self.origin.decoded(at, count)):
                self.buffer.store(self._word_at(at, index), word)

        def scales(at: Value) -> None:
            for decoded in self.origin.scales(at):
                self.buffer.store(self._scales_at(at), decoded)

        loop(0, length, count, words)
        loop(0, length, self.plan.block, scales)

    def words(self, at: Value, count: int) -> Iterator[Value]:
        plan = self.plan
        self.origin.prefetch(at, count, level=2)
        return (self.buffer.load(self._word_at(at, index), plan.panel) for index in range(count // plan.engine.depth))

    def scales(self, at: Value) -> list[Value]:
        return [self.buffer.load_as(self._scales_at(at), self.plan.panel, F32)] if self.plan.scale_bytes else []

    def _word_at(self, at: Value, index: int) -> Value:
        return at * (self.plan.panel // self.plan.engine.depth) + index * self.plan.panel

    def _scales_at(self, at: Value) -> Value:
        return (at // self.plan.block + CHUNK // self.plan.engine.depth) * self.plan.panel


@dataclass(frozen=True)
class Abreast:
    """The same chunk of several panels, as one wider panel."""

    parts: Sequence[Packed]

    def words(self, at: Value, count: int) -> Iterator[Value]:
        return map(vectors.concatenate, zip(*(part.words(at, count) for part in self.parts), strict=True))

    def scales(self, at: Value) -> list[Value]:
        return list(map(vectors.concatenate, zip(*(part.scales(at) for part in self.parts), strict=True)))


Source = Packed | Staged | Abreast

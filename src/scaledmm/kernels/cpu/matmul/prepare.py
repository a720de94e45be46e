"""The one pass over A: quantises it if it is unquantised, and decodes it into the records of `CpuPlan`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from scaledmm.formats.layouts import ceil_div
from scaledmm.formats.operands import Quantiser, Scale
from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, scratch
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, I32, vector
from scaledmm.ir.values import Value, constant, select
from scaledmm.kernels import codecs, exact
from scaledmm.kernels.cpu.matmul.engines import Bytes
from scaledmm.kernels.cpu.matmul.plan import CHUNK, CpuPlan, bits_above_one, block_scale, outer_scale
from scaledmm.kernels.cpu.matmul.reading import Reader
from scaledmm.kernels.quantise import rules
from scaledmm.ops.matmul import Role

_MOST_LIFT = 100  # as an exponent, which makes any subnormal a normal number
ROWS = 8  # of one workgroup, at most
SOURCES = (Role.A, Role.A_SCALE, Role.A_CALIBRATION)


def prepare_rows(
    plan: CpuPlan,
    m: Size,
    given: Mapping[Role, Buffer],
    prepared: Buffer,
    first: Value,
    last: Value,
    source: Callable[[Value], Value] | None = None,
) -> None:
    """Takes room on the stack, so call it outside any loop or branch. `source` gives the row of A for each."""
    slots = CHUNK // plan.block
    rows = _Rows(plan, m, given, prepared, scratch(slots, F32))
    with plan.isa.with_subnormals():
        loop(first, last, 1, lambda row: rows.prepare(row, source(row) if source else row.min(m - 1)))


@dataclass(frozen=True)
class _Rows:
    plan: CpuPlan
    m: Size
    given: Mapping[Role, Buffer]  # under a tensor-wide quantiser, A_SCALE holds the largest magnitude
    prepared: Buffer
    factors: Buffer  # what the quantiser takes for each block of the current chunk

    def prepare(self, row: Value, source: Value) -> None:
        if scale := outer_scale(self.plan.matmul.a):
            stored = self._outer_scale(scale, source)
            self.prepared.store(self.plan.row_factor_at(row, self.m), codecs.decode(stored, scale.dtype))
        lift = constant(1.0, F32)
        if self.plan.row_exponents:
            exponent, (least, most) = self._largest_exponent(source), self.plan.row_exponents
            shift = (exponent.max(least).min(most) - exponent).min(_MOST_LIFT)
            lift = exact.power_of_two(shift)
            self.prepared.store(self.plan.row_factor_at(row, self.m), exact.power_of_two(0 - shift))
        loop(
            0,
            self.plan.chunks,
            1,
            lambda chunk: self._chunk(source, chunk * CHUNK, self.plan.record_at(chunk, row, self.m), lift),
        )

    def _largest_exponent(self, row: Value) -> Value:
        """Of the row's values, times their scales. It may be too high, but by no more than a few."""
        a, k = self.plan.matmul.a, self.plan.matmul.k
        if (scale := a.scale) is None or a.quantiser:
            largest = self.reader.largest(self.given[Role.A], row, 0, self.plan.k)
            return (largest >> exact.MANTISSA_BITS) - exact.BIAS + bool(a.quantiser)  # which may round up

        def step(block: Value, largest: Value) -> list[Value]:
            stored = self.given[Role.A_SCALE].item(scale.offset(row, block, self.m, k))
            return [largest.max(exact.magnitude(codecs.decode(stored, scale.dtype)))]

        (largest,) = loop(0, ceil_div(k, self.block), 1, step, [constant(0, I32)])
        return (largest >> exact.MANTISSA_BITS) - exact.BIAS + bits_above_one(a.element)

    def _outer_scale(self, scale: Scale, row: Value) -> Value:
        plan, quantiser = self.plan, self.plan.matmul.a.quantiser
        if quantiser is None:
            return self.given[Role.A_SCALE].item(scale.offset(row, 0, self.m, plan.matmul.k))
        largest = self.reader.largest_under_scale(self.given[Role.A], self.given.get(Role.A_SCALE), row, 0, plan.k)
        return vectors.lane(self._quantiser_scales(quantiser, vectors.splat(largest, self.slots)), 0)

    @property
    def reader(self) -> Reader:
        return Reader(self.plan, Role.A)

    @property
    def block(self) -> int:
        """How many values along K share a scale of A."""
        scale = self.plan.matmul.a.scale
        return (scale and scale.block_k) or self.plan.block

    @property
    def slots(self) -> int:
        return CHUNK // self.block

    def _chunk(self, row: Value, start: Value, record: Size, lift: Value) -> None:
        """`lift` multiplies the row's block scales or, if it has none, its values."""
        plan = self.plan
        length = (plan.k - start).min(CHUNK)
        if plan.scaling and (scale := block_scale(plan.matmul.a)):
            scales = plan.scaling.decode(self._block_scales(scale, row, start), scale.dtype)
            scales, lift = scales * vectors.splat(lift, self.slots), constant(1.0, F32)
            scales = vectors.shuffle(scales, (at // self.block for at in range(0, CHUNK, plan.block)))
            gain = plan.sum_gain * plan.scale_gain
            for part, values in enumerate(plan.scaling.split(scales, 1 / gain)):
                self.prepared.store(record + plan.part_at(part), values)
        loop(0, length, plan.grain, lambda at: self._grain(row, start, at, record, lift * plan.a_gain))
        if isinstance(plan.engine, Bytes) and plan.has_starts:  # those past the end of K are never used
            words = self.prepared.load(record, CHUNK // plan.engine.depth)
            self.prepared.store(record + plan.starts_at, plan.engine.starts(words, plan.block, plan.decoder.offset))

    def _block_scales(self, scale: Scale, row: Value, start: Value) -> Value:
        """The stored scales of a chunk. Slots past the end of K repeat a block, and are never used."""
        plan, quantiser = self.plan, self.plan.matmul.a.quantiser

        def block(slot: Size) -> Value:
            return (start // self.block + slot).min(ceil_div(plan.matmul.k, self.block) - 1)

        def measure(slot: int) -> Value:
            first = block(slot) * self.block
            last = first + self.block if plan.k % self.block == 0 else (first + self.block).min(plan.k)
            return self.reader.largest_by_lane(self.given[Role.A], row, first, last)

        if quantiser is None:
            offsets = (scale.offset(row, block(slot), self.m, plan.matmul.k) for slot in range(self.slots))
            return vectors.from_lanes([self.given[Role.A_SCALE].item(offset) for offset in offsets])
        used = min(self.slots, 1 << (ceil_div(plan.matmul.k, self.block) - 1).bit_length())
        largest = vectors.reduce_each(Value.max, list(map(measure, range(used))))
        return self._quantiser_scales(quantiser, vectors.shuffle(largest, (slot % used for slot in range(self.slots))))

    def _quantiser_scales(self, quantiser: Quantiser, largest: Value) -> Value:
        given = self.given.get(Role.A_CALIBRATION)
        calibration = vectors.splat(given.item(0), self.slots) if given else None
        stored, factors = rules.block_scale(quantiser, largest, calibration, may_flush=False)
        self.factors.store(0, factors)
        return stored

    def _grain(self, row: Value, start: Value, at: Value, record: Size, gain: Value) -> None:
        plan, engine = self.plan, self.plan.engine
        values = self.reader.values(self.given[Role.A], row, start + at)
        if quantiser := plan.matmul.a.quantiser:
            factor = vectors.splat(self.factors.item(at // self.block), plan.grain)
            codes = rules.element_code(quantiser, values, factor, may_flush=False)
            values = self._without_padding(codecs.decode(codes, plan.matmul.a.element), start + at)
        are_codes = quantiser and plan.matmul.a.element.step and isinstance(engine, Bytes)
        order = [strip + k for strip in range(0, plan.grain, plan.strip_depth) for k in plan.decoder.order]
        elements = vectors.shuffle(
            codes if are_codes else engine.narrow(values * vectors.splat(gain, plan.grain)), order
        )
        self.prepared.store(at // engine.depth + record, vectors.reinterpret(elements, I32))

    def _without_padding(self, values: Value, at: Value) -> Value:
        """A scale of zero turns the padding's zeros into NaN."""
        plan = self.plan
        if plan.k == plan.matmul.k:
            return values
        left = vectors.splat((plan.matmul.k - at).to(I32), plan.grain)
        return select(constant(range(plan.grain), vector(plan.grain, I32)) < left, values, 0.0)

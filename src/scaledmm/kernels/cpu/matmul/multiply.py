"""The dispatch that multiplies prepared A by packed B. A workgroup takes some panels and a band of rows."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import tensors, vectors
from scaledmm.ir.control import loop, when
from scaledmm.ir.dispatch import Buffer, dispatch, scratch, workgroup, workgroups
from scaledmm.ir.globals import from_threads
from scaledmm.ir.tensors import Size, static
from scaledmm.ir.types import F32, F64, I32, Type, vector
from scaledmm.ir.values import Value, as_value, constant, select
from scaledmm.kernels import codecs, epilogue
from scaledmm.kernels.cpu.access import load_up_to, store_up_to
from scaledmm.kernels.cpu.matmul.plan import CHUNK, MIDDLE, SHORT, CpuPlan, outer_scale, prepared_rows
from scaledmm.kernels.cpu.matmul.prepare import SOURCES, prepare_rows
from scaledmm.kernels.cpu.matmul.sources import Abreast, Pace, Packed, Source, Staged
from scaledmm.kernels.cpu.matmul.tiles import Tile
from scaledmm.kernels.kernel import kernel_name
from scaledmm.ops.matmul import Role
from scaledmm.targets.cpu import STACK_BYTES

_BAND = 256  # rows that share one decoding of B, if the stack holds their sums
_SPILLS = 8192  # bytes of the stack that are left to the compiler
_GROUP_BYTES = 1 << 17  # of packed B for one workgroup, so that its prefetches are mostly its own to use
_LEAST_GROUPS = 32
EXTRAS = (Role.A_GLOBAL, Role.B_GLOBAL, Role.BIAS)  # the arguments that it takes as they are


def product(plan: CpuPlan, prepared: Value, packed: Value, arguments: Mapping[Role, Value]) -> Value:
    m, extras = tensors.dim(arguments[Role.A], 0), {role: arguments[role] for role in EXTRAS if role in arguments}

    def body(m: Size, n: Size, prepared: Buffer, packed: Buffer, *rest: Buffer) -> None:
        first_row, given = workgroup(1) * band_height(plan), dict(zip(extras, rest, strict=False))
        Band.at(replace(plan, n=n), m, first_row, prepared, packed, given, rest[-1]).run(workgroups())

    name = kernel_name("scaledmm_multiply", plan.matmul, prepared.type, packed.type)
    across, bands = workgroups_across(plan), ceil_div(m, band_height(plan))
    if plan.is_small and (isinstance(m, Value) or m <= plan.most_streamed):
        across = select(as_value(m) <= plan.most_streamed, _few_across(plan), across)
    output = [m, plan.n], Type(plan.matmul.result.storage)
    return dispatch(name, [across, bands], [m, plan.n], [prepared, packed, *extras.values()], [output], body)[0]


def product_by_rows(plan: CpuPlan, packed: Value, arguments: Mapping[Role, Value]) -> Value:
    """For one row. Each workgroup prepares it for itself, so that the threads need not wait for one that does."""
    m, inputs = tensors.dim(arguments[Role.A], 0), {x: arguments[x] for x in (*SOURCES, *EXTRAS) if x in arguments}

    def body(n: Size, packed: Buffer, *rest: Buffer) -> None:
        given, prepared, zero = dict(zip(inputs, rest, strict=False)), scratch(plan.row_words, I32), as_value(0)
        prepare_rows(plan, 1, given, prepared, zero, as_value(1), lambda _: workgroup(1))
        result = rest[-1].window(workgroup(1) * n)
        Band.at(replace(plan, n=n), 1, zero, prepared, packed, given, result).run(workgroups())

    name, output = kernel_name("scaledmm_multiply_row", plan.matmul), ([m, plan.n], Type(plan.matmul.result.storage))
    return dispatch(name, [_few_across(plan), m], [plan.n], [packed, *inputs.values()], [output], body)[0]


def band_height(plan: CpuPlan) -> int:
    return min(_BAND, ((STACK_BYTES - _SPILLS) // 4 - Staged.size(plan)) // plan.panel // plan.tall * plan.tall)


def workgroups_across(plan: CpuPlan) -> Size:
    """A power of two, even if that leaves some empty: IREE's workers take eight at a time, and need equal shares."""
    most = ceil_div(plan.panels, plan.lone_panels)
    if isinstance(most, Value):
        return most.min(_LEAST_GROUPS)
    wanted = min(most, max(_LEAST_GROUPS, static(plan.packed_bytes) // (_GROUP_BYTES * plan.lone_panels**2)))
    return 1 << (wanted - 1).bit_length()


def _few_across(plan: CpuPlan) -> Value:
    """For a small weight and few rows, each thread gets one or two long runs, since every run starts by waiting."""
    size, most = static(plan.packed_bytes), static(ceil_div(plan.panels, plan.lone_panels))
    return from_threads(
        f"scaledmm_runs_{size}_{most}",
        lambda count: select(count * (2 * _GROUP_BYTES) < size, count * 2, count).min(most),
    )


def _either(condition: Value | bool, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    """A branch that is taken now, if M is static."""
    if isinstance(condition, Value):
        when(condition, then, otherwise)
    else:
        (then if condition else otherwise)()


@dataclass(frozen=True)
class Band:
    plan: CpuPlan
    m: Size
    first: Value
    rows: Value  # as prepared, so perhaps more than the result has
    prepared: Buffer
    packed: Buffer
    extras: Mapping[Role, Buffer]
    result: Buffer
    sums: Buffer  # [row][column], of the current panel
    staged: Buffer

    @classmethod
    def at(
        cls,
        plan: CpuPlan,
        m: Size,
        first: Value,
        prepared: Buffer,
        packed: Buffer,
        extras: Mapping[Role, Buffer],
        result: Buffer,
    ) -> Band:
        """Takes its room on the stack, so call it outside any loop or branch."""
        rows = (as_value(prepared_rows(m)) - first).min(band_height(plan))
        most = band_height(plan) if isinstance(m, Value) else min(band_height(plan), static(prepared_rows(m)))
        stack = scratch(most * plan.panel, F32), scratch(Staged.size(plan) if most > plan.most_streamed else 1, I32)
        return cls(plan, m, first, rows, prepared, packed, extras, result, *stack)

    def run(self, across: Size | None = None) -> None:
        """Multiplies the panels that fall to this workgroup, which is one of `across`."""
        plan, across = self.plan, workgroups_across(self.plan) if across is None else across
        first, last = ((workgroup(0) + end) * plan.panels // across for end in (0, 1))
        with plan.isa.with_subnormals():
            _either(self.m <= 1, lambda: self._lone_row(first, last), lambda: self._rows(first, last))

    def _lone_row(self, first: Value, last: Value) -> None:
        """Its panels may go in twos, one from each half, and then an odd one out is taken twice."""
        plan, count = self.plan, self.plan.lone_panels
        wide, share = replace(self, plan=replace(plan, abreast=count)), ceil_div(last - first, count)

        for start in [first, first + share][:count]:
            Packed(plan, self.packed, start, as_value(0)).start(plan.lone_ahead)

        def multiply(leader: Value) -> None:
            panels = [leader, (leader + share).min(last - 1)][:count]

            def add(chunk: Value, total: Value) -> list[Value]:
                b = Abreast([Packed(plan, self.packed, panel, chunk) for panel in panels])
                return [total + wide.tile(b, chunk, 1, self.first).multiply(self._length(chunk))[0]]

            (total,) = loop(0, plan.chunks, 1, add, [constant(0.0, vector(wide.plan.panel, F32))])
            for panel, sums in zip(panels, vectors.split(total, plan.panel), strict=True):
                self.sums.store(0, sums)
                self._finish(panel)

        loop(first, first + share, 1, multiply)

    def _rows(self, first: Value, last: Value) -> None:
        plan = self.plan
        Packed(plan, self.packed, first, as_value(0)).start(plan.isa.ahead)

        def multiply(panel: Value) -> None:
            loop(0, self.rows, 1, lambda row: self.sums.store(row * plan.panel, constant(0.0, vector(plan.panel, F32))))
            loop(0, plan.chunks, 1, lambda at: self._chunk(Packed(plan, self.packed, panel, at), self._length(at)))
            self._finish(panel)

        loop(first, last, 1, multiply)

    def _length(self, chunk: Value) -> Value:
        return (self.plan.k - chunk * CHUNK).min(CHUNK)

    def _chunk(self, b: Packed, length: Value) -> None:
        """Tall tiles share one decoding of B. The others each decode it in their registers, as memory delivers it."""
        plan, per_row = self.plan, Pace.share_of_a_row(self.rows)

        def tiles(start: Size, stop: Value, height: int, staged: bool = False) -> None:
            def tile(row: Value) -> None:
                paced = replace(b, pace=Pace(length, row, height, per_row))
                self._tile(Staged(plan, paced, self.staged) if staged else paced, b.chunk, length, height, row)

            loop(start, stop, height, tile)

        tall = select(self.rows > plan.most_streamed, self.rows // plan.tall * plan.tall, 0)
        if isinstance(self.m, Value) or self.m > plan.most_streamed:
            when(tall > 0, lambda: Staged(plan, b, self.staged).fill(length))
            tiles(0, tall, plan.tall, staged=True)
        middle = tall
        if plan.most_streamed > MIDDLE:
            tiles(tall, middle := self.rows - (self.rows - tall) % MIDDLE, MIDDLE)
        tiles(middle, self.rows, SHORT)

    def _tile(self, b: Source, chunk: Value, length: Value, height: int, row: Value) -> None:
        if isinstance(b, Staged):
            when(chunk.eq(self.plan.chunks - 1), functools.partial(self._prefetch_result, b.origin.panel, row, height))
        for index, sums in enumerate(self.tile(b, chunk, height, self.first + row).multiply(length)):
            at = (row + index) * self.plan.panel
            self.sums.store(at, self.sums.load(at, self.plan.panel) + sums)

    def tile(self, b: Source, chunk: Value, height: int, first: Value) -> Tile:
        """A convolution has its own, whose rows of A lie elsewhere."""
        return Tile(self.plan, self.prepared, self.plan.record_at(chunk, first, self.m), height, b)

    def _prefetch_result(self, panel: Value, first: Value, height: int) -> None:
        """A panel's part of each row is a cache line of its own, and with a short K those misses would show."""
        for row in range(height):
            self.result.prefetch((self.first + first + row) * self.plan.n + panel * self.plan.panel, level=2)

    def _finish(self, panel: Value) -> None:
        """The factors are float64, since their product may lie outside float32."""
        plan, matmul, width = self.plan, self.plan.matmul, self.plan.panel
        column, shared, bias = panel * width, self._column_factor(panel), None
        if matmul.bias:
            bias = codecs.decode(load_up_to(self.extras[Role.BIAS], 0, column, width, plan.n), matmul.bias)

        def finish_row(row: Value) -> None:
            values, factors = self.sums.load((row - self.first) * width, width), list(shared)
            if outer_scale(matmul.a) or plan.row_exponents:
                factors.append(self._wide(self.prepared.item(plan.row_factor_at(row, self.m)).bitcast(F32)))
            store_up_to(self.result, row * plan.n, column, epilogue.finished(matmul, values, factors, bias), plan.n)

        loop(self.first, (self.first + self.rows).min(self.m), 1, finish_row)

    def _column_factor(self, panel: Value) -> list[Value]:
        """The product of the factors that all rows share, if there are any."""
        plan = self.plan
        factors = [
            self._wide(self.extras[role].item(0)) for role in (Role.A_GLOBAL, Role.B_GLOBAL) if role in self.extras
        ]
        if plan.has_column_factors:
            factors.append(self.packed.load_as(plan.column_factors_at(panel), plan.panel, F32).to(F64))
        return [functools.reduce(operator.mul, factors)] if factors else []

    def _wide(self, factor: Value) -> Value:
        return vectors.splat(factor.to(F64), self.plan.panel)

"""The dispatch that multiplies prepared A by packed B. A workgroup takes some panels and a band of rows."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import vectors
from scaledmm.ir.control import loop, when
from scaledmm.ir.dispatch import Buffer, dispatch, scratch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, F64, I32, Type, vector
from scaledmm.ir.values import Value, as_value, constant
from scaledmm.kernels import codecs, epilogue
from scaledmm.kernels.cpu.access import load_padded, store_clipped
from scaledmm.kernels.cpu.matmul.plan import CHUNK, SHORT, CpuPlan, outer_scale, prepared_rows
from scaledmm.kernels.cpu.matmul.sources import Packed, Source, Staged
from scaledmm.kernels.cpu.matmul.tiles import Tile
from scaledmm.ops.matmul import Role
from scaledmm.targets.cpu import STACK_BYTES

_BAND = 256  # rows that share one decoding of B, if the stack holds their sums
_SPILLS = 8192  # bytes of the stack that are left to the compiler
_GROUP_BYTES = 1 << 17  # of packed B for one workgroup, so that its prefetches are mostly its own to use
_LEAST_GROUPS = 32
EXTRAS = (Role.A_GLOBAL, Role.B_GLOBAL, Role.BIAS)  # the arguments that it takes as they are


def product(
    plan: CpuPlan, symbol: str, prepared: Value, packed: Value, arguments: Mapping[Role, Value], m: Size
) -> Value:
    extras = {role: arguments[role] for role in EXTRAS if role in arguments}

    def body(m: Size, prepared: Buffer, packed: Buffer, *rest: Buffer) -> None:
        first_row = workgroup(1) * band_height(plan)
        Band.at(plan, m, first_row, prepared, packed, dict(zip(extras, rest, strict=False)), rest[-1]).run()

    grid = [workgroups_across(plan), ceil_div(m, band_height(plan))]
    output = [m, plan.n], Type(plan.matmul.result.storage)
    return dispatch(symbol, grid, [m], [prepared, packed, *extras.values()], [output], body)[0]


def band_height(plan: CpuPlan) -> int:
    return min(_BAND, ((STACK_BYTES - _SPILLS) // 4 - Staged.size(plan)) // plan.panel // plan.tall * plan.tall)


def workgroups_across(plan: CpuPlan) -> int:
    """A power of two, even if that leaves some empty: IREE's workers take eight at a time, and need equal shares."""
    wanted = min(plan.panels, max(_LEAST_GROUPS, plan.packed_bytes // _GROUP_BYTES))
    return 1 << (wanted - 1).bit_length()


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
        stack = scratch(band_height(plan) * plan.panel, F32), scratch(Staged.size(plan), I32)
        return cls(plan, m, first, rows, prepared, packed, extras, result, *stack)

    def run(self) -> None:
        """Multiplies the panels that fall to this workgroup."""
        plan = self.plan
        first, last = ((workgroup(0) + end) * plan.panels // workgroups_across(plan) for end in (0, 1))
        with plan.isa.with_subnormals():
            loop(first, last, 1, self.multiply)

    def multiply(self, panel: Value) -> None:
        width = self.plan.panel
        loop(0, self.rows, 1, lambda row: self.sums.store(row * width, constant(0.0, vector(width, F32))))
        one, few = (functools.partial(self._each_chunk, panel, self._streamed(rows)) for rows in (1, SHORT))
        many = functools.partial(self._each_chunk, panel, self._staged)
        _either(self.m <= 1, one, lambda: _either(self.m <= 2 * SHORT, few, many))
        self._finish(panel)

    def _each_chunk(self, panel: Value, way: Callable[[Packed, Value], object]) -> None:
        def step(chunk: Value) -> None:
            way(Packed(self.plan, self.packed, panel, chunk), (self.plan.k - chunk * CHUNK).min(CHUNK))

        loop(0, self.plan.chunks, 1, step)

    def _streamed(self, height: int) -> Callable[[Packed, Value], object]:
        """A tile or two, each of which decodes B in its registers, as fast as memory delivers it."""
        return lambda b, length: loop(0, self.rows, height, functools.partial(self._tile, b, b.chunk, length, height))

    def _staged(self, packed: Packed, length: Value) -> None:
        b, tall = Staged(self.plan, packed, self.staged), self.plan.tall
        b.fill(length)
        whole = self.rows // tall * tall
        for start, stop, height in (0, whole, tall), (whole, self.rows, SHORT):
            loop(start, stop, height, functools.partial(self._tile, b, packed.chunk, length, height))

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
            bias = codecs.decode(load_padded(self.extras[Role.BIAS], 0, column, width, plan.n), matmul.bias)

        def finish_row(row: Value) -> None:
            values, factors = self.sums.load((row - self.first) * width, width), list(shared)
            if outer_scale(matmul.a) or plan.row_exponents:
                factors.append(self._wide(self.prepared.item(plan.row_factor_at(row, self.m)).bitcast(F32)))
            store_clipped(self.result, row * plan.n, column, epilogue.finished(matmul, values, factors, bias), plan.n)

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

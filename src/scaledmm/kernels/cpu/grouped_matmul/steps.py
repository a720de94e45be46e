"""The plain kernel's steps, run on each task's windows of the buffers. A group without rows has no task."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from scaledmm.formats.layouts import ceil_div, round_up
from scaledmm.ir.control import loop, when
from scaledmm.ir.dispatch import Buffer, dispatch, scratch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I8, I32, Type, vector
from scaledmm.ir.values import Value, constant, select
from scaledmm.kernels.cpu.access import store_up_to
from scaledmm.kernels.cpu.grouped_matmul.schedule import Task, at_most, most_prepared, most_tasks
from scaledmm.kernels.cpu.matmul import multiply, packing, prepare
from scaledmm.kernels.cpu.matmul.plan import LINE, CpuPlan, prepared_rows
from scaledmm.kernels.cpu.matmul.reading import Reader
from scaledmm.ops.grouped_matmul import GroupedRole
from scaledmm.ops.matmul import Role


def packed_stride(plan: CpuPlan) -> Size:
    """The bytes from one group's packed B to the next."""
    return round_up(plan.packed_bytes, LINE)


@dataclass(frozen=True)
class Steps:
    plan: CpuPlan
    groups: int
    symbol: str
    arguments: Mapping[GroupedRole, Value]
    m: Size
    table: Value

    def prepared_a(self) -> Value:
        plan, band = self.plan, multiply.band_height(self.plan)
        largest = [self._largest_of_each()] if Reader(plan, Role.A).needs_largest_of_all else []

        def body(plan: CpuPlan, task: Task, given: dict[Role, Buffer], *rest: Buffer) -> None:
            if largest:
                given[Role.A_SCALE] = rest[0].window(task.group)
            first = task.first + workgroup(0) * prepare.ROWS
            last = (first + prepare.ROWS).min(task.first + band).min(prepared_rows(task.m))
            last = select(self._multiplies(task), last, first)
            prepare.prepare_rows(plan, task.m, given, rest[-1].window(task.prepared), first, last)

        across = ceil_div(at_most(prepared_rows(self.m), band), prepare.ROWS)
        output = [most_prepared(plan, self.groups, self.m)], I32
        return self._dispatch("prepare", across, prepare.SOURCES, largest, output, body)

    def packed_b(self) -> Value:
        """Only of the groups that have rows, in their order."""

        def body(plan: CpuPlan, task: Task, given: dict[Role, Buffer], packed: Buffer) -> None:
            elements, *scales = given.values()
            own, nans = packed.window(task.rank * packed_stride(plan)), scratch(plan.panel, I32)
            when(self._leads(task), lambda: packing.pack_panel(plan, elements, scales, own, nans))

        output = [at_most(self.m, self.groups) * packed_stride(self.plan)], I8
        return self._dispatch("pack", self.plan.panels, (Role.B, Role.B_SCALE), [], output, body)

    def product(self, prepared: Value, packed: Value) -> Value:
        """Every task is shared out among many workgroups, so one busy expert keeps all the threads at work."""
        plan = self.plan

        def body(plan: CpuPlan, task: Task, extras: dict[Role, Buffer], *buffers: Buffer) -> None:
            prepared, packed, result = buffers
            packed = packed.window((task.group if plan.matmul.b.constant else task.rank) * packed_stride(plan))
            result = result.window(task.start * plan.n)
            band = multiply.Band.at(plan, task.m, task.first, prepared.window(task.prepared), packed, extras, result)
            when(self._multiplies(task), band.run, lambda: self._clear(plan, task, result))

        output = [self.m, plan.n], Type(plan.matmul.result.storage)
        across = multiply.workgroups_across(plan)
        return self._dispatch("multiply", across, multiply.EXTRAS, [prepared, packed], output, body)

    def _largest_of_each(self) -> Value:
        def body(plan: CpuPlan, task: Task, given: dict[Role, Buffer], result: Buffer) -> None:
            def measure() -> None:
                result.store(task.group, Reader(plan, Role.A).largest_of_rows(given[Role.A], task.m))

            when(self._leads(task), measure)

        return self._dispatch("largest", 1, (Role.A,), [], ([self.groups], I32), body)

    def _clear(self, plan: CpuPlan, task: Task, result: Buffer) -> None:
        zeros = constant(0, vector(plan.panel, result.element))

        def clear(row: Value) -> None:
            loop(0, plan.n, plan.panel, lambda column: store_up_to(result, row * plan.n, column, zeros, plan.n))

        last = (task.first + multiply.band_height(plan)).min(task.m)
        loop(task.first + workgroup(0), last, multiply.workgroups_across(plan), clear)

    def _multiplies(self, task: Task) -> Value:
        return (task.m > 0) & (task.group < self.groups)

    def _leads(self, task: Task) -> Value:
        """Whether it does the work that is done once for its group."""
        return self._multiplies(task) & task.first.eq(0)

    def _dispatch(
        self,
        name: str,
        across: Size,
        roles: Sequence[Role],
        others: Sequence[Value],
        output: tuple[Sequence[Size], Type],
        body: Callable[..., None],
    ) -> Value:
        """Runs `body(plan, task, the group's part of each argument of these roles, *others, output)`."""
        given = {role: self.arguments[role] for role in roles if role in self.arguments}

        def entry(n: Size, table: Buffer, *buffers: Buffer) -> None:
            plan, task = replace(self.plan, n=n), Task.of_workgroup(table)
            windows = {role: each.window(_start(plan, role, task)) for role, each in zip(given, buffers, strict=False)}
            body(plan, task, windows, *buffers[len(given) :])

        grid, inputs = [across, most_tasks(self.plan, self.groups, self.m)], [self.table, *given.values(), *others]
        return dispatch(f"{self.symbol}_{name}", grid, [self.plan.n], inputs, [output], entry)[0]


def _start(plan: CpuPlan, role: Role, task: Task) -> Value:
    if role is Role.A_SCALE:
        return task.scales
    (rows, *columns), scale = plan.matmul.arguments[role].shape, plan.matmul.b.scale
    of_group = rows or (scale.size(plan.n, plan.matmul.k) if role is Role.B_SCALE and scale else plan.n)
    start = task.start if role is Role.A else task.group * of_group
    return start * (columns[0] or 0) if columns else start

"""The dispatch that reads the offsets, and deals the groups' rows out in bands. No later dispatch sees an offset."""

from __future__ import annotations

from dataclasses import dataclass, fields

from scaledmm.formats.layouts import ceil_div, round_up
from scaledmm.ir import tensors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, dispatch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I64, INDEX
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels.cpu.matmul.multiply import band_height
from scaledmm.kernels.cpu.matmul.plan import SHORT, CpuPlan, prepared_rows


@dataclass(frozen=True)
class Task:
    """One band of one group's rows. The rows past the last offset count as one more group."""

    group: Value
    rank: Value  # how many groups with rows come before this one
    start: Value  # the group's first row
    m: Value  # how many rows the group has; 0 in the tasks that are left over
    prepared: Value  # where the group's prepared A begins
    scales: Value  # where its scales of A begin
    first: Value  # the band's first row, within the group

    @classmethod
    def of_workgroup(cls, table: Buffer) -> Task:
        """The grid's second axis counts tasks."""
        return cls(*(table.item(workgroup(1) * _FIELDS + field).to(INDEX) for field in range(_FIELDS)))

    def store(self, table: Buffer, index: Value) -> None:
        for position, field in enumerate(fields(self)):
            table.store(index * _FIELDS + position, getattr(self, field.name).to(I64))


_FIELDS = len(fields(Task))


def at_most(size: Size, limit: Size) -> Size:
    return min(size, limit) if isinstance(size, int) and isinstance(limit, int) else as_value(size).min(limit)


def most_tasks(plan: CpuPlan, groups: int, m: Size) -> Size:
    """For any offsets. A single token's few rows make few tasks, however many experts there are."""
    return at_most(m, m // band_height(plan) + groups + 1)


def most_prepared(plan: CpuPlan, groups: int, m: Size) -> Size:
    """The words of all groups' prepared A, each of which may be padded to a short tile."""
    return _prepared_words(plan, round_up(m + at_most(m, groups) * (SHORT - 1), SHORT))


def _prepared_words(plan: CpuPlan, m: Size) -> Size:
    return plan.row_factor_at(prepared_rows(m), m)


def tasks(plan: CpuPlan, symbol: str, offsets: Value, m: Size, scales: Value | None) -> Value:
    """The table of tasks. Bad offsets are clamped, and a group that A's scales do not reach gets no task."""
    groups, band, scale = offsets.type.shape[0], band_height(plan), plan.matmul.a.scale
    assert groups is not None

    def body(m: Size, scales_size: Size, offsets: Buffer, table: Buffer) -> None:
        def visit(group: Value, index: Value, rank: Value, start: Value, prepared: Value, used: Value) -> list[Value]:
            given = offsets.item(group.min(groups - 1)).to(INDEX, signed=True)
            end = select(group < groups, given.max(start).min(m), m)
            rows = end - start
            needed = used + scale.size(rows, plan.matmul.k) if scale and scales is not None else used
            rows = select((needed <= scales_size) | group.eq(groups), rows, 0)

            def add(number: Value) -> None:
                Task(group, rank, start, rows, prepared, used, number * band).store(table, index + number)

            loop(0, bands := ceil_div(rows, band), 1, add)
            return [index + bands, rank + rows.min(1), end, prepared + _prepared_words(plan, rows), needed]

        zero = as_value(0)
        count, *_ = loop(0, groups + 1, 1, visit, [zero] * 5)
        loop(count, most_tasks(plan, groups, m), 1, lambda index: Task(*[zero] * _FIELDS).store(table, index))

    sizes = [m, 0 if scales is None else tensors.dim(scales, 0)]
    return dispatch(symbol, [1], sizes, [offsets], [([most_tasks(plan, groups, m) * _FIELDS], I64)], body)[0]

"""A grouped matmul's operands as those of one plain matmul: all the rows of A, and every group's B below the last.

The groups' own scales then count as a layout of a matrix with a row for each of those rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from scaledmm.formats.layouts import PLAIN, Index, Layout
from scaledmm.formats.operands import Operand, Scale
from scaledmm.ir import tensors
from scaledmm.ir.types import I32, INDEX
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels.gpu.matmul import operands
from scaledmm.kernels.gpu.matmul.operands import DeviceOperand
from scaledmm.kernels.gpu.matmul.plan import GpuPlan
from scaledmm.kernels.offsets import sum_over_groups
from scaledmm.kernels.quantise.tensors import Groups, quantise
from scaledmm.ops.grouped_matmul import OFFSETS, GroupedMatmul, GroupedRole
from scaledmm.ops.matmul import Matmul, Role

Arguments = Mapping[GroupedRole, Value]


def stacked(grouped: GroupedMatmul) -> Matmul:
    matmul, n = grouped.each, grouped.matmul.n or 0
    a = replace(
        matmul.a, scale=matmul.a.scale and Scale(matmul.a.scale.dtype, 1, matmul.a.scale.block_k), quantiser=None
    )
    b, scale = matmul.b, matmul.b.scale
    if scale and not _is_by_row(scale):
        size = scale.size(n, matmul.k)
        b = _laid_out(b, lambda row, block: row // n * size + scale.offset(row % n, block, n, matmul.k))
    return replace(matmul, a=a, b=b, n=grouped.groups * n)


def arrange_b(plan: GpuPlan, arguments: Arguments) -> DeviceOperand:
    given = {role: arguments[role] for role in (Role.B, Role.B_SCALE) if role in arguments}
    if len(sizes := tensors.sizes(given[Role.B])) == 3:  # it has not been packed
        given[Role.B] = tensors.reshape(given[Role.B], [sizes[0] * sizes[1], sizes[2]])
    return operands.arrange_b(plan, given)


def arrange_a(grouped: GroupedMatmul, plan: GpuPlan, arguments: Arguments) -> DeviceOperand:
    a, operand, elements, scales = grouped.a, plan.matmul.a, arguments[Role.A], arguments.get(Role.A_SCALE)
    if a.quantiser:
        by_group = a.quantiser.calibrated or (a.scale is not None and a.scale.block_rows is None)
        groups = Groups(grouped.groups, _over_earlier_groups(arguments, lambda *_: as_value(1))) if by_group else None
        elements, scales = quantise(elements, a.quantiser, arguments.get(Role.A_CALIBRATION), groups)
    elif a.scale and scales is not None and not _is_by_row(a.scale):
        operand = _laid_out(operand, _swizzled_by_group(a.scale, grouped.matmul.k, arguments))
    return operands.arrange(plan, operand, elements, scales)


def _is_by_row(scale: Scale) -> bool:
    """Then the groups' scales, end to end, are a plain matrix already."""
    return scale.layout == PLAIN and scale.block_rows == 1


def _laid_out(operand: Operand, offset: Callable[[Index, Index], Index]) -> Operand:
    assert operand.scale is not None
    layout = Layout("by_group", None, 1, 1, lambda row, block, *_: offset(row, block))
    return replace(operand, scale=Scale(operand.scale.dtype, 1, operand.scale.block_k, layout))


def _swizzled_by_group(scale: Scale, k: int, arguments: Arguments) -> Callable[[Value, Value], Value]:
    """Whatever the offsets are, it points into the scales."""
    starts = _over_earlier_groups(arguments, lambda start, end: end - start)
    used = _over_earlier_groups(arguments, lambda start, end: scale.size(end - start, k))
    m, count = (tensors.dim(arguments[role], 0) for role in (Role.A, Role.A_SCALE))

    def offset(row: Value, block: Value) -> Value:
        start, first = (tensors.extract(table, row).to(INDEX) for table in (starts, used))
        return (first + scale.offset(row - start, block, as_value(m), k)).min(count - 1).max(0)

    return offset


def _over_earlier_groups(arguments: Arguments, term: Callable[[Value, Value], Value]) -> Value:
    """For each row of A, the sum of `term(start, end)` over the groups that end before it."""

    def of_row(row: Value) -> Value:
        return sum_over_groups(arguments[OFFSETS], lambda start, end: select(end <= row, term(start, end), 0)).to(I32)

    return tensors.generate([tensors.dim(arguments[Role.A], 0)], I32, of_row)

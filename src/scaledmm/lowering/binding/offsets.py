"""Checks a grouped matmul's offsets on the device. The host reads one number: that of the first fault."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from scaledmm.errors import Diagnostic
from scaledmm.ir import control, dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I32, INDEX
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels.offsets import sum_over_groups
from scaledmm.lowering.binding.uses import Binding
from scaledmm.ops.grouped_matmul import OFFSETS, GroupedMatmul, GroupedRole
from scaledmm.ops.matmul import SIDES, Role

Arguments = Mapping[GroupedRole, Value]


@dataclass(frozen=True)
class _Limit:
    """The sum of `cost(start, end)` over the groups may not pass `most`."""

    cost: Callable[[Value, Value], Value]
    most: Size
    fault: str


def check_offsets(binding: Binding, arguments: Arguments) -> None:
    limits = list(_limits(binding.description, arguments))

    def first_fault(_: Value) -> Value:
        found = as_value(0, I32)
        for number, limit in reversed(list(enumerate(limits, 1))):
            found = select(sum_over_groups(arguments[OFFSETS], limit.cost) > limit.most, number, found)
        return found

    first = tensors.generate([1], I32, first_fault)
    with _place_to_wait(binding):
        found = tensors.extract(first, 0)
        for number, limit in enumerate(limits, 1):
            control.require(found.ne(number), str(Diagnostic(binding.where, limit.fault)))


def _limits(grouped: GroupedMatmul, arguments: Arguments) -> Iterator[_Limit]:
    m, stored_k = tensors.sizes(arguments[Role.A])
    size = stored_k * grouped.a.element.per_byte if grouped.cut == "K" else m
    fault = f"offs must not fall, and must lie from 0 to {grouped.cut}; each is the end of a group, not its size"
    yield _Limit(lambda start, end: ((end < start) | (end > size)).to(INDEX), 0, fault)
    block = grouped.a.scale and grouped.a.scale.block_k
    if not block:
        return
    if grouped.cut == "K":
        fault = f"along K, offs must be multiples of the block, {block}; pad each group with zeros"
        yield _Limit(lambda _, end: ((end % block).ne(0) & end.ne(size)).to(INDEX), 0, fault)
    for elements, scales, _ in SIDES[: 2 if grouped.cut == "K" else 1]:
        yield _room_for_scales(grouped, arguments, elements, scales)


def _room_for_scales(grouped: GroupedMatmul, arguments: Arguments, elements: Role, scales: Role) -> _Limit:
    scale, rows = grouped.matmul.operand(scales).scale, tensors.dim(arguments[elements], 0)
    assert scale is not None

    def cost(start: Value, end: Value) -> Value:
        return scale.size(rows, end - start) if grouped.cut == "K" else scale.size(end - start, grouped.matmul.k)

    padding = "4 blocks" if grouped.cut == "K" else "128 rows"
    fault = f"scale_{elements} is too short for these offs; each group's scales are padded to a multiple of {padding}"
    return _Limit(cost, tensors.dim(arguments[scales], 0), fault)


def _place_to_wait(binding: Binding) -> mlir.InsertionPoint:
    """Reading the verdict makes the host wait. Kernels clamp the offsets, so that can follow all of a call's work,
    unless the work changes state."""
    here = mlir.InsertionPoint.current
    if binding.program.operations(dialect.STATE_STORE):
        return here
    return mlir.InsertionPoint(here.block.operations[len(here.block.operations) - 1])

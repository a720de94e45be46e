"""Tuned CPU grouped matmuls. Each step of the plain kernel is one dispatch, which serves all the groups."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.ir import tensors
from scaledmm.ir.values import Value
from scaledmm.kernels.cpu import isa, matmul
from scaledmm.kernels.cpu.grouped_matmul import schedule
from scaledmm.kernels.cpu.grouped_matmul.steps import Steps, packed_stride
from scaledmm.kernels.cpu.matmul.plan import CpuPlan
from scaledmm.kernels.kernel import Kernel, NoKernel, Packing
from scaledmm.ops.grouped_matmul import OFFSETS, GroupedMatmul, GroupedRole
from scaledmm.ops.matmul import Role
from scaledmm.targets import Target


def select(grouped: GroupedMatmul, target: Target) -> Kernel | NoKernel:
    plan = matmul.make_plan(grouped.each, isa.best_for(target))
    if isinstance(plan, NoKernel):
        return plan
    plain = matmul.kernel_of(plan)
    packing = plain.packing and _stacked(plain.packing, grouped.groups, tensors.static(packed_stride(plan)))
    return replace(plain, build=functools.partial(_build, plan, grouped.groups), packing=packing)


def _stacked(packing: Packing, groups: int, stride: int) -> Packing:
    def pack(elements: Array, scales: Array | None) -> Array:
        packed = np.zeros((groups, stride), np.uint8)
        for group in range(groups):
            own = None if scales is None else scales.reshape(groups, -1)[group]
            packed[group, : packing.nbytes] = packing.pack(elements[group], own)
        return packed.reshape(-1)

    return Packing(f"{packing.name}.stacked", groups * stride, pack)


def _build(plan: CpuPlan, groups: int, symbol: str, arguments: Mapping[GroupedRole, Value]) -> list[Value]:
    m = tensors.dim(arguments[Role.A], 0)
    if plan.matmul.n is None:
        plan = replace(plan, n=tensors.dim(arguments[Role.B], 1))
    table = schedule.tasks(plan, f"{symbol}_schedule", arguments[OFFSETS], m, arguments.get(Role.A_SCALE))
    steps = Steps(plan, groups, symbol, arguments, m, table)
    return [steps.product(steps.prepared_a(), arguments[Role.B] if plan.matmul.b.constant else steps.packed_b())]

"""Kernels for the matrix units of CUDA and ROCm GPUs."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from scaledmm.core.dtypes import I8
from scaledmm.ir import control, tensors
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.kernels.gpu import contraction, operands, tiles, triton, triton_matmul
from scaledmm.kernels.gpu.labels import sum_error, unit_names
from scaledmm.kernels.gpu.plan import FEW_ROWS, GpuPlan, make_plans
from scaledmm.kernels.kernel import Kernel, NoKernel
from scaledmm.ops.matmul import Matmul, Role
from scaledmm.targets import Target
from scaledmm.targets.gpu import BY_NAME, Gpu


def select(matmul: Matmul, target: Target) -> Kernel | NoKernel:
    gpu = BY_NAME[target.name]
    if matmul.a.quantiser:
        return NoKernel("GPU kernels do not quantise")
    if I8 in (matmul.a.element, matmul.b.element):
        return NoKernel("GPU kernels do not take int8")
    plans, remark = make_plans(matmul, gpu.units), ""
    if any(plan.by_triton for plan in plans.values()) and not triton.is_installed():
        plans = make_plans(matmul, tuple(unit for unit in gpu.units if not unit.triton))
        remark = f" (a faster kernel needs Triton: install scaledmm[{gpu.backend}])"
    if target.tile is not None:
        plans = {few: replace(plan, tile=target.tile) for few, plan in plans.items()}
        remark += "".join(f", {tiles.chosen(plan, gpu, few)}" for few, plan in plans.items() if plan.by_triton)
    build = functools.partial(_build, matmul, plans, gpu)
    packing = operands.packing(next(iter(plans.values())))
    return Kernel(unit_names(plans.values()) + remark, build, packing, sum_error=sum_error(plans.values()))


def _build(
    matmul: Matmul, plans: dict[bool, GpuPlan], gpu: Gpu, symbol: str, arguments: Mapping[Role, Value]
) -> list[Value]:
    m, n = operands.result_sizes(matmul, arguments)
    result = tensor((matmul.m, matmul.n), matmul.result)

    def kernel(few_rows: bool) -> list[Value]:
        if plans[few_rows].by_triton:
            return [triton_matmul.build(plans[few_rows], gpu, symbol, arguments, few_rows)]
        return [contraction.build(plans[few_rows], arguments, few_rows)]

    def by_rows() -> list[Value]:
        if isinstance(m, int):
            return kernel(m <= FEW_ROWS)
        return control.when(m <= FEW_ROWS, lambda: kernel(True), lambda: kernel(False), [result])

    count = m * n
    if isinstance(count, int):
        return by_rows()
    # Drivers refuse to launch an empty grid.
    return control.when(count > 0, by_rows, lambda: [tensors.empty([m, n], result.element)], [result])

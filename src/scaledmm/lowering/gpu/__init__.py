"""Kernels for the matrix units of CUDA and ROCm GPUs."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.description import Matmul, Role
from scaledmm.ir import control, tensors
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.lowering.gpu import contraction, embedded, operands, ptx
from scaledmm.lowering.gpu.device import configure
from scaledmm.lowering.gpu.labels import label, sum_error
from scaledmm.lowering.gpu.plan import FEW_ROWS, make_plans
from scaledmm.lowering.kernel import Kernel, NoKernel
from scaledmm.targets import Target
from scaledmm.targets.gpu import BY_NAME

__all__ = ["configure", "select", "sum_error"]


def select(matmul: Matmul, target: Target) -> Kernel | NoKernel:
    gpu = BY_NAME[target.name]
    if not gpu.units:
        return NoKernel(f"{target.name} has only the portable lowering")
    if matmul.a.quantiser:
        return NoKernel("GPU kernels do not quantise")
    plans, remark = make_plans(matmul, gpu.units), ""
    if any(plan.by_triton for plan in plans.values()) and not ptx.triton_is_installed():
        plans = make_plans(matmul, tuple(unit for unit in gpu.units if not unit.triton))
        remark = " (a faster kernel needs Triton: install scaledmm[cuda])"

    def build(symbol: str, arguments: Mapping[Role, Value]) -> Value:
        def kernel(few_rows: bool) -> list[Value]:
            if plans[few_rows].by_triton:
                return [embedded.build(plans[few_rows], gpu, symbol, arguments, few_rows)]
            return [contraction.build(plans[few_rows], arguments, few_rows)]

        m = tensors.dim(arguments[Role.A], 0)
        if isinstance(m, int):
            return kernel(m <= FEW_ROWS)[0]
        result = tensor((None, matmul.n), matmul.result)
        return control.when(m <= FEW_ROWS, lambda: kernel(True), lambda: kernel(False), [result])[0]

    return Kernel(label(plans.values()) + remark, build, operands.packing(next(iter(plans.values()))))

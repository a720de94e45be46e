"""Matmuls on the matrix units of CUDA and ROCm GPUs."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from scaledmm.ir.values import Value
from scaledmm.kernels.gpu import triton
from scaledmm.kernels.gpu.matmul import activations, by_triton, operands, streaming, tiles
from scaledmm.kernels.gpu.matmul.labels import remark, sum_error, unit_names
from scaledmm.kernels.gpu.matmul.plan import GpuPlan, make_plans, refusal
from scaledmm.kernels.gpu.matmul.product import Product
from scaledmm.kernels.kernel import Inline, Kernel, NoKernel, Rows, Site
from scaledmm.ops.matmul import Matmul, Role
from scaledmm.targets import Target
from scaledmm.targets.gpu import BY_NAME


def select(matmul: Matmul, target: Target) -> Kernel | NoKernel:
    gpu = BY_NAME[target.name]
    if refused := triton.refusal(gpu) or refusal(matmul):
        return refused
    plans = make_plans(matmul, gpu)
    if matmul.b.quantiser:
        return NoKernel("this kernel does not quantise B")
    name = unit_names(plans.values())
    name += "".join(f", {tile}" for few in plans if (tile := tiles.from_users_table(plans[few], target, few)))
    name += remark(matmul)
    build, packing = Inline(functools.partial(_build, plans, target)), operands.packing(next(iter(plans.values())))
    return Kernel(name, build, packing, sum_error=sum_error(plans.values()), wide_indices=True)


def _build(plans: dict[bool, GpuPlan], target: Target, site: Site, arguments: Mapping[Role, Value]) -> list[Value]:
    matmul, gpu = next(iter(plans.values())).matmul, BY_NAME[target.name]
    rows = site.rows.given(matmul.m)
    plan = plans[few := rows is not Rows.MANY]
    sides = activations.prepared(plan, gpu, site, arguments), operands.arrange_b(plan, arguments)
    # The sum of a split matmul joins the launch that reads it. The last one has none, and has had its two launches.
    splits = few and not (site.last and matmul.a.quantiser)
    measured = tiles.from_users_table(plan, target, few)
    choices = [measured] if measured else tiles.choices(plan, gpu, few)
    if plan.streams:
        return [streaming.build(Product(plan, gpu, choices[0], rows, *sides, arguments, splits))]
    products = [Product(plan, gpu, tile, rows, *sides, arguments, splits) for tile in choices]
    return [triton.first_that_fits(products, by_triton.build)]

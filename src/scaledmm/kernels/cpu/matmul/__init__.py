"""Tuned CPU matmuls, from one generator in which format, scaling and instruction set are parameters."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from scaledmm.formats.dtypes import E4M3, E8M0, F32, I8
from scaledmm.formats.operands import Operand
from scaledmm.ir import tensors
from scaledmm.ir.values import Value
from scaledmm.kernels.cpu import isa
from scaledmm.kernels.cpu.matmul import fusing, multiply, packing, quantising_b
from scaledmm.kernels.cpu.matmul.decoders import decoder_for
from scaledmm.kernels.cpu.matmul.engines import engine_of
from scaledmm.kernels.cpu.matmul.plan import CpuPlan
from scaledmm.kernels.kernel import Inline, Kernel, NoKernel, Site, kernel_name
from scaledmm.ops.matmul import Matmul, Role
from scaledmm.targets import Target

_BLOCKS = (16, 32, 64, 128, 256)
_BESIDE_INT8 = ([(F32, 32), (E8M0, 32)], [(F32, 32), (E4M3, 16)])  # the block scales of A and of B


def select(matmul: Matmul, target: Target) -> Kernel | NoKernel:
    plan = make_plan(matmul, isa.best_for(target))
    return plan if isinstance(plan, NoKernel) else kernel_of(plan)


def make_plan(matmul: Matmul, instructions: isa.Isa) -> CpuPlan | NoKernel:
    """With the first `Dot` that holds A's elements and has a decoder for B's."""
    a, b = matmul.a, matmul.b
    for engine in (engine_of(instructions, row) for row in instructions.dots):
        if engine.holds(a) and (decoder := decoder_for(b, engine, a.element)):
            plan = CpuPlan(matmul, matmul.n or 0, engine, decoder)
            break
    else:
        return NoKernel(f"{instructions.name} has no decoder for {b.element}")
    kinds = [(scale.dtype, scale.block_k) for scale in plan.block_scales]
    if len(set(kinds)) > 1 and not (a.element == I8 and kinds in _BESIDE_INT8):
        return NoKernel("the operands' block scales differ in type or size")
    if plan.block not in _BLOCKS:
        return NoKernel(f"its blocks have {plan.block} values along K, not a power of two from 16 to 256")
    return plan


def kernel_of(plan: CpuPlan) -> Kernel:
    matmul = plan.matmul
    remarks = ", fused quantiser" * bool(matmul.a.quantiser) + _how_b_is_packed(matmul.b)
    name = f"{plan.isa.name} {plan.engine.name}{remarks}"
    build = Inline(functools.partial(_build, plan), fusing.takes_in(plan), for_few_rows=False)
    return Kernel(name, build, packing.ahead_of_time(plan) if matmul.b.constant else None)


def _how_b_is_packed(b: Operand) -> str:
    return "" if b.constant else f", B {'quantised and ' if b.quantiser else ''}packed on each call"


def _build(plan: CpuPlan, site: Site, arguments: Mapping[Role, Value]) -> list[Value]:
    matmul, packed = plan.matmul, arguments[Role.B]
    if matmul.n is None:
        plan = replace(plan, n=tensors.dim(packed, 0))
    symbol = kernel_name("scaledmm_pack", matmul, [value.type for value in arguments.values()])
    if matmul.b.quantiser:
        packed = quantising_b.quantised_and_packed(plan, symbol, arguments)
    elif not matmul.b.constant:
        packed = packing.on_each_call(plan, symbol, packed, arguments.get(Role.B_SCALE))
    if (prepared := fusing.prepared(plan, site, arguments)) is None:
        return [multiply.product_by_rows(plan, packed, arguments)]
    return [multiply.product(plan, prepared, packed, arguments)]

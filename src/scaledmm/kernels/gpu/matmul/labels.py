"""What a kernel tells the user: its unit and, where the unit's accumulator is narrow, its own bound."""

from __future__ import annotations

import math
from collections.abc import Collection

from scaledmm.core.signature import FEW_ROWS
from scaledmm.kernels.gpu.matmul.plan import PROMOTE_EVERY, GpuPlan
from scaledmm.ops.matmul import Matmul

_NARROW_BITS = 10  # what a sum of PROMOTE_EVERY terms keeps, in an accumulator of 14 bits that truncates


def unit_names(plans: Collection[GpuPlan]) -> str:
    return f" up to M = {FEW_ROWS}, then ".join(dict.fromkeys(map(_unit_name, plans)))


def recoding(plan: GpuPlan) -> str:
    return " (B is recoded in a pass of its own)" * (plan.recodes(plan.matmul.b) and not plan.matmul.b.constant)


def remark(matmul: Matmul) -> str:
    return " (slower: it scales each block's sum, as the scales may be extreme)" * matmul.extreme_scales


def sum_error(plans: Collection[GpuPlan]) -> float:
    """How far the sums may be off, as a share of their terms' magnitudes. It is 0 with a float32 accumulator."""
    return max((2.0 ** -_kept_bits(plan) for plan in plans if plan.unit and plan.unit.narrow_sums), default=0.0)


def _unit_name(plan: GpuPlan) -> str:
    if plan.unit is None:
        return "float32, as no 16-bit type holds both operands"
    return plan.unit.name if plan.streams else f"{plan.unit.name} by Triton{' with TMA' * plan.tma}{recoding(plan)}"


def _kept_bits(plan: GpuPlan) -> int:
    terms = plan.block if plan.sums_blocks and plan.block else PROMOTE_EVERY if plan.promotes else plan.padded_k
    return math.floor(_NARROW_BITS - math.log2(terms / PROMOTE_EVERY) / 2)

"""A kernel's name, which tells the user its unit and, where the unit's accumulator is narrow, its own bound."""

from __future__ import annotations

import math
import re
from collections.abc import Collection

from scaledmm.lowering.gpu.plan import FEW_ROWS, PROMOTE_EVERY, Plan

_NARROW_BITS = 10  # what a sum of PROMOTE_EVERY terms keeps, in an accumulator of 14 bits that truncates


def unit_names(plans: Collection[Plan]) -> str:
    return f" up to M = {FEW_ROWS}, then ".join(dict.fromkeys(map(_unit_name, plans)))


def label(plans: Collection[Plan]) -> str:
    bits = [_kept_bits(plan) for plan in plans if plan.unit and plan.unit.narrow_sums]
    return unit_names(plans) + (f", sums to 2^-{min(bits)}" if bits else "")


def sum_error(kernel: str) -> float:
    """How far the sums of the kernel of this name may be off, as a share of their terms' magnitudes, or else 0."""
    found = re.search(r"sums to 2\^-(\d+)", kernel)
    return 2.0 ** -int(found[1]) if found else 0.0


def _unit_name(plan: Plan) -> str:
    if plan.unit is None:
        return "float32, as no 16-bit type holds both operands"
    return f"{plan.unit.name} by Triton" if plan.by_triton else plan.unit.name


def _kept_bits(plan: Plan) -> int:
    terms = plan.block if plan.sums_blocks and plan.block else PROMOTE_EVERY if plan.promotes else plan.padded_k
    return math.floor(_NARROW_BITS - math.log2(terms / PROMOTE_EVERY) / 2)

"""Which of a GPU's matrix units a matmul goes to, and where each of its scales is applied."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, replace

from scaledmm.core.dtypes import BF16, E2M1, E4M3, E8M0, F16, F32, HIGH_PRECISION, DType
from scaledmm.core.layouts import round_up
from scaledmm.core.operands import Operand
from scaledmm.ops.matmul import Matmul
from scaledmm.targets.gpu import Unit

FEW_ROWS = 64  # up to this M, reading B takes longer than the arithmetic
PROMOTE_EVERY = 128  # values along K after which narrow partial sums are added up in float32


class ScalePlacement(enum.Enum):
    NONE = "there is no scale"
    RESULT = "the scale is the same along K, so it multiplies the finished sum"
    BLOCK_SUMS = "the scale multiplies each block's sum, in float32"
    ELEMENTS = "the scale multiplies the elements as they are decoded"
    UNIT = "the instruction applies the scale"


@dataclass(frozen=True)
class GpuPlan:
    matmul: Matmul
    unit: Unit | None  # None if no unit takes the operands exactly, which leaves float32 arithmetic
    decoded: DType | None  # what the operands are decoded to, unless the unit takes their bytes
    k_multiple: int = 64
    tile: int = 0  # among the choices of a Triton kernel

    def scaling(self, operand: Operand) -> ScalePlacement:
        if operand.scale is None:
            return ScalePlacement.NONE
        if operand.scale.block_k is None:
            return ScalePlacement.RESULT
        if self.unit and self.unit.scale:
            return ScalePlacement.UNIT
        return (
            ScalePlacement.ELEMENTS
            if self.decoded and _scales_exactly(operand, self.decoded)
            else ScalePlacement.BLOCK_SUMS
        )

    @property
    def sums_blocks(self) -> bool:
        return ScalePlacement.BLOCK_SUMS in (self.scaling(self.matmul.a), self.scaling(self.matmul.b))

    @property
    def block(self) -> int | None:
        """How many values along K share their scales on both sides, if any scale varies along K."""
        return math.gcd(*_blocks(self.matmul)) or None

    @property
    def by_triton(self) -> bool:
        return self.unit is not None and self.unit.triton

    @property
    def promotes(self) -> bool:
        return self.unit is not None and self.unit.narrow_sums and self.by_triton and not self.matmul.fast_accum

    @property
    def padded_k(self) -> int:
        return round_up(self.matmul.k, math.lcm(self.k_multiple, self.block or 1))


def padded_rows(size: int) -> int:
    """A static M or N that IREE can divide into tiles of a unit."""
    return size if size % 32 == 0 else round_up(size, 16 if size <= FEW_ROWS else 64)


def make_plans(matmul: Matmul, units: tuple[Unit, ...]) -> dict[bool, GpuPlan]:
    """The plans for few rows (True) and for many, as far as M can be either. They read B in the same form."""
    cases = (True, False) if matmul.m is None else (matmul.m <= FEW_ROWS,)
    plans = {few: _make_plan(matmul, [unit for unit in units if few or not unit.unpacks]) for few in cases}
    k_multiple = max(plan.k_multiple for plan in plans.values())
    return {few: replace(plan, k_multiple=k_multiple) for few, plan in plans.items()}


def _make_plan(matmul: Matmul, units: list[Unit]) -> GpuPlan:
    """The first unit that takes the operands as they are, or else the first whose type holds them exactly."""
    plans = [GpuPlan(matmul, unit, None, 128) for unit in units if _takes_bytes(unit, matmul)]
    plans += [GpuPlan(matmul, unit, unit.elements[0]) for unit in units if _takes_decoded(unit, matmul)]
    return next(filter(_suits_blocks, plans), GpuPlan(matmul, None, F32))


def _suits_blocks(plan: GpuPlan) -> bool:
    if plan.sums_blocks:
        return (plan.block or 0) % (16 if plan.decoded else 128) == 0
    return not (plan.unit and plan.unit.only_block_sums)


def _blocks(matmul: Matmul) -> list[int]:
    return [side.scale.block_k for side in (matmul.a, matmul.b) if side.scale and side.scale.block_k]


def _takes_bytes(unit: Unit, matmul: Matmul) -> bool:
    sides = (matmul.a, matmul.b)
    if not all(side.element.low_precision and side.element in unit.elements for side in sides):
        return False
    if matmul.a.element != matmul.b.element and not unit.mixed:
        return False
    if unit.scale:
        return all(side.scale and (side.scale.dtype, side.scale.block_k) == unit.scale for side in sides)
    return all(side.scale is None or side.scale.dtype in HIGH_PRECISION for side in sides)


def _takes_decoded(unit: Unit, matmul: Matmul) -> bool:
    wide = unit.elements[0]
    return wide in HIGH_PRECISION and all(
        side.element == wide or side.element not in HIGH_PRECISION for side in (matmul.a, matmul.b)
    )


def _scales_exactly(operand: Operand, decoded: DType) -> bool:
    """Whether an element times its scale needs no rounding in `decoded`, or none beyond float32's."""
    assert operand.scale is not None
    if (operand.element, operand.scale.dtype) == (E2M1, E4M3):
        return decoded in (BF16, F16, F32)
    return decoded == F32 or (decoded, operand.scale.dtype) == (BF16, E8M0)

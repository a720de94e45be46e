"""Which of a GPU's matrix units a matmul goes to, and where each of its scales is applied."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from scaledmm.core.signature import FEW_ROWS
from scaledmm.formats.dtypes import BF16, E2M1, E4M3, E8M0, F16, F32, HIGH_PRECISION, DType
from scaledmm.formats.layouts import PLAIN, SWIZZLE_32_4_4, Layout, round_up
from scaledmm.formats.operands import Operand
from scaledmm.kernels.gpu import elements
from scaledmm.kernels.gpu.matmul import fnuz
from scaledmm.kernels.kernel import NoKernel
from scaledmm.ops.matmul import Matmul
from scaledmm.targets.gpu import Gpu, Unit

_K_MULTIPLE = 128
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
    streams: bool = False  # whether the kernel is `streaming.py`, for few rows that must be decoded, and not Triton's
    tma: bool = False  # whether TMA loads the tiles
    scale_layout: Layout = PLAIN  # of block scales, as the kernel reads them

    @property
    def decodes(self) -> bool:
        """Whether the kernel has any decoding to do, which plain 16-bit operands spare it."""
        sides = (self.matmul.a, self.matmul.b)
        is_plain = self.unit is not None and all(x.element == self.decoded and x.scale is None for x in sides)
        return self.decoded is not None and not is_plain

    def step(self, depth: int) -> int:
        """The values along K in a tile of this depth."""
        return depth if self.decodes else depth * 8 // self.matmul.b.element.value_bits

    def scaling(self, operand: Operand) -> ScalePlacement:
        if operand.scale is None:
            return ScalePlacement.NONE
        if operand.scale.block_k is None:
            return ScalePlacement.RESULT
        if self.unit and self.unit.scale:
            return ScalePlacement.UNIT
        fits = not (self.matmul.extreme_scales and operand.scale.dtype == E8M0)
        folds = self.decoded and fits and _scales_exactly(operand, self.decoded)
        return ScalePlacement.ELEMENTS if folds else ScalePlacement.BLOCK_SUMS

    def recodes(self, operand: Operand) -> bool:
        """Whether the unit takes its bytes as those of their fnuz twin."""
        return self.unit is not None and not self.decoded and operand.element not in self.unit.elements

    @property
    def gain(self) -> float:
        """The factor that makes up for recoded operands."""
        return fnuz.GAIN ** sum(map(self.recodes, (self.matmul.a, self.matmul.b)))

    def e8m0_sides(self, placement: ScalePlacement) -> int:
        """How many of the two operands have E8M0 scales that are applied there."""
        sides = (self.matmul.a, self.matmul.b)
        return sum(x.scale is not None and x.scale.dtype == E8M0 and self.scaling(x) is placement for x in sides)

    @property
    def shift(self) -> float:
        """A is decoded over this, and B times it, since an MX quantiser may round a float32 up to 2^128."""
        return 2.0 if self.e8m0_sides(ScalePlacement.ELEMENTS) == 2 else 1.0

    @property
    def leads_with_scale(self) -> bool:
        """Whether B is decoded times the power of two in the factor that multiplies its sums, and those by the rest.

        The sums of an A that may be as large as any float32 would overflow before that factor brought them down.
        """
        a, b = self.matmul.a, self.matmul.b
        is_late = self.scaling(b) in (ScalePlacement.RESULT, ScalePlacement.BLOCK_SUMS) or b.global_scale
        return a.scale is None and a.element in (F32, BF16) and b.element not in HIGH_PRECISION and is_late

    @property
    def sums_blocks(self) -> bool:
        return ScalePlacement.BLOCK_SUMS in (self.scaling(self.matmul.a), self.scaling(self.matmul.b))

    @property
    def block(self) -> int | None:
        """How many values along K share their scales on both sides, if any scale varies along K."""
        return math.gcd(*_blocks(self.matmul)) or None

    @property
    def summed_block(self) -> int:
        """How many values along K may be summed before a scale applies. It may span several of the other side's."""
        sides = (x for x in (self.matmul.a, self.matmul.b) if self.scaling(x) is ScalePlacement.BLOCK_SUMS)
        return math.gcd(*(x.scale.block_k for x in sides if x.scale and x.scale.block_k)) or self.padded_k

    @property
    def interleaved(self) -> bool:
        """Whether each eight values along K are taken in the order 0, 4, 1, 5 and so on, as FP4 decodes fastest."""
        return self.matmul.b.element.bits == 4 and self.decoded in (BF16, F16)

    @property
    def promotes(self) -> bool:
        return self.unit is not None and self.unit.narrow_sums and not self.matmul.fast_accum

    @property
    def padded_k(self) -> int:
        return round_up(self.matmul.k, math.lcm(_K_MULTIPLE, self.block or 1))


def refusal(matmul: Matmul) -> NoKernel | None:
    """Why no plan suits these operands."""
    return elements.refusal(matmul.a, matmul.b)


def make_plans(matmul: Matmul, gpu: Gpu) -> dict[bool, GpuPlan]:
    """The plans for few rows (True) and for many, as far as M can be either. They read B in the same form."""
    cases = (True, False) if matmul.m is None else (matmul.m <= FEW_ROWS,)
    return {few: _as_loaded(make_plan(matmul, gpu.units, few), gpu, few) for few in cases}


def _as_loaded(plan: GpuPlan, gpu: Gpu, few_rows: bool) -> GpuPlan:
    if plan.unit is None:
        return plan
    if few_rows and plan.decoded:
        unit = next(unit for unit in gpu.units if unit.elements == plan.unit.elements and not unit.exclusive)
        return replace(plan, unit=unit, streams=True)
    # TMA brings swizzled scales to the unit as they are. A plain row of them is too short for it.
    layout = SWIZZLE_32_4_4 if gpu.has_tma and plan.unit.scale else PLAIN
    return replace(plan, tma=gpu.has_tma and not few_rows, scale_layout=layout)


def make_plan(matmul: Matmul, units: Sequence[Unit], few_rows: bool) -> GpuPlan:
    """The first unit that takes the operands' bytes, or else the first whose type holds them exactly."""
    plans = [GpuPlan(matmul, unit, None) for unit in units if _takes_bytes(unit, matmul)]
    if few_rows and not matmul.b.constant:  # recoding B on each call would take longer than the matmul
        plans = [plan for plan in plans if not plan.recodes(matmul.b)]
    plans += [GpuPlan(matmul, unit, unit.elements[0]) for unit in units if _takes_decoded(unit, matmul)]
    return next(filter(_suits_blocks, plans), GpuPlan(matmul, None, F32))


def _suits_blocks(plan: GpuPlan) -> bool:
    """A block must be whole instructions if its sum is scaled, and else whole words."""
    instruction = 128 if plan.decoded is None else 32 if plan.matmul.b.element.group > 1 else 16
    return plan.summed_block % instruction == 0 and (plan.block or 0) % 8 == 0


def _blocks(matmul: Matmul) -> list[int]:
    return [side.scale.block_k for side in (matmul.a, matmul.b) if side.scale and side.scale.block_k]


def _takes_bytes(unit: Unit, matmul: Matmul) -> bool:
    sides = (matmul.a, matmul.b)
    taken = {x.element if x.element in unit.elements else fnuz.TWINS.get(x.element) for x in sides}
    if not all(element in unit.elements and element.low_precision for element in taken):
        return False
    if len(taken) > 1 and not unit.mixed:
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

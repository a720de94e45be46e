"""PyTorch's scaling recipes, and the pairs of them that `aten._scaled_mm_v2` takes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from scaledmm.formats.dtypes import E2M1, E4M3, E8M0, F32, FP8, I8, DType
from scaledmm.formats.layouts import K_FIRST, LAYOUTS, PLAIN, Layout
from scaledmm.formats.operands import Operand, Scale

# PyTorch's SwizzleType. A swizzle without a row in LAYOUTS verifies, and is then refused.
SWIZZLES = {0: "NO_SWIZZLE", 1: "SWIZZLE_32_4_4", 2: "SWIZZLE_32_8", 3: "SWIZZLE_MN_K4", 4: "SWIZZLE_128"}
SWIZZLE_LAYOUTS = {layout.swizzle: layout for layout in LAYOUTS.values() if layout.swizzle is not None}


@dataclass(frozen=True)
class ScalingType:
    """One value of PyTorch's ScalingType: how one tensor of scales covers one operand."""

    number: int
    name: str
    scale: Scale
    swizzles: tuple[int, ...] = ()  # those that a call may choose from; none if the layout is fixed

    def laid_out(self, swizzle: int | None) -> Scale | None:
        """None if the scaling needs a swizzle and this one names no layout of it."""
        if not self.swizzles:
            return self.scale
        if swizzle is None or swizzle not in self.swizzles or swizzle not in SWIZZLE_LAYOUTS:
            return None
        return replace(self.scale, layout=SWIZZLE_LAYOUTS[swizzle])


TENSOR_WISE = ScalingType(0, "TensorWise", Scale(F32, None, None))
ROW_WISE = ScalingType(1, "RowWise", Scale(F32, 1, None))
BLOCK_1X16 = ScalingType(2, "BlockWise1x16", Scale(E4M3, 1, 16), swizzles=(0, 1, 4))
BLOCK_1X32 = ScalingType(3, "BlockWise1x32", Scale(E8M0, 1, 32), swizzles=(0, 1, 2, 3, 4))
BLOCK_1X128 = ScalingType(4, "BlockWise1x128", Scale(F32, 1, 128))
BLOCK_128X128 = ScalingType(5, "BlockWise128x128", Scale(F32, 128, 128, K_FIRST))

MX_SCALE = BLOCK_1X32.scale
SCALINGS = {s.number: s for s in (TENSOR_WISE, ROW_WISE, BLOCK_1X16, BLOCK_1X32, BLOCK_1X128, BLOCK_128X128)}


@dataclass(frozen=True)
class Recipe:
    """A pair of recipe lists. A second entry is a global scale over the first."""

    a: tuple[ScalingType, ...]
    b: tuple[ScalingType, ...]
    elements: tuple[DType, ...]

    def operands(self, a: DType, b: DType, layout: Layout | None = None) -> tuple[Operand, Operand]:
        """The operands of these element types. `layout` is for the recipes that have a choice of it."""
        return _operand(a, self.a, layout), _operand(b, self.b, layout)


def _operand(element: DType, levels: tuple[ScalingType, ...], layout: Layout | None) -> Operand:
    scale = replace(levels[0].scale, layout=layout) if layout and levels[0].swizzles else levels[0].scale
    return Operand(element, scale, global_scale=len(levels) > 1)


FP4 = (E2M1,)
RECIPES = (
    Recipe((TENSOR_WISE,), (TENSOR_WISE,), FP8),
    Recipe((ROW_WISE,), (ROW_WISE,), FP8),
    Recipe((BLOCK_1X32,), (BLOCK_1X32,), FP8 + FP4),
    Recipe((BLOCK_1X16,), (BLOCK_1X16,), FP4),
    Recipe((BLOCK_1X16, TENSOR_WISE), (BLOCK_1X16, TENSOR_WISE), FP4),
    Recipe((BLOCK_1X128,), (BLOCK_1X128,), FP8),
    Recipe((BLOCK_1X128,), (BLOCK_128X128,), FP8),
    Recipe((BLOCK_128X128,), (BLOCK_1X128,), FP8),
)

UNQUANTISED = "unquantised"


def pair_name(a: Operand, b: Operand) -> str:
    if a.scale is None:
        return UNQUANTISED if b.scale is None else f"{_format_name(b)} weight-only"
    formats = "/".join(dict.fromkeys(map(_format_name, (a, b))))
    return f"{formats} two-level" if a.global_scale or b.global_scale else formats


def layout_name(a: Operand, b: Operand) -> str:
    return "/".join(dict.fromkeys(operand.scale.layout.name for operand in (a, b) if operand.scale))


def _format_name(operand: Operand) -> str:
    scale = operand.scale
    if scale is None:
        return operand.element.name
    if operand.element == I8:
        return I8.name
    if replace(scale, layout=PLAIN) == MX_SCALE:
        return f"MX{operand.element.family or operand.element.name}"
    if replace(scale, layout=PLAIN) == BLOCK_1X16.scale and operand.element == E2M1:
        return "NVFP4"
    if scale.block_k is None and scale.block_rows in (None, 1):
        return (TENSOR_WISE if scale.block_rows is None else ROW_WISE).name
    return f"{scale.block_rows}x{scale.block_k or 'K'}"

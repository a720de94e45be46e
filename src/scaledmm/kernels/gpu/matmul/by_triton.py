"""The matmul that Triton compiles: for many rows, and for few where the unit takes the operands' bytes."""

from __future__ import annotations

from dataclasses import replace

from scaledmm.core.tuning import Tile
from scaledmm.formats import dtypes
from scaledmm.formats.layouts import PLAIN, ceil_div
from scaledmm.formats.operands import Operand
from scaledmm.ir.values import Value
from scaledmm.kernels.gpu import elements, grids, triton
from scaledmm.kernels.gpu.matmul import operands
from scaledmm.kernels.gpu.matmul.operands import DeviceOperand
from scaledmm.kernels.gpu.matmul.plan import GpuPlan, ScalePlacement
from scaledmm.kernels.gpu.matmul.product import Product
from scaledmm.kernels.kernel import Rows
from scaledmm.ops.matmul import Role
from scaledmm.targets.gpu import Gpu

_PAIRS = ("cuda", dtypes.BF16)  # where one instruction multiplies two values


def build(product: Product, last_resort: bool) -> Value:
    """With few rows B becomes X, to fill the unit's long side. A decoded B does too, since X may stay in registers."""
    plan, tile, arguments, (m, n) = product.plan, product.tile, product.arguments, product.sizes
    gpu, matmul, transposed = product.gpu, plan.matmul, product.rows is not Rows.MANY or plan.decodes
    step, specialised = plan.step(tile.depth), _specialised(plan, gpu, tile)
    steps_each = (steps := plan.padded_k // step) // product.splits(steps)
    splits = ceil_div(steps, steps_each)
    finishes = splits == 1 and matmul.result in dtypes.HIGH_PRECISION
    scales = finishes or plan.leads_with_scale
    sides = (product.a, product.b) if scales else (_unscaled(plan, product.a), _unscaled(plan, product.b))
    names, extras = "yx" if transposed else "xy", arguments if scales else {}
    a = pointers(plan, names[0], sides[0], extras.get(Role.A_GLOBAL))
    b = pointers(plan, names[1], sides[1], extras.get(Role.B_GLOBAL))
    if matmul.bias and finishes:
        b[f"{names[1]}_bias"] = triton.Input(arguments[Role.BIAS], matmul.bias)
    order = slice(None, None, -1 if transposed else 1)
    (x_rows, x_name), (y_rows, y_name) = [(m, "M"), (n, "N")][order]
    pairs = ("bfloat16" if (gpu.backend, plan.decoded) == _PAIRS else "float16") if plan.interleaved else None
    blocks = grids.blocks(x_rows, tile.x, x_name) * grids.blocks(y_rows, tile.y, y_name)
    (result,) = triton.launch(
        "many_rows" if product.rows is Rows.MANY else "few_rows",
        triton.Source("matmul", "plain_matmul"),
        gpu,
        inputs=b | a if transposed else a | b,
        outputs={
            "out": triton.Output([m, n], matmul.result) if finishes else triton.Output([splits, m, n], dtypes.F32)
        },
        integers={"x_rows": x_rows, "y_rows": y_rows},
        constants={"SPLIT_K": steps_each * step, "PLAN": constants(plan, gpu, tile, *sides, transposed, pairs)},
        grid=[blocks.at_most(gpu.multiprocessors) if plan.tma else blocks, grids.blocks(splits)],
        warps=tile.warps,
        stages=tile.stages,
        tma=plan.tma,
        specialised=specialised is not None,
        last_resort=last_resort,
    )
    return result if finishes else product.from_partial_sums(result, scaled=scales)


def _unscaled(plan: GpuPlan, side: DeviceOperand) -> DeviceOperand:
    """Without a scale that multiplies the finished sum."""
    if plan.scaling(side.operand) is not ScalePlacement.RESULT:
        return side
    return DeviceOperand(replace(side.operand, scale=None), side.elements, None)


def pointers(plan: GpuPlan, name: str, side: DeviceOperand, global_scale: Value | None) -> dict[str, triton.Input]:
    def given(tensor: Value, dtype: dtypes.DType) -> triton.Input:
        return triton.Input(tensor, dtypes.U8 if plan.decoded and dtype.low_precision else dtype)

    found = {name: given(side.elements, side.operand.element)}
    if side.scales is not None and side.operand.scale:
        found[f"{name}_scale"] = given(side.scales, side.operand.scale.dtype)
    if global_scale is not None:
        found[f"{name}_global"] = triton.Input(global_scale, dtypes.F32)
    return found


def constants(
    plan: GpuPlan, gpu: Gpu, tile: Tile, a: DeviceOperand, b: DeviceOperand, transposed: bool, pairs: str | None = None
) -> dict[str, object]:
    """The kernels' PLAN. If A is interleaved, B is decoded in the same order, as `pairs` of that 16-bit type."""
    step, specialised = plan.step(tile.depth), _specialised(plan, gpu, tile)

    def side(operand: Operand, rows: int, shift: float, leads: bool = False, pairs: str | None = None) -> object:
        scale = operand.scale
        return {
            "element": elements.fields(operand.element),
            "bits": operand.element.bits,
            "scale": scale and elements.fields(scale.dtype),
            "scaling": "SINGLE" if scale and operands.is_single(scale) else plan.scaling(operand).name,
            "one_scale": bool(scale and scale.block_rows and scale.block_rows % rows == 0),  # for all of a tile's rows
            "shift": shift,
            "leads": leads,
            "pairs": pairs,
            "tile": rows,
            "tma": _loads_by_tma(plan, operand, step),
        }

    a_rows, b_rows = (tile.y, tile.x) if transposed else (tile.x, tile.y)
    sides = side(a.operand, a_rows, 1 / plan.shift), side(b.operand, b_rows, plan.shift, plan.leads_with_scale, pairs)
    return {
        **dict(zip("yx" if transposed else "xy", sides, strict=True)),
        "transposed": transposed,
        "k": plan.padded_k,
        "block": plan.block,
        "decoded": plan.decoded.name if plan.decoded and plan.decodes else None,
        "sums_blocks": plan.sums_blocks,
        "scales_by_halves": plan.e8m0_sides(ScalePlacement.BLOCK_SUMS) == 2,
        "swizzled": plan.scale_layout != PLAIN,
        "gain": plan.gain,
        "promotes": plan.promotes,
        "tile_k": step,
        "persistent": plan.tma,
        "specialised": specialised,
        # Whether the loops over tiles and over K become one. Hopper's warp specialisation cannot take that.
        "flatten": plan.tma and not plan.decodes and not (specialised and gpu.family == "wgmma"),
        "one_sum": tile.y > 128 and plan.scale_layout != PLAIN,  # two such would leave no tensor memory for scales
        "by_halves": plan.tma and gpu.family == "tcgen05.mma" and tile.y >= 128,  # finished so, to spare registers
    }


def _loads_by_tma(plan: GpuPlan, operand: Operand, step: int) -> bool:
    bits = operand.element.value_bits
    return plan.tma and bits != 6 and step * bits >= 128  # a box's row is a power of two, from 16 bytes on


def _specialised(plan: GpuPlan, gpu: Gpu, tile: Tile) -> str | None:
    """The loop, if any, in which some warps only load while others multiply: that over `tiles` or over K's `steps`."""
    if plan.tma and gpu.family == "tcgen05.mma":
        if not plan.decodes:
            return "tiles"
        # Triton gives the warps that multiply any tile that TMA does not load. They then overwrite it in tensor memory
        # while the unit still reads it.
        by_tma = all(_loads_by_tma(plan, side, plan.step(tile.depth)) for side in (plan.matmul.a, plan.matmul.b))
        return "steps" if by_tma and not plan.sums_blocks else None
    # On Hopper Triton makes three groups of a tile's four warps, and cannot share a decoder between two of them.
    return "tiles" if plan.tma and gpu.family == "wgmma" and tile.warps == 4 and not plan.decodes else None

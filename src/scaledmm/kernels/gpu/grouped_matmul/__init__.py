"""Grouped matmuls on CUDA and ROCm: one launch of Triton's kernel, whose blocks read the offsets themselves."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from scaledmm.core.dtypes import F32, I32, U8, DType
from scaledmm.core.layouts import ceil_div
from scaledmm.ir import control, tensors
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value, as_value
from scaledmm.kernels.gpu import operands, tiles, triton, triton_matmul
from scaledmm.kernels.gpu.grouped_matmul import stacking
from scaledmm.kernels.gpu.labels import sum_error
from scaledmm.kernels.gpu.operands import DeviceOperand
from scaledmm.kernels.gpu.plan import GpuPlan, make_plans
from scaledmm.kernels.kernel import Kernel, NoKernel, Packing
from scaledmm.ops.grouped_matmul import OFFSETS, GroupedMatmul, GroupedRole
from scaledmm.ops.matmul import Role
from scaledmm.targets import Target
from scaledmm.targets.gpu import BY_NAME, Gpu

_FEW_ROWS = 32  # for each group, on average: up to here, a tile of many rows would be mostly padding
_DECODING_TILES = {True: tiles.Tile(64, 16, 64, 4, 3), False: tiles.Tile(128, 64, 64, 4, 2)}


def select(grouped: GroupedMatmul, target: Target) -> Kernel | NoKernel:
    gpu, matmul = BY_NAME[target.name], grouped.matmul
    if not triton.is_installed():
        return NoKernel(f"it needs Triton: install scaledmm[{gpu.backend}]")
    if matmul.n is None:
        return NoKernel("N is dynamic")
    if not all(side.element.encoding for side in (matmul.a, matmul.b)):
        return NoKernel("GPU kernels do not take int8")
    units = tuple(replace(unit, triton=True) for unit in gpu.units if not unit.unpacks)
    plan = make_plans(stacking.stacked(grouped), units)[False]
    name = f"{plan.unit.name} by Triton" if plan.unit and not plan.decoded else f"decoded to {plan.decoded} by Triton"
    name += " (quantised in a pass of its own)" * bool(matmul.a.quantiser)
    packing = operands.packing(plan)
    build = functools.partial(_build, grouped, plan, gpu)
    return Kernel(name, build, packing and _of_stack(packing), sum_error=sum_error([plan]))


def _of_stack(packing: Packing) -> Packing:
    return replace(packing, pack=lambda elements, scales: packing.pack(elements.reshape(-1, elements.shape[2]), scales))


def _build(
    grouped: GroupedMatmul, plan: GpuPlan, gpu: Gpu, symbol: str, arguments: Mapping[GroupedRole, Value]
) -> list[Value]:
    m, n = tensors.dim(arguments[Role.A], 0), grouped.matmul.n or 0
    result, few_rows = tensor((arguments[Role.A].type.shape[0], n), grouped.matmul.result), _FEW_ROWS * grouped.groups

    def multiply() -> list[Value]:
        sides = stacking.arrange_a(grouped, plan, arguments), stacking.arrange_b(plan, arguments)
        few, many = (functools.partial(_launch, grouped, plan, gpu, symbol, arguments, sides, x) for x in (True, False))
        if isinstance(m, int):
            return few() if m <= few_rows else many()
        return [tensors.known_as(control.when(m <= few_rows, few, many, [result])[0], [m, n])]

    if isinstance(m, int):
        return multiply()
    # Drivers refuse to launch an empty grid.
    (product,) = control.when(m > 0, multiply, lambda: [tensors.empty([m, n], result.element)], [result])
    return [tensors.known_as(product, [m, n])]


def _launch(
    grouped: GroupedMatmul,
    plan: GpuPlan,
    gpu: Gpu,
    symbol: str,
    arguments: Mapping[GroupedRole, Value],
    sides: tuple[DeviceOperand, DeviceOperand],
    few_rows: bool,
) -> list[Value]:
    (a, b), tile = sides, _tile(plan, gpu, few_rows)
    m, n, bias = tensors.dim(arguments[Role.A], 0), grouped.matmul.n or 0, grouped.matmul.bias
    inputs = triton_matmul.pointers("a", a, arguments.get(Role.A_GLOBAL))
    inputs |= triton_matmul.pointers("b", b, arguments.get(Role.B_GLOBAL))
    if plan.decoded:
        inputs = {name: replace(each, dtype=U8) if each.dtype.low_precision else each for name, each in inputs.items()}
    inputs |= {"bias": triton.Input(arguments[Role.BIAS], bias)} if bias else {}
    x, y = (b, a) if few_rows else (a, b)
    constants = triton_matmul.constants(plan, tile, x, y) | {"TRANSPOSED": few_rows, "GROUPS": grouped.groups, "N": n}
    constants |= _row_lengths("A", a) | _row_lengths("B", b)
    if plan.decoded:
        constants |= _formats("X", x) | _formats("Y", y) | {"DECODED": plan.decoded.name, "TILE_K": tile.k_bytes}
    tile_m, tile_n = (tile.y, tile.x) if few_rows else (tile.x, tile.y)
    tasks = as_value(m // tile_m + grouped.groups + 1).min(m)
    return triton.launch(
        f"{symbol}_{'few' if few_rows else 'many'}_rows",
        triton.Source("grouped_matmul", "grouped_matmul"),
        gpu,
        inputs=inputs | {"offsets": triton.Input(arguments[OFFSETS], I32)},
        outputs={"out": triton.Output([m, n], grouped.matmul.result)},
        integers={"m": m},
        constants=constants,
        grid=[ceil_div(n, tile_n), tasks],
        warps=tile.warps,
        stages=tile.stages,
    )


def _tile(plan: GpuPlan, gpu: Gpu, few_rows: bool) -> tiles.Tile:
    """A decoding tile's depth counts values."""
    if plan.decoded is None:
        return tiles.choices(plan, gpu, few_rows)[0]
    tile = _DECODING_TILES[few_rows]
    depth = min(16 if plan.decoded == F32 else tile.k_bytes, plan.block if plan.sums_blocks and plan.block else 64)
    return replace(tile, x=64 if plan.sums_blocks else tile.x, k_bytes=depth)


def _row_lengths(name: str, side: DeviceOperand) -> dict[str, object]:
    scales = None if side.scales is None else side.scales.type.shape[1]
    return {f"{name}_WIDTH": side.elements.type.shape[1], f"{name}_SCALES": scales}


def _formats(name: str, side: DeviceOperand) -> dict[str, object]:
    def of(dtype: DType | None) -> str | None:
        return dtype.name if dtype and dtype.low_precision else None

    scale = side.operand.scale
    return {f"{name}_FORMAT": of(side.operand.element), f"{name}_SCALE_FORMAT": of(scale.dtype if scale else None)}

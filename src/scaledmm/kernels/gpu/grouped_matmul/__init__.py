"""Grouped matmuls on CUDA and ROCm: one launch of Triton's kernel, whose blocks read the offsets themselves."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from scaledmm.core.tuning import Tile
from scaledmm.formats.dtypes import F32, I32
from scaledmm.ir import tensors
from scaledmm.ir.values import Value, as_value
from scaledmm.kernels.gpu import grids, triton
from scaledmm.kernels.gpu.grouped_matmul import stacking
from scaledmm.kernels.gpu.matmul import by_triton, operands, tiles
from scaledmm.kernels.gpu.matmul.labels import recoding, remark, sum_error
from scaledmm.kernels.gpu.matmul.operands import DeviceOperand
from scaledmm.kernels.gpu.matmul.plan import GpuPlan, make_plan, refusal
from scaledmm.kernels.kernel import Inline, Kernel, NoKernel, Packing, Rows, Site
from scaledmm.ops.grouped_matmul import OFFSETS, GroupedMatmul, GroupedRole
from scaledmm.ops.matmul import Role
from scaledmm.targets import Target
from scaledmm.targets.gpu import BY_NAME, Gpu

_FEW_ROWS = 32  # for each group, on average: up to here, a tile of many rows would be mostly padding
_DECODING_TILES = {True: Tile(64, 16, 64, 4, 3), False: Tile(128, 64, 64, 4, 2)}


def select(grouped: GroupedMatmul, target: Target) -> Kernel | NoKernel:
    gpu, matmul = BY_NAME[target.name], grouped.matmul
    if refused := triton.refusal(gpu) or refusal(matmul):
        return refused
    if matmul.n is None:
        return NoKernel("N is dynamic")
    cases = (True, False) if matmul.m is None else (matmul.m <= _FEW_ROWS * grouped.groups,)
    plans = {few: make_plan(stacking.stacked(grouped), gpu.units, few) for few in cases}
    name = " for few rows, then ".join(dict.fromkeys(map(_name, plans.values())))
    name += " (quantised in a pass of its own)" * bool(matmul.a.quantiser) + remark(matmul)
    packing = operands.packing(plans[cases[0]])
    build = Inline(functools.partial(_build, grouped, plans, gpu))
    return Kernel(name, build, packing and _of_stack(packing), sum_error=sum_error(plans.values()), wide_indices=True)


def _name(plan: GpuPlan) -> str:
    if plan.unit and not plan.decoded:
        return f"{plan.unit.name} by Triton{recoding(plan)}"
    return f"decoded to {plan.decoded} by Triton"


def _of_stack(packing: Packing) -> Packing:
    return replace(packing, pack=lambda elements, scales: packing.pack(elements.reshape(-1, elements.shape[2]), scales))


def _build(
    grouped: GroupedMatmul, plans: dict[bool, GpuPlan], gpu: Gpu, site: Site, arguments: Mapping[GroupedRole, Value]
) -> list[Value]:
    few_rows = next(iter(plans)) if len(plans) == 1 else site.rows is not Rows.MANY
    plan, bias = plans[few_rows], grouped.matmul.bias
    a, b = stacking.arrange_a(grouped, plan, arguments), stacking.arrange_b(plan, arguments)
    inputs = by_triton.pointers(plan, "a", a, arguments.get(Role.A_GLOBAL))
    inputs |= by_triton.pointers(plan, "b", b, arguments.get(Role.B_GLOBAL))
    inputs |= {"bias": triton.Input(arguments[Role.BIAS], bias)} if bias else {}
    inputs["offsets"] = triton.Input(arguments[OFFSETS], I32)
    launch = functools.partial(_launch, grouped, plan, gpu, inputs, (a, b), few_rows)
    return triton.first_that_fits(_tiles(plan, gpu, few_rows), launch)


def _launch(
    grouped: GroupedMatmul,
    plan: GpuPlan,
    gpu: Gpu,
    inputs: dict[str, triton.Input],
    sides: tuple[DeviceOperand, DeviceOperand],
    few_rows: bool,
    tile: Tile,
    last_resort: bool,
) -> list[Value]:
    (a, b), m, n = sides, tensors.dim(inputs["a"].tensor, 0), grouped.matmul.n or 0
    constants = {"GROUPS": grouped.groups, "N": n, "PLAN": by_triton.constants(plan, gpu, tile, a, b, few_rows)}
    constants |= _row_lengths("A", a) | _row_lengths("B", b)
    tile_m, tile_n = (tile.y, tile.x) if few_rows else (tile.x, tile.y)
    most = m // tile_m + grouped.groups + 1
    tasks = grids.blocks(min(most, m) if isinstance(m, int) else as_value(most).min(m), 1, "tasks")
    return triton.launch(
        "grouped_few_rows" if few_rows else "grouped_many_rows",
        triton.Source("grouped_matmul", "grouped_matmul"),
        gpu,
        inputs=inputs,
        outputs={"out": triton.Output([m, n], grouped.matmul.result)},
        integers={"m": m},
        constants=constants,
        grid=[grids.blocks(n, tile_n), tasks],
        warps=tile.warps,
        stages=tile.stages,
        last_resort=last_resort,
    )


def _tiles(plan: GpuPlan, gpu: Gpu, few_rows: bool) -> list[Tile]:
    if not plan.decodes:
        return tiles.choices(plan, gpu, few_rows)
    tile = _DECODING_TILES[few_rows]
    depth = min(16 if plan.decoded == F32 else tile.depth, plan.summed_block)
    first = replace(tile, x=64 if plan.sums_blocks else tile.x, depth=depth)
    return [first, replace(first, x=64, depth=min(depth, 32))]


def _row_lengths(name: str, side: DeviceOperand) -> dict[str, object]:
    scales = None if side.scales is None else side.scales.type.shape[1]
    return {f"{name}_WIDTH": side.elements.type.shape[1], f"{name}_SCALES": scales}

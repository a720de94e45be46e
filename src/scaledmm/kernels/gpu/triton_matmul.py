"""The matmul that Triton compiles, for instructions that IREE does not reach or gets wrong."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.core import dtypes
from scaledmm.core.layouts import ceil_div
from scaledmm.ir import tensors
from scaledmm.ir.values import Value, as_value
from scaledmm.kernels import codecs
from scaledmm.kernels.gpu import operands, tiles, triton
from scaledmm.kernels.gpu.operands import DeviceOperand, storage
from scaledmm.kernels.gpu.plan import PROMOTE_EVERY, GpuPlan
from scaledmm.ops.matmul import Role
from scaledmm.targets.gpu import Gpu

_FORMATS = {dtypes.E4M3: "e4m3", dtypes.E5M2: "e5m2", dtypes.E2M1: "e2m1"}  # for a unit that applies scales


def build(plan: GpuPlan, gpu: Gpu, symbol: str, arguments: Mapping[Role, Value], few_rows: bool) -> Value:
    matmul, tile = plan.matmul, tiles.chosen(plan, gpu, few_rows)
    m, n = operands.result_sizes(matmul, arguments)
    a = operands.arrange(plan, matmul.a, arguments[Role.A], arguments.get(Role.A_SCALE), None)
    b = operands.arrange_b(plan, arguments, None)
    a_name, b_name = "yx" if few_rows else "xy"
    sides = pointers(a_name, a, arguments.get(Role.A_GLOBAL)), pointers(b_name, b, arguments.get(Role.B_GLOBAL))
    if matmul.bias:
        sides[1][f"{b_name}_bias"] = triton.Input(arguments[Role.BIAS], matmul.bias)
    x_rows, y_rows = (n, m) if few_rows else (m, n)
    result = matmul.result if matmul.result in dtypes.HIGH_PRECISION else dtypes.F32
    (product,) = triton.launch(
        f"{symbol}_{'few' if few_rows else 'many'}_rows",
        triton.Source("matmul", "matmul"),
        gpu,
        inputs=sides[1] | sides[0] if few_rows else sides[0] | sides[1],
        outputs={"out": triton.Output([m, n], result)},
        integers={"x_rows": x_rows, "y_rows": y_rows},
        constants=constants(plan, tile, *((b, a) if few_rows else (a, b))) | {"TRANSPOSED": few_rows},
        grid=[ceil_div(as_value(x_rows), tile.x) * ceil_div(as_value(y_rows), tile.y)],
        warps=tile.warps,
        stages=tile.stages,
    )
    if result == matmul.result:
        return product
    return tensors.elementwise([product], storage(matmul.result), lambda value: codecs.encode(value, matmul.result))


def pointers(name: str, side: DeviceOperand, global_scale: Value | None) -> dict[str, triton.Input]:
    found = {name: triton.Input(side.elements, side.operand.element)}
    if side.scales is not None and side.operand.scale:
        found[f"{name}_scale"] = triton.Input(side.scales, side.operand.scale.dtype)
    if global_scale is not None:
        found[f"{name}_global"] = triton.Input(global_scale, dtypes.F32)
    return found


def constants(plan: GpuPlan, tile: tiles.Tile, x: DeviceOperand, y: DeviceOperand) -> dict[str, object]:
    def scaling(side: DeviceOperand) -> str:
        scale = side.operand.scale
        if plan.unit and plan.unit.unpacks:
            return "ELEMENTS"
        return "SINGLE" if scale and operands.is_single(scale) else plan.scaling(side.operand).name

    element = x.operand.element
    return {
        "K": plan.padded_k,
        "BLOCK": plan.block,
        "FORMAT": _FORMATS.get(element),
        "PER_BYTE": element.per_byte,
        "X_SCALING": scaling(x),
        "Y_SCALING": scaling(y),
        "PROMOTE": PROMOTE_EVERY if plan.promotes else None,
        "TILE_X": tile.x,
        "TILE_Y": tile.y,
        "TILE_K": tile.k_bytes * element.per_byte,
    }

"""Kernels that Triton compiles, for instructions that IREE does not reach. Their PTX is embedded in the module."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence

from scaledmm.core import dtypes
from scaledmm.core.layouts import ceil_div
from scaledmm.ir import control, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I32, INDEX, Type
from scaledmm.ir.values import Value, as_value, create, emit, scalar_attribute, segments
from scaledmm.kernels import codecs
from scaledmm.kernels.gpu import operands, ptx, tiles
from scaledmm.kernels.gpu.operands import DeviceOperand, storage
from scaledmm.kernels.gpu.plan import PROMOTE_EVERY, GpuPlan
from scaledmm.ops.matmul import Role
from scaledmm.targets.gpu import Gpu

Pointer = tuple[Value, dtypes.DType]
_VARIANT = "ptx"
_ALIGNMENT = 16  # the widest access, in bytes
_TRITON_TYPES = {
    dtypes.F32: "fp32",
    dtypes.BF16: "bf16",
    dtypes.F16: "fp16",
    dtypes.E4M3: "fp8e4nv",
    dtypes.E5M2: "fp8e5",
    dtypes.E8M0: "u8",
    dtypes.E2M1: "u8",
}
_FORMATS = {dtypes.E4M3: "e4m3", dtypes.E5M2: "e5m2", dtypes.E2M1: "e2m1"}


def build(plan: GpuPlan, gpu: Gpu, symbol: str, arguments: Mapping[Role, Value], few_rows: bool) -> Value:
    matmul, tile = plan.matmul, tiles.choices(plan, gpu, few_rows)[0]
    m, n = operands.result_sizes(matmul, arguments)
    a = operands.arrange(plan, matmul.a, arguments[Role.A], arguments.get(Role.A_SCALE), None)
    b = operands.arrange_b(plan, arguments, None)
    a_name, b_name = "yx" if few_rows else "xy"
    pointers = _pointers(a_name, a, arguments.get(Role.A_GLOBAL)), _pointers(b_name, b, arguments.get(Role.B_GLOBAL))
    if matmul.bias:
        pointers[1][f"{b_name}_bias"] = arguments[Role.BIAS], matmul.bias
    inputs = pointers[1] | pointers[0] if few_rows else pointers[0] | pointers[1]
    rows = {"x_rows": n, "y_rows": m} if few_rows else {"x_rows": m, "y_rows": n}
    result = matmul.result if matmul.result in dtypes.HIGH_PRECISION else dtypes.F32

    types = {name: dtype for name, (_, dtype) in inputs.items()} | {"out": result}
    divisors = {name: _alignment(value) for name, (value, _) in inputs.items()}
    constants = _constants(plan, tile, *((b, a) if few_rows else (a, b))) | {"TRANSPOSED": few_rows}
    spec = {
        "capability": int(gpu.arch.removeprefix("sm_")),
        "parameters": {name: f"*{_TRITON_TYPES[dtype]}" for name, dtype in types.items()} | dict.fromkeys(rows, "i32"),
        "divisors": divisors | {"out": _ALIGNMENT, f"{b_name}_rows": math.gcd(matmul.n or 1, _ALIGNMENT)},
        "constants": constants,
        "warps": tile.warps,
        "stages": tile.stages,
    }
    name = f"{symbol}_{'few' if few_rows else 'many'}_rows"
    _define(name, ptx.compile_kernel(json.dumps(spec)), len(inputs), len(rows))
    blocks = ceil_div(as_value(rows["x_rows"]), tile.x) * ceil_div(as_value(rows["y_rows"]), tile.y)
    integers = [as_value(size).to(I32) for size in rows.values()]
    product = _launch(name, blocks, [*integers, *(value for value, _ in inputs.values())], [m, n], storage(result))
    if result == matmul.result:
        return product
    return tensors.elementwise([product], storage(matmul.result), lambda value: codecs.encode(value, matmul.result))


def _pointers(name: str, side: DeviceOperand, global_scale: Value | None) -> dict[str, Pointer]:
    found = {name: (side.elements, side.operand.element)}
    if side.scales is not None and side.operand.scale:
        found[f"{name}_scale"] = side.scales, side.operand.scale.dtype
    if global_scale is not None:
        found[f"{name}_global"] = global_scale, dtypes.F32
    return found


def _alignment(tensor: Value) -> int:
    """IREE passes a slice of rows where it lies, so a tensor is only as aligned as its rows."""
    row = math.prod(size or 1 for size in tensor.type.shape[1:]) * tensor.type.bits // 8
    return math.gcd(row, _ALIGNMENT)


def _constants(plan: GpuPlan, tile: tiles.Tile, x: DeviceOperand, y: DeviceOperand) -> dict[str, object]:
    def scaling(side: DeviceOperand) -> str:
        scale = side.operand.scale
        if plan.unit and plan.unit.unpacks:
            return "ELEMENTS"
        return "SINGLE" if scale and operands.is_single(scale) else plan.scaling(side.operand).name

    element = x.operand.element
    return {
        "K": plan.padded_k,
        "BLOCK": plan.block,
        "FORMAT": _FORMATS[element],
        "PER_BYTE": element.per_byte,
        "X_SCALING": scaling(x),
        "Y_SCALING": scaling(y),
        "PROMOTE": PROMOTE_EVERY if plan.promotes else None,
        "TILE_X": tile.x,
        "TILE_Y": tile.y,
        "TILE_K": tile.k_bytes * element.per_byte,
    }


def _define(name: str, kernel: ptx.Compiled, inputs: int, integers: int) -> None:
    """An executable whose one workload is the number of blocks."""
    bindings = ["#hal.pipeline.binding<storage_buffer, ReadOnly>"] * inputs + ["#hal.pipeline.binding<storage_buffer>"]
    layout = f"#hal.pipeline.layout<constants = {integers}, bindings = [{', '.join(bindings)}]>"
    code = f'#hal.executable.object<{{path = "{name}.ptx", data = {mlir.StringAttr.get(kernel.ptx)}}}>'

    def export() -> None:
        operation = create(
            "hal.executable.export",
            regions=2,
            sym_name=ptx.ENTRY,
            ordinal=scalar_attribute(0, INDEX),
            layout=mlir.Attribute.parse(layout),
            workgroup_size=[scalar_attribute(size, INDEX) for size in (kernel.threads, 1, 1)],
            workgroup_local_memory=scalar_attribute(kernel.shared_bytes, INDEX),
        )
        types = [mlir.Type.parse("!hal.device"), INDEX]
        control.fill_region(operation.regions[0], types, lambda _, x: [x, as_value(1), as_value(1)], "hal.return")

    def variant() -> None:
        target = mlir.Attribute.parse('#hal.executable.target<"cuda", "cuda-nvptx-fb">')
        objects = [mlir.Attribute.parse(code)]
        operation = create("hal.executable.variant", regions=1, sym_name=_VARIANT, target=target, objects=objects)
        control.fill_region(operation.regions[0], [], export, "hal.executable.variant_end")

    with control.at_module_level():
        executable = create("hal.executable", regions=1, sym_name=name, sym_visibility="private")
    control.fill_region(executable.regions[0], [], variant, "hal.executable_end")


def _launch(name: str, blocks: Value, arguments: Sequence[Value], shape: Sequence[Size], element: Type) -> Value:
    sizes = [size for value in arguments for size in tensors.dynamic(tensors.sizes(value))]
    result_sizes = tensors.dynamic(shape)
    return emit(
        "flow.dispatch",
        [blocks, *arguments, *sizes, *result_sizes],
        tensors.shaped(shape, element),
        entry_points=[mlir.SymbolRefAttr.get([name, _VARIANT, ptx.ENTRY])],
        operandSegmentSizes=segments(1, len(arguments), len(sizes), len(result_sizes)),
    )

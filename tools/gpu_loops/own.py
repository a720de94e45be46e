"""scaledmm's kernels for many rows, built from their descriptions just as a compile builds them."""

from dataclasses import replace

import loops

from scaledmm.formats import recipes
from scaledmm.formats.dtypes import BF16, E2M1, E4M3, F16, U8
from scaledmm.formats.operands import Operand
from scaledmm.ir import control
from scaledmm.ir.bindings import mlir, new_context
from scaledmm.ir.program import Program
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.kernels.gpu import attention, matmul
from scaledmm.kernels.kernel import NoKernel, Rows, Site
from scaledmm.ops.attention import Attention
from scaledmm.ops.description import Argument
from scaledmm.ops.matmul import Matmul, Role
from scaledmm.targets.gpu import Gpu

SIZE, HEAD_DIM = 8192, 128
_ROWS, _NVFP4 = Operand(E4M3, recipes.ROW_WISE.scale), Operand(E2M1, recipes.BLOCK_1X16.scale)
_HEADS = 4, 32, SIZE, HEAD_DIM


def _matmul(a: Operand, b: Operand | None = None, fast_accum: bool = False) -> Matmul:
    return Matmul(a, replace(b or a, constant=True), SIZE, SIZE, SIZE, BF16, fast_accum=fast_accum)


KERNELS = {
    "bfloat16": _matmul(Operand(BF16)),
    "fp8-fast": _matmul(_ROWS, fast_accum=True),
    "fp8": _matmul(_ROWS),
    "fp8-blocks": _matmul(Operand(E4M3, recipes.BLOCK_1X128.scale), Operand(E4M3, recipes.BLOCK_128X128.scale)),
    "mxfp8": _matmul(Operand(E4M3, recipes.MX_SCALE)),
    "mxfp4": _matmul(Operand(E2M1, recipes.MX_SCALE)),
    "nvfp4a16": _matmul(Operand(BF16), _NVFP4),
    "attention": Attention(F16, _HEADS, _HEADS, _HEADS, HEAD_DIM**-0.5),
}


def main_loop(name: str, gpu: Gpu) -> loops.Loop | None:
    op = KERNELS[name]
    kernel, arguments = (matmul if isinstance(op, Matmul) else attention).select(op, gpu.target), op.arguments
    if isinstance(kernel, NoKernel):
        return None
    if kernel.packing:
        arguments[Role.B] = Argument(U8, (kernel.packing.nbytes,))
        arguments.pop(Role.B_SCALE, None)

    def body(*values: Value) -> list[Value]:
        site = Site(control.enclosing_function(), Rows.MANY, True, {})
        return kernel.build.build(site, dict(zip(arguments, values, strict=True)))

    program = Program(mlir.Module.parse("", new_context()))
    with program.editing(), mlir.InsertionPoint(program.module.body):
        control.function("main", [tensor(each.shape, each.dtype) for each in arguments.values()], body)
        (variant,), (export,) = map(program.operations, ("hal.executable.variant", "hal.executable.export"))
        code = bytes.fromhex(str(variant.attributes["objects"]).partition('"0x')[2].partition('"')[0])
        threads, shared = export.attributes["workgroup_size"][0], export.attributes["workgroup_local_memory"]
        return loops.main_loop(code, gpu, threads.value, shared.value)

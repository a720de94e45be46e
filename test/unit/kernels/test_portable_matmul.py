"""The portable kernel on descriptions that no PyTorch call yields, against float64 NumPy."""

from dataclasses import replace

import iree.runtime as rt
import numpy as np
import pytest
from support.operands import draw_arguments

from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.driver import iree_compile
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import BF16, E2M1, E2M3, E3M2, E4M3, E4M3FNUZ, E5M2, E8M0, F16, F32, MXINT8
from scaledmm.formats.operands import Operand, Scale
from scaledmm.ir import control
from scaledmm.ir.bindings import mlir, new_context, within
from scaledmm.ir.program import Program
from scaledmm.ir.types import tensor
from scaledmm.kernels.portable.matmul import portable_kernel
from scaledmm.lowering.tosa import lower_tosa
from scaledmm.ops.matmul import Matmul

MX, NV, ROWS = Scale(E8M0, 1, 32), Scale(E4M3, 1, 16), Scale(F32, 1, None)
M, N = 5, 7  # at run time, where the description leaves them open
ELEMENTS = {
    "uint8": rt.HalElementType.INT_8,
    "int8": rt.HalElementType.INT_8,
    "uint16": rt.HalElementType.BFLOAT_16,
    "float16": rt.HalElementType.FLOAT_16,
    "float32": rt.HalElementType.FLOAT_32,
}


def both(operand, k=64, m=M, n=N, result=F32, **rest):
    return Matmul(operand, operand, m, n, k, result, **rest)


CASES = {
    "fp6 e2m3": both(Operand(E2M3, MX)),
    "fp6 e3m2, ragged": both(Operand(E3M2, MX), k=40),
    "mxint8": both(Operand(MXINT8, MX), bias=F16),
    "mxfp4 by mxfp8": Matmul(Operand(E2M1, MX), Operand(E5M2, MX), M, N, 64, F32),
    "mx fnuz, dynamic": both(Operand(E4M3FNUZ, MX), m=None, n=None),
    "row-wise, dynamic": both(Operand(E4M3, ROWS), k=20, m=None, n=None, bias=BF16),
    "nvfp4, dynamic": both(Operand(E2M1, NV, global_scale=True), k=48, m=None, n=None),
    "unquantised": both(Operand(BF16), k=33, m=None, bias=BF16),
    "weight-only mxfp4": Matmul(Operand(F16), Operand(E2M1, MX), None, N, 64, F32),
    "weight-only nvfp4": Matmul(Operand(BF16), Operand(E2M1, NV, global_scale=True), 1, N, 48, F32),
    "weight-only rows": Matmul(Operand(F32), Operand(E4M3, Scale(BF16, 1, None)), M, 1, 33, F32),
    "weight-only e8m0 tiles": Matmul(Operand(F32), Operand(E4M3, Scale(E8M0, 4, 16)), M, N, 40, F32),
}


def lowered(matmuls, options):
    """A module with the function `@f<index>` for each matmul."""
    with within(new_context()):
        program = Program(mlir.Module.create())
        for index, matmul in enumerate(matmuls):

            def body(*values, matmul=matmul, index=index):
                return portable_kernel(matmul).build(f"k{index}", dict(zip(matmul.arguments, values, strict=True)))

            with mlir.InsertionPoint(program.module.body):
                types = [tensor(argument.shape, argument.dtype) for argument in matmul.arguments.values()]
                control.function(f"f{index}", types, body, public=True)
        lower_tosa(program, options)
    return program


def load(path):
    config = rt.Config("local-sync")
    return rt.load_vm_modules(rt.VmModule.copy_buffer(config.vm_instance, path.read_bytes()), config=config)[-1], config


def call(loaded, index, arguments):
    module, config = loaded
    views = [
        config.device.allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, config.device, array, ELEMENTS[array.dtype.name]
        )
        for array in arguments
    ]
    return module[f"f{index}"](*views).to_host()


@pytest.fixture(scope="module", params=["cpu", "vulkan"])
def compiled(request, tmp_path_factory):
    """The lowering for CPUs, and the float32 one for GPUs, both compiled for this CPU."""
    options = Options(targets.resolve("cpu"))
    program = lowered(CASES.values(), Options(replace(options.target, backend=request.param)))
    assert ("f64" in program.text()) == (request.param == "cpu")
    return load(iree_compile.compile_module(program, options, tmp_path_factory.mktemp("portable")))


@pytest.mark.parametrize("name", CASES)
def test_matches_float64(compiled, name):
    matmul = CASES[name]
    arguments, exact, magnitude = draw_arguments(matmul, matmul.m or M, matmul.n or N)
    got = call(compiled, list(CASES).index(name), arguments)
    assert got.shape == exact.shape
    assert (abs(got - exact) <= 2**-18 * magnitude).all()


@pytest.mark.parametrize("name", [name for name, matmul in CASES.items() if matmul.m is None])
def test_no_rows_at_run_time(compiled, name):
    arguments, _, _ = draw_arguments(CASES[name], 0, N)
    assert call(compiled, list(CASES).index(name), arguments).shape == (0, N)


@pytest.mark.parametrize(
    ("name", "one_a", "one_b"),
    [("fp6 e2m3", 0x08, 0x08), ("mxfp4 by mxfp8", 0x22, 0x3C), ("mx fnuz, dynamic", 0x40, 0x40)],
)
def test_scales_act_as_their_product(compiled, name, one_a, one_b):
    arguments, _, _ = draw_arguments(CASES[name], M, N)
    a, b = np.full_like(arguments[0], one_a), np.full_like(arguments[2], one_b)
    a_scales, b_scales = np.tile(np.uint8([0, 254]), M), np.tile(np.uint8([254, 1]), N)
    a_scales[-1] = 255
    got = call(compiled, list(CASES).index(name), [a, a_scales, b, b_scales])
    assert (got[:-1] == 32 * 1 + 32 * 2).all()
    assert np.isnan(got[-1]).all()


def test_no_narrow_type_or_tosa_is_left():
    text = lowered(CASES.values(), Options(targets.resolve("cpu"))).text(generic=True)
    narrow = [dtype.mlir for dtype in dtypes.BY_NAME.values() if dtype.low_precision]
    assert not [name for name in (*narrow, '"tosa.', "unrealized") if name in text]


def test_both_scales_of_a_block_compile_for_rocm(tmp_path):
    """At this K, IREE spreads the reduction over a workgroup, which it cannot do for every form of it."""
    options = Options(targets.resolve("rocm:gfx942"))
    program = lowered([both(Operand(E2M1, MX), k=512, m=None, n=256)], options)
    assert b"gfx942" in iree_compile.compile_module(program, options, tmp_path).read_bytes()

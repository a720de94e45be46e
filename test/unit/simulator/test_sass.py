"""The check of `wgmma`'s registers finds the known fault of NVIDIA's older assemblers, and our wait removes it."""

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from support.gpu import assemblers, sass
from support.gpu.triton_kernels import Compiled

from scaledmm.kernels.gpu.triton.compile_kernel import _without_register_race


@triton.jit
def decoding_product(a, b, out):
    rows, depth, total = tl.arange(0, 64), tl.arange(0, 32), tl.zeros((64, 64), tl.float32)
    for k in range(0, 1024, 32):
        left = tl.load(a + rows[:, None] * 1024 + k + depth).to(tl.bfloat16)
        total = tl.dot(left, tl.load(b + rows * 1024 + k + depth[:, None]), total)
    tl.store(out + rows[:, None] * 64 + rows, total)


@pytest.mark.skipif(not assemblers.are_installed(), reason="test/support/gpu/assemblers.py installs the assemblers")
def test_only_an_old_assembler_on_triton_s_own_ptx_races(tmp_path):
    arrays = [np.zeros(0, dtype) for dtype in (np.uint8, ml_dtypes.bfloat16, np.float32)]
    ptx = Compiled(decoding_product, "sm_90", arrays, {}, num_warps=4, num_stages=3, ptx_version=80).assembly
    tritons, ours = tmp_path / "tritons.ptx", tmp_path / "ours.ptx"
    tritons.write_text(ptx)
    ours.write_text(_without_register_race(ptx))

    def races(file, release):
        return sass.register_races(assemblers.assemble(file, release).sass())

    assert races(tritons, assemblers.oldest(tritons))
    assert not races(tritons, assemblers.NEWEST)
    assert not races(ours, assemblers.oldest(ours))

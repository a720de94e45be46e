"""The interpreter's matrix instructions, held to kernels of Triton's, which are known to be right on the hardware.

An order along K that A and B share shows in no result, unless scales or a second format tie it down.
"""

import numpy as np
import pytest
import triton
import triton.language as tl
from support.gpu.triton_kernels import Compiled

from scaledmm.simulator import formats
from scaledmm.simulator.amd import matrix

SIZE = 32


@triton.jit
def product(a, b, out, K: tl.constexpr):
    rows, depth = tl.arange(0, 32), tl.arange(0, K)
    left, right = tl.load(a + rows[:, None] * K + depth), tl.load(b + rows * K + depth[:, None])
    tl.store(out + rows[:, None] * 32 + rows, tl.dot(left, right, input_precision="ieee"))


@triton.jit
def scaled_product(a, a_scales, b, b_scales, out, A: tl.constexpr, B: tl.constexpr):
    A_BYTES: tl.constexpr = 128 if A == "e2m1" else 256
    B_BYTES: tl.constexpr = 128 if B == "e2m1" else 256
    rows = tl.arange(0, 32)
    left = tl.load(a + rows[:, None] * A_BYTES + tl.arange(0, A_BYTES))
    right = tl.load(b + rows * B_BYTES + tl.arange(0, B_BYTES)[:, None])
    blocks = rows[:, None] * 8 + tl.arange(0, 8)
    total = tl.dot_scaled(left, tl.load(a_scales + blocks), A, right, tl.load(b_scales + blocks), B)
    tl.store(out + rows[:, None] * 32 + rows, total)


def drawn(seed, format, depth):
    """Values whose sums float32 holds exactly, and their bytes."""
    values = np.random.default_rng(seed).choice([-6, -3, -2, -0.5, 0, 1, 1.5, 4], (SIZE, depth))
    codes = formats.encode(values, format)
    return values, codes[:, ::2] | codes[:, 1::2] << 4 if format == "e2m1" else codes.view(formats.FORMATS[format])


def plain_case(arch, a_format, b_format, size, depth):
    (a, a_data), (b, b_data) = drawn(0, a_format, depth), drawn(1, b_format, depth)
    arrays = [a_data, b_data, np.zeros((SIZE, SIZE), np.float32)]
    return Compiled(product, arch, arrays, {"K": depth}, num_warps=1, matrix_instr_nonkdim=size), arrays, a @ b.T


def scaled_case(a_format, b_format, size):
    (a, a_data), (b, b_data) = drawn(0, a_format, 256), drawn(1, b_format, 256)
    scales = np.random.default_rng(2).integers(125, 129, (2, SIZE, 8), np.uint8)
    a, b = np.stack([a, b]) * 2.0 ** (scales.astype(int) - 127).repeat(32, -1)
    arrays = [a_data, scales[0], b_data, scales[1], np.zeros((SIZE, SIZE), np.float32)]
    options = {"num_warps": 2, "matrix_instr_nonkdim": size}  # with one wave, Triton decodes instead
    return Compiled(scaled_product, "gfx950", arrays, {"A": a_format, "B": b_format}, **options), arrays, a @ b.T


def is_right(kernel, arrays, expected):
    assert len(np.unique(expected)) > 100
    return np.array_equal(kernel.run(arrays)[-1], expected)


@pytest.mark.parametrize(
    ("arch", "a", "b", "size", "depth", "instruction"),
    [
        ("gfx90a", "bf16", "bf16", 16, 32, "mfma_f32_16x16x16bf16_1k"),
        ("gfx90a", "f16", "f16", 32, 32, "mfma_f32_32x32x8f16"),
        ("gfx942", "f32", "f32", 16, 16, "mfma_f32_16x16x4_f32"),
        ("gfx942", "bf16", "bf16", 32, 32, "mfma_f32_32x32x8_bf16"),
        ("gfx942", "e4m3fnuz", "e5m2fnuz", 16, 64, "mfma_f32_16x16x32_bf8_fp8"),
        ("gfx942", "e5m2fnuz", "e4m3fnuz", 32, 32, "mfma_f32_32x32x16_fp8_bf8"),
        ("gfx950", "bf16", "bf16", 16, 64, "mfma_f32_16x16x32_bf16"),
        ("gfx950", "f16", "f16", 32, 32, "mfma_f32_32x32x16_f16"),
        ("gfx950", "e4m3", "e5m2", 16, 128, "mfma_f32_16x16x128_f8f6f4"),
        ("gfx1100", "bf16", "bf16", 16, 32, "wmma_f32_16x16x16_bf16"),
        ("gfx1200", "f16", "f16", 16, 32, "wmma_f32_16x16x16_f16"),
        ("gfx1201", "e4m3", "e5m2", 16, 32, "wmma_f32_16x16x16_bf8_fp8"),
    ],
)
def test_a_plain_product(arch, a, b, size, depth, instruction):
    kernel, *case = plain_case(arch, a, b, size, depth)
    assert kernel.matrix_instructions == {f"v_{instruction}"}
    assert is_right(kernel, *case)


@pytest.mark.parametrize(("size", "shape"), [(16, "16x16x128"), (32, "32x32x64")])
@pytest.mark.parametrize(("a", "b"), [("e4m3", "e5m2"), ("e2m1", "e2m1"), ("e4m3", "e2m1")])
def test_a_block_scaled_product(a, b, size, shape):
    kernel, *case = scaled_case(a, b, size)
    assert kernel.matrix_instructions == {f"v_mfma_scale_f32_{shape}_f8f6f4"}
    assert is_right(kernel, *case)


@pytest.mark.parametrize(
    ("layout", "wrong", "case"),
    [
        ("mfma f8f6f4 8-bit input", "mfma input", lambda: scaled_case("e4m3", "e5m2", 16)),  # as IREE has it
        ("mfma input", "mfma f8f6f4 8-bit input", lambda: scaled_case("e2m1", "e2m1", 16)),
        ("mfma result", "gfx12 result", lambda: plain_case("gfx942", "bf16", "bf16", 32, 32)),
        ("gfx11 result", "gfx12 result", lambda: plain_case("gfx1100", "bf16", "bf16", 16, 32)),
        ("gfx12 result", "gfx11 result", lambda: plain_case("gfx1200", "f16", "f16", 16, 32)),
    ],
)
def test_a_wrong_layout_is_noticed(layout, wrong, case, monkeypatch):
    monkeypatch.setitem(matrix.LAYOUTS, layout, matrix.LAYOUTS[wrong])
    assert not is_right(*case())

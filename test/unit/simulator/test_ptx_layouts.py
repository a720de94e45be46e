"""The PTX interpreter's matrix instructions, held to plain kernels of Triton's, which are right on the hardware."""

import numpy as np
import pytest
import triton
import triton.language as tl
from support.gpu.triton_kernels import Compiled

from scaledmm.simulator import formats
from scaledmm.simulator.ptx import matrix, tensor_memory


@triton.jit
def product(a, b, out, M: tl.constexpr, N: tl.constexpr, FORM: tl.constexpr):
    rows, columns, depth = tl.arange(0, M), tl.arange(0, N), tl.arange(0, 128)
    left = tl.load(a + rows[:, None] * 128 + depth)
    right = tl.load(b + depth[:, None] * N + columns if FORM == "B by rows" else b + columns * 128 + depth[:, None])
    if FORM == "A in registers":
        left = (left * 2).to(left.dtype)
    tl.store(out + rows[:, None] * N + columns, tl.dot(left, right))


@triton.jit
def scaled_product(a, a_scales, b, b_scales, out, FORMAT: tl.constexpr, BYTES: tl.constexpr, BLOCKS: tl.constexpr):
    rows, columns, depth, blocks = tl.arange(0, 128), tl.arange(0, 64), tl.arange(0, BYTES), tl.arange(0, BLOCKS)
    left, right = tl.load(a + rows[:, None] * BYTES + depth), tl.load(b + columns * BYTES + depth[:, None])
    left_scales = tl.load(a_scales + rows[:, None] * BLOCKS + blocks)
    right_scales = tl.load(b_scales + columns[:, None] * BLOCKS + blocks)
    total = tl.dot_scaled(left, left_scales, FORMAT, right, right_scales, FORMAT)
    tl.store(out + rows[:, None] * 64 + columns, total)


def drawn(seed, format, shape, choices=(-6, -3, -2, -0.5, 0, 1, 1.5, 4)):
    """Values whose sums float32 holds exactly, and their bytes."""
    values = np.random.default_rng(seed).choice(choices, shape)
    codes = formats.encode(values, format)
    if format == "e2m1":
        return values, codes[:, ::2] | codes[:, 1::2] << 4
    return values, codes if format == "e8m0" else codes.view(formats.FORMATS[format])


def plain_case(arch, a_format, b_format, m, form=""):
    (a, a_data), (b, b_data) = drawn(0, a_format, (m, 128)), drawn(1, b_format, (32, 128))
    arrays = [a_data, b_data.T.copy() if form == "B by rows" else b_data, np.zeros((m, 32), np.float32)]
    kernel = Compiled(product, arch, arrays, {"M": m, "N": 32, "FORM": form}, num_warps=4)
    return kernel, arrays, a @ b.T * (2 if form == "A in registers" else 1)


def scaled_case(arch, format, scale_format):
    block, arrays, factors = 32 if scale_format == "e8m0" else 16, [], []
    for rows in 128, 64:
        values, data = drawn(rows, format, (rows, 128))
        scales, scale_data = drawn(rows + 1, scale_format, (rows, 128 // block), (0.25, 0.5, 1, 2))
        arrays += [data, scale_data]
        factors.append(values * scales.repeat(block, 1))
    arrays.append(np.zeros((128, 64), np.float32))
    constants = {"FORMAT": format, "BYTES": arrays[0].shape[1], "BLOCKS": 128 // block}
    return Compiled(scaled_product, arch, arrays, constants, num_warps=4), arrays, factors[0] @ factors[1].T


def is_right(kernel, arrays, expected):
    assert len(np.unique(expected)) > 100
    return np.array_equal(kernel.run(arrays)[-1], expected)


def has_only(kernel, instruction):
    return {instruction in found for found in kernel.matrix_instructions} == {True}


@pytest.mark.parametrize(
    ("arch", "a", "b", "m", "form", "instruction"),
    [
        ("sm_80", "bf16", "bf16", 32, "", "mma.sync.aligned.m16n8k16.row.col.f32.bf16"),
        ("sm_80", "f16", "f16", 32, "B by rows", "mma.sync.aligned.m16n8k16.row.col.f32.f16"),
        ("sm_89", "e4m3", "e5m2", 32, "", "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e5m2"),
        ("sm_90", "e5m2", "e4m3", 64, "", "wgmma.mma_async.sync.aligned.m64n32k32.f32.e5m2.e4m3"),
        ("sm_90", "bf16", "bf16", 64, "A in registers", "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16"),
        ("sm_90", "f16", "f16", 64, "B by rows", "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16"),
        ("sm_100", "e4m3", "e5m2", 64, "", "tcgen05.mma.cta_group::1.kind::f8f6f4"),
        ("sm_100", "bf16", "bf16", 128, "B by rows", "tcgen05.mma.cta_group::1.kind::f16"),
    ],
)
def test_a_plain_product(arch, a, b, m, form, instruction):
    kernel, *case = plain_case(arch, a, b, m, form)
    assert has_only(kernel, instruction), kernel.matrix_instructions
    assert is_right(kernel, *case)


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
@pytest.mark.parametrize(("format", "scale_format"), [("e4m3", "e8m0"), ("e2m1", "e8m0"), ("e2m1", "e4m3")])
def test_a_block_scaled_product(arch, format, scale_format):
    kernel, *case = scaled_case(arch, format, scale_format)
    assert has_only(kernel, "block_scale"), kernel.matrix_instructions
    assert is_right(kernel, *case)


def test_wrong_layouts_are_noticed(monkeypatch):
    fragments, scale_bytes = matrix._fragments, matrix._scale_bytes
    with monkeypatch.context() as patch:
        patch.setattr(matrix, "_fragments", lambda threads, names, type: fragments(threads, names[::-1], type))
        assert not is_right(*plain_case("sm_90", "bf16", "bf16", 64, "A in registers"))
    with monkeypatch.context() as patch:
        patch.setattr(matrix, "_scale_bytes", lambda *given: scale_bytes(*given[:2], np.sort(given[2]), *given[3:]))
        assert not is_right(*scaled_case("sm_120", "e2m1", "e4m3"))
    monkeypatch.setitem(tensor_memory._SHAPES, "16x32bx2", lambda t, r, second_half: (t // 2, r + t % 2 * second_half))
    assert not is_right(*plain_case("sm_100", "e4m3", "e5m2", 64))

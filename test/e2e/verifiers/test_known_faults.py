"""Inputs that other implementations got wrong, with results worked out by hand. Operands are ones unless stated."""

import functools
from dataclasses import replace

import pytest
import safetensors
import torch
import torch.nn.functional as F
from support.calls import E4M3, E8M0, FP4, Call, Matmuls, assert_within_bound, draw, swizzled

import scaledmm

TENSOR_WISE, NO_SWIZZLE = F.ScalingType.TensorWise, F.SwizzleType.NO_SWIZZLE
both_kernels = pytest.mark.parametrize("kernels", ["tuned", "portable"])


def fp8(rows, k, value=1.0):
    return torch.full((rows, k), value).to(E4M3)


def fp4(rows, k, byte=0x22):
    return torch.full((rows, k // 2), byte, dtype=torch.uint8).view(FP4)


def blocks(rows, values, dtype=E8M0, swizzle=1):
    """Every row has these block scales. Padding is NaN."""
    return swizzled(torch.tensor(values, dtype=torch.float32).repeat(rows, 1).to(dtype), swizzle)


def tensor_wise(a, b, scale_a=1.0, scale_b=1.0, **more):
    return Call("tensorwise", a, b, [torch.tensor(scale_a)], [torch.tensor(scale_b)], **more)


def mxfp4(a, b, scales_a, scales_b):
    return Call("mxfp4", a, b, [blocks(len(a), scales_a)], [blocks(len(b), scales_b)], swizzle=1)


def by_row(swizzle):
    """MXFP8 at 128 x 128 x 128, where row r of A has the scale 2^(r % 5), and both layouts are [128, 4]."""
    scales = swizzled((2.0 ** (torch.arange(128) % 5))[:, None].repeat(1, 4).to(E8M0), swizzle).reshape(128, 4)
    ones = blocks(128, [1] * 4, swizzle=swizzle).reshape(128, 4)
    return Call("mxfp8", fp8(128, 128), fp8(128, 128), [scales], [ones], swizzle=swizzle)


def two_level(**more):
    """K = 32 with block scales of 2 and global scales of 1/2 and 1/4: 32 * 2 * 2 / 8 = 16."""
    scales = [[blocks(rows, [2, 2], E4M3), torch.tensor(scale)] for rows, scale in ((5, 0.5), (16, 0.25))]
    return Call("nvfp4_two_level", fp4(5, 32), fp4(16, 32), *scales, swizzle=1, **more)


def with_l4(rows):
    """K = 640 and N = 256. B's five blocks have the scales 1 to 5 in its first half, and twice that in its second."""
    scale_b = torch.tensor([[1, 2], [2, 4], [3, 6], [4, 8], [5, 10], *[[torch.nan] * 2] * 3])[:rows]
    return Call("1x128_128x128", fp8(4, 640), fp8(256, 640), [torch.ones(4, 5)], [scale_b], result=torch.float32)


BY_ROW = 128 * 2.0 ** (torch.arange(128) % 5)[:, None]
CASES = {
    "0-d scales": (tensor_wise(fp8(16, 16), fp8(16, 16)), 16),
    "scales of two ranks": (tensor_wise(fp8(16, 16), fp8(16, 16), [1.0], 1.0), 16),
    "scales counted from logical K": (mxfp4(fp4(128, 256), fp4(128, 256), [1] * 8, [1] * 8), 256),
    "all of K contracted": (mxfp4(fp4(16, 128), fp4(16, 128), [1, 2, 4, 8], [1] * 4), 32 * (1 + 2 + 4 + 8)),
    "nibble order": (mxfp4(fp4(16, 32, 0x21), fp4(16, 32, 0x02), [1], [1]), 16 * (0.5 * 1 + 1 * 0)),
    "scaled before it is narrowed": (
        tensor_wise(fp8(16, 128, 448), fp8(16, 128, 448), 1 / 448, 1 / 448, result=torch.float16),
        128,
    ),
    "NaN in the padding": (
        Call("nvfp4", fp4(5, 32), fp4(16, 32), [blocks(5, [1, 2], E4M3)], [blocks(16, [1, 1], E4M3)], swizzle=1),
        16 * (1 + 2),
    ),
    "bias after the global scale": (two_level(bias=torch.full((16,), 3.0).bfloat16()), 16 + 3),
    "plain scales of the swizzled shape": (by_row(swizzle=0), BY_ROW),
    "swizzled scales of the plain shape": (by_row(swizzle=1), BY_ROW),
    "L4 rows": (with_l4(8), 128 * 15 * torch.tensor([1.0, 2.0]).repeat_interleave(128)),
    "an FP8 result saturates": (tensor_wise(fp8(16, 16), fp8(16, 16), 62.5, result=E4M3), 448),
    "no K, and so no bias": (tensor_wise(fp8(4, 0), fp8(16, 0), bias=torch.ones(16).bfloat16()), 0),
}
ALL_DIFFERENT = draw("mxfp8", 130, 40, 160)


@functools.cache
def results(kernels):
    """B is a constant, but for the drawn call, which takes every tensor at run time."""
    module = Matmuls([*(call for call, _ in CASES.values()), ALL_DIFFERENT], ["b"] * len(CASES) + [""])
    inputs = module.inputs()
    return dict(zip([*CASES, "drawn"], scaledmm.compile(module, inputs, kernels=kernels)(*inputs), strict=True))


@both_kernels
@pytest.mark.parametrize("name", CASES)
@pytest.mark.always("tuned")
def test_value(name, kernels):
    call, expected = CASES[name]
    got = results(kernels)[name]
    assert (got.dtype, got.shape) == (call.result, (len(call.a), len(call.b)))
    assert torch.equal(got.float(), torch.as_tensor(expected).float().expand(got.shape))


@both_kernels
def test_swizzled_scales_that_all_differ(kernels):
    assert_within_bound(results(kernels)["drawn"], ALL_DIFFERENT)


class Spellings(torch.nn.Module):
    def forward(self, a, b, scale):
        return (
            F.scaled_mm(a, b, scale, TENSOR_WISE, scale, TENSOR_WISE, NO_SWIZZLE, NO_SWIZZLE),
            F.scaled_mm(a, b, scale, TENSOR_WISE, scale, TENSOR_WISE),
            torch.ops.aten._scaled_mm_v2(a, b, [scale], [0], [0], [scale], [0], [0], None, torch.bfloat16),
            torch._scaled_mm(a, b, scale, scale, out_dtype=torch.bfloat16),
        )


@both_kernels
def test_every_spelling_of_a_call_exports_and_equals_eager(kernels):
    inputs = fp8(15, 16), fp8(32, 16).t(), torch.ones(1)
    compiled = scaledmm.compile(Spellings(), inputs, kernels=kernels)
    for got, eager in zip(compiled(*inputs), Spellings()(*inputs), strict=True):
        assert torch.equal(got, eager)
        assert torch.equal(got, torch.full((15, 32), 16, dtype=torch.bfloat16))


class ShortSwizzle(torch.nn.Module):
    def forward(self, a, b, scale_a, scale_b):
        return torch.ops.aten._scaled_mm_v2(a, b.t(), scale_a, [2, 0], [1], scale_b, [2, 0], [1], None, torch.bfloat16)


def test_two_levels_with_one_swizzle_are_invalid():
    call = two_level()
    with pytest.raises(scaledmm.InvalidProgramError, match=r"R6: swizzle_a .* which has 2, but it has 1"):
        scaledmm.compile(ShortSwizzle(), (call.a, call.b, call.scale_a, call.scale_b))


def test_a_128x128_scale_without_l4_is_invalid_and_the_message_gives_its_shape():
    module = Matmuls([with_l4(5)])
    with pytest.raises(scaledmm.InvalidProgramError, match=r"R9: scale_b is \[5, 2\], .* = \[8, 2\]"):
        scaledmm.compile(module, module.inputs())


class SharedWeight(torch.nn.Module):
    """B is 256 x 512 FP4 twos, which is 64 KiB."""

    def __init__(self):
        super().__init__()
        self.register_buffer("b", fp4(256, 512, 0x44))
        self.register_buffer("scale_b", blocks(256, [1] * 16))

    def forward(self, first, second, scale):
        return [Call("mxfp4", a, self.b, [scale], [self.scale_b], swizzle=1).run() for a in (first, second)]


@both_kernels
def test_a_weight_of_two_matmuls_is_stored_once(kernels, tmp_path):
    inputs = fp4(1, 512), fp4(20, 512, 0x11), blocks(20, [1] * 16)
    model = scaledmm.compile(SharedWeight(), inputs, kernels=kernels)
    assert [result.unique().tolist() for result in model(*inputs)] == [[512 * 2], [512 * 2 * 0.5]]
    model.save(tmp_path / "model")
    with safetensors.safe_open(tmp_path / "model" / "weights.safetensors", "pt") as file:
        assert 65536 <= sum(file.get_tensor(name).nbytes for name in file.keys()) < 2 * 65536  # noqa: SIM118


VIEWED = draw("rowwise", 6, 24, 32), draw("mxfp4", 6, 24, 64, swizzle=0)


class Views(torch.nn.Module):
    """Takes A with other rows around it and other columns beside it, and B as [K, N] in every second column."""

    def forward(self, larger):
        calls = [
            replace(call, a=a[2:8, 32:], b=b[:, ::2].t(), scale_a=[scale[::2]])
            for call, (a, b, scale) in zip(VIEWED, larger, strict=True)
        ]
        return [call.run() for call in calls]


def embedded(tensor, shape, where):
    larger = torch.full((*shape, tensor.element_size()), 0x38, dtype=torch.uint8)
    larger[where] = tensor.contiguous()[..., None].view(torch.uint8)
    return larger.view(tensor.dtype)[..., 0]


def column_major(tensor):
    bits = tensor.view(torch.uint8 if tensor.element_size() == 1 else tensor.dtype)
    return bits.t().contiguous().t().view(tensor.dtype)


@both_kernels
def test_slices_and_transposes_equal_their_copies(kernels):
    every_second = slice(None, None, 2)
    larger = [
        (
            embedded(call.a, (10, 64), (slice(2, 8), slice(32, None))),
            embedded(call.b.view(torch.uint8).t(), (32, 48), (slice(None), every_second)).view(call.b.dtype),
            embedded(call.scale_a[0], (12, call.scale_a[0].shape[1]), every_second),
        )
        for call in VIEWED
    ]
    model = scaledmm.compile(Views(), (larger,), kernels=kernels)
    strided = [tuple(map(column_major, each)) for each in larger]
    for inputs in larger, strided:
        for got, call in zip(model(inputs), VIEWED, strict=True):
            assert_within_bound(got, call)

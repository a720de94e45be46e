"""The reference, held to eager PyTorch, to torchao and to values worked out by hand."""

import inspect
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import calls
from support.calls import E4M3, E5M2, E8M0, FP4, FP8, RECIPES, Call, assert_within_bound, draw
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked

from scaledmm import reference

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def result(call):
    return reference.scaled_mm(*call.functional_arguments())


def filled(shape, value, dtype):
    return torch.full(shape, value, dtype=torch.uint8).view(dtype)


def test_signature_is_pytorchs():
    def parameters(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    assert parameters(reference.scaled_mm) == parameters(F.scaled_mm)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, *FP8])
@pytest.mark.parametrize(("a", "b"), [(E4M3, E5M2), (FP8[2], FP8[3])])
def test_eager_is_within_the_bound(recipe, dtype, a, b):
    call = draw(recipe, 9, 21, 70, a=a, b=b, bias=torch.bfloat16, result=dtype, values="special")
    assert_within_bound(call.run(), call)
    assert_within_bound(result(call), call)


def as_fp8(elements):
    if elements.dtype != FP4:
        return elements
    codes = elements.view(torch.uint8).long()
    return FP4_VALUES[torch.stack([codes & 15, codes >> 4], -1).flatten(1)].to(E4M3)


def block_scale(recipe, scales, rows, block):
    if recipe == (5,):
        return scales[0][block, torch.arange(rows) // 128]
    return math.prod(scales[1:], start=scales[0].float()[:, block])


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name not in ("tensorwise", "rowwise")])
def test_block_recipes_equal_one_rowwise_call_a_block(recipe):
    m, n, k, row = 131, 140, 300, RECIPES[recipe]
    call = draw(recipe, m, n, k, swizzle=0, bias=torch.float32, result=torch.float32)
    size, total = {2: 16, 3: 32}.get(row.a[0], 128), call.bias.double()
    for block in range(math.ceil(k / size)):
        a, b = (as_fp8(each)[:, block * size : (block + 1) * size].contiguous() for each in (call.a, call.b))
        scale_a = block_scale(row.a, call.scale_a, m, block).reshape(m, 1).contiguous()
        scale_b = block_scale(row.b, call.scale_b, n, block).reshape(1, n).contiguous()
        total = total + Call("rowwise", a, b, [scale_a], [scale_b], result=torch.float32).run()
    assert_within_bound(total.float(), call)
    torch.testing.assert_close(result(call), total.float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("recipe", "swizzle"), [("mxfp8", 1), ("mxfp4", 2), ("mxfp4", 3), ("nvfp4_two_level", 1)])
def test_every_layout_means_the_same(recipe, swizzle):
    plain, laid_out = (draw(recipe, 133, 37, 330, swizzle=each) for each in (0, swizzle))
    assert torch.equal(result(laid_out), result(plain))


def test_the_drawn_swizzle_is_torchaos():
    scales = torch.randint(0, 255, (256, 8), dtype=torch.uint8)
    assert torch.equal(calls.swizzled(scales, 1), to_blocked(scales).flatten())


def torchao_operand(recipe, wide, swizzled):
    if recipe == "nvfp4_two_level":
        second = per_tensor_amax_to_scale(wide.abs().max())
        tensor = NVFP4Tensor.to_nvfp4(wide, per_tensor_scale=second, is_swizzled_scales=swizzled)
        return tensor, tensor.qdata.view(FP4), [tensor.scale, second]
    tensor = MXTensor.to_mx(wide, RECIPES[recipe].element, 32, is_swizzled_scales=swizzled)
    return tensor, tensor.qdata.view(RECIPES[recipe].element), [tensor.scale]


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4", "nvfp4_two_level"])
@pytest.mark.parametrize("swizzled", [False, True])
def test_equals_torchaos_dequantisation(recipe, swizzled):
    generator = torch.Generator().manual_seed(0)
    wide = [torch.randn(rows, 160, generator=generator).pow(3) for rows in (130, 48)]
    (left, a, scale_a), (right, b, scale_b) = (torchao_operand(recipe, each, swizzled) for each in wide)
    expected = left.dequantize(torch.float32).double() @ right.dequantize(torch.float32).double().T
    got = result(Call(recipe, a, b, scale_a, scale_b, int(swizzled), result=torch.float32))
    torch.testing.assert_close(got, expected.float(), rtol=1e-5, atol=1e-4)


def mxfp4(a_byte, b_byte, a_scales, b_scale=127):
    blocks = len(a_scales)
    a, b = (filled((2, 16 * blocks), byte, FP4) for byte in (a_byte, b_byte))
    scale_a = torch.tensor([a_scales] * 2, dtype=torch.uint8).view(E8M0)
    return Call("mxfp4", a, b, [scale_a], [filled((2, blocks), b_scale, E8M0)], result=torch.float32)


def tensorwise(value, k, scale, dtype, bias=None):
    a, scales = torch.full((2, k), value).to(E4M3), [torch.tensor(scale)]
    return Call("tensorwise", a, a, scales, scales, bias=bias, result=dtype)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        pytest.param(mxfp4(0x22, 0x22, [127, 128, 129, 130]), 480, id="a scale for each block"),
        pytest.param(mxfp4(0x21, 0x02, [127]), 8, id="nibble order"),
        pytest.param(mxfp4(0x22, 0x22, [0], 254), 32, id="the extreme scales cancel"),
        pytest.param(mxfp4(0x00, 0x22, [255]), math.nan, id="a NaN scale"),
        pytest.param(tensorwise(448.0, 128, 1 / 448, torch.float16), 128, id="scaled before it is narrowed"),
        pytest.param(tensorwise(10.0, 10, 1.0, E4M3), 448, id="e4m3fn saturates"),
        pytest.param(tensorwise(10.0, 10, 1.0, FP8[2]), math.nan, id="fnuz overflows to NaN"),
        pytest.param(tensorwise(448.0, 1, 1.0, E5M2), math.inf, id="e5m2 overflows to infinity"),
        pytest.param(tensorwise(1.0, 0, 1.0, torch.float32, torch.ones(2)), 0, id="no bias at K = 0"),
        pytest.param(tensorwise(1.0, 257, 1.0, torch.bfloat16, torch.full((2,), 1e-9)), 258, id="rounded once"),
    ],
)
@pytest.mark.edge_values
def test_by_hand(call, expected):
    torch.testing.assert_close(
        result(call).float(), torch.full((2, 2), float(expected)), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("sizes", [(0, 3, 32), (3, 0, 32), (3, 2, 0)])
def test_empty_sizes(recipe, sizes):
    assert torch.equal(result(draw(recipe, *sizes)), torch.zeros(sizes[:2], dtype=torch.bfloat16))


def test_a_weight_of_several_panels():
    call = draw("mxfp4", 2, 1100, 4096, swizzle=0)
    last = replace(call, b=call.b[1000:], scale_b=[call.scale_b[0][1000:]])
    assert torch.equal(result(call)[:, 1000:], result(last))


@pytest.mark.parametrize(
    ("dtype", "got", "accepted"),
    [
        (torch.bfloat16, 100.5, True),
        (torch.bfloat16, 101, False),
        (torch.float32, 100 + 99 * 2**-18, True),
        (torch.float32, 100 + 104 * 2**-18, False),
        (torch.float32, math.nan, False),
        (torch.float16, math.inf, False),
    ],
)
def test_the_bound_is_a_last_place_and_a_share_of_the_magnitudes(dtype, got, accepted):
    errors = tensorwise(1.0, 100, 1.0, dtype).product().exact().errors(torch.full((2, 2), got, dtype=dtype))
    assert bool(errors.max() <= 1) == accepted


def test_a_number_is_no_match_for_nan():
    assert mxfp4(0x22, 0x22, [255]).product().exact().errors(torch.zeros(2, 2)).isinf().all()

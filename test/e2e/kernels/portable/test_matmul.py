"""`kernels="portable"` compiles each call's TOSA, and meets the numerical bound."""

from dataclasses import replace

import pytest
import torch
from support.calls import E4M3, E5M2, E8M0, FP8, RECIPES, Matmuls, assert_within_bound, draw

import scaledmm

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
E4M3FNUZ, E5M2FNUZ = FP8[2:]


def portable(module, dynamic_m=False):
    return scaledmm.compile(module.export(dynamic_m), kernels="portable", threads=1)


def check(model, module, calls, edge_values=False):
    for got, call in zip(model(*module.inputs(calls)), calls, strict=True):
        assert_within_bound(got, call, edge_values)


def test_every_recipe_at_any_number_of_rows():
    calls = [draw(recipe, 5, 131, 272 if "128" in recipe else 80, bias=BF16, values="special") for recipe in RECIPES]
    module = Matmuls(calls)
    model = portable(module, dynamic_m=True)
    for m in 0, 1, 130:
        check(model, module, [call.with_rows(m, values="special") for call in calls])
    check(model, module, [call.with_rows(1, values="spoiled") for call in calls], edge_values=True)


def test_element_types_layouts_and_result_types():
    calls = [
        draw("tensorwise", 3, 5, 7, a=E5M2, result=E5M2),
        draw("rowwise", 4, 1, 33, a=E4M3, b=E5M2, result=E4M3, bias=F32),
        draw("rowwise", 4, 2, 33, a=E4M3, b=E5M2, result=F32, values="finite"),
        draw("rowwise", 1, 9, 64, a=E4M3FNUZ, b=E5M2FNUZ, result=E4M3FNUZ, bias=F16, values="special"),
        draw("1x128_128x128", 3, 129, 130, a=E5M2FNUZ, result=E5M2FNUZ),
        draw("mxfp8", 33, 17, 290, a=E5M2, swizzle=2, result=F16, values="special"),
        draw("mxfp8", 5, 6, 161, a=E5M2, b=E4M3, swizzle=3, result=F32, values="finite"),
        draw("mxfp8", 5, 6, 64, a=E4M3FNUZ, swizzle=0, result=F32, values="finite"),
        draw("mxfp4", 1, 1, 2, swizzle=0, result=F32),
        draw("nvfp4_two_level", 2, 3, 18, swizzle=0, result=F32, bias=F32),
    ]
    module = Matmuls(calls, constant="")
    check(portable(module), module, calls)


@pytest.fixture(scope="module")
def ones():
    """All ones, K = 64, for each way that TOSA carries E8M0 scales."""
    pairs = (E4M3, E4M3), (E4M3, E5M2), (E4M3FNUZ, E4M3FNUZ)
    calls = [draw("mxfp8", 2, 2, 64, a=a, b=b, swizzle=0, result=F32) for a, b in pairs]
    calls = [
        replace(call, a=torch.ones(2, 64).to(a), b=torch.ones(2, 64).to(b))
        for call, (a, b) in zip(calls, pairs, strict=True)
    ]
    module = Matmuls(calls, constant="")
    return portable(module), module


@pytest.mark.parametrize(
    ("a_bytes", "b_bytes", "expected"),
    [
        ((0, 254), (254, 0), 64.0),
        ((0, 0), (127, 127), 2.0**-121),
        ((254, 0), (121, 0), 2.0**126),
        ((254, 0), (254, 0), float("inf")),
    ],
)
def test_extreme_e8m0_scales(ones, a_bytes, b_bytes, expected):
    model, module = ones
    a_scale, b_scale = (torch.tensor([row, row], dtype=torch.uint8).view(E8M0) for row in (a_bytes, b_bytes))
    calls = [replace(call, scale_a=[a_scale], scale_b=[b_scale]) for call in module.calls]
    for got in model(*module.inputs(calls)):
        assert got.tolist() == [[expected] * 2] * 2


def test_a_long_sum_of_equal_terms_and_scales_that_cancel():
    def filled(call, value, a_scale, b_scale):
        elements = torch.full(call.a.shape, value).to(E4M3)
        scales = [torch.full_like(call.scale_a[0], a_scale)], [torch.full_like(call.scale_b[0], b_scale)]
        return replace(call, a=elements, b=elements, scale_a=scales[0], scale_b=scales[1])

    calls = [
        filled(draw("1x128_1x128", 2, 2, 8192, result=F32), 1.0, 0.1, 0.7),
        filled(draw("rowwise", 2, 2, 128, result=F32), 448.0, 2.0**115, 2.0**-115),
    ]
    module = Matmuls(calls, constant="")
    check(portable(module), module, calls, edge_values=True)

"""A B that torchao quantises on each call, as for two activations, against eager."""

import pytest
import torch
import torch.nn.functional as F
from support.torchao_models import activations
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization import Float8Tensor, PerRow, PerTensor

import scaledmm

E4M3, FP4, F32 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float32
BOTH = "fused quantiser, B quantised and packed on each call"


def fp8(granularity):
    def product(x, y):
        a, b = (Float8Tensor.from_hp(each, granularity=granularity) for each in (x, y))
        return torch._scaled_mm(a.qdata, b.qdata.t(), a.scale, b.scale.t(), out_dtype=F32)

    return product


def mx(element, swizzle):
    def product(x, y):
        (a_scale, a), (b_scale, b) = (to_mx(each, element, 32, ScaleCalculationMode.RCEIL) for each in (x, y))
        arrange, recipe = to_blocked if swizzle.value else (lambda scales: scales), F.ScalingType.BlockWise1x32
        scales = arrange(a_scale), recipe, arrange(b_scale), recipe
        return F.scaled_mm(a.view(element), b.view(element).t(), *scales, swizzle, swizzle, output_dtype=F32)

    return product


def nvfp4(x, y):
    (a_scale, a), (b_scale, b) = nvfp4_quantize(x), nvfp4_quantize(y)
    return torch._scaled_mm(a.view(FP4), b.view(FP4).t(), to_blocked(a_scale), to_blocked(b_scale), out_dtype=F32)


def untransposed(x, y):
    """Its scales run along N, so this is no quantiser of B's rows."""
    a, b = (Float8Tensor.from_hp(each, granularity=PerRow()) for each in (x, y))
    return torch._scaled_mm(a.qdata, b.qdata.permute(0, 1), a.scale, b.scale.t(), out_dtype=F32)


class Products(torch.nn.Module):
    def __init__(self, *products):
        super().__init__()
        self.products = products

    def forward(self, pairs):
        return [product(*pair) for product, pair in zip(self.products, pairs, strict=True)]


def operands(n, k):
    """The rows' magnitudes differ, so that a scale from another row would show."""
    return activations(5, k), activations(n, k, seed=1) * torch.logspace(-2, 2, n).bfloat16()[:, None]


def kernels(model):
    return [call["kernel"] for call in model._executable.folder.manifest.calls]


def assert_equal_eager(results, module, pairs):
    with scaledmm.emulate():
        for got, wanted in zip(results, module(pairs), strict=True):
            torch.testing.assert_close(got / wanted.abs().amax(0), wanted / wanted.abs().amax(0), rtol=0, atol=2e-5)


def test_each_kind_of_rule_is_fused_on_both_sides():
    swizzles = F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE
    module = Products(fp8(PerRow()), fp8(PerTensor()), mx(FP4, swizzles[0]), mx(E4M3, swizzles[1]), nvfp4, untransposed)
    pairs = [operands(n, k) for n, k in ((37, 300), (70, 48), (40, 288), (33, 64), (48, 96), (32, 32))]
    model = scaledmm.compile(module, (pairs,), threads=2)
    assert [kernel.endswith(BOTH) for kernel in kernels(model)] == [True] * 5 + [False]
    assert_equal_eager(model(pairs), module, pairs)


@pytest.mark.parametrize("tosa", [False, True])
def test_verify_takes_it(tosa):
    report = scaledmm.verify(Products(fp8(PerRow())), ([operands(32, 64)],), tosa=tosa)
    assert report.ok, report
    assert any(row.kernel.endswith(BOTH) for row in report.rows) != tosa

"""Linears with high-precision activations get a matmul's kernels, in a checkpoint and in any program."""

import pytest
import torch
import torch.nn.functional as F
from support.checkpoints import error
from torch.export import Dim

import scaledmm
from scaledmm.formats import formats
from scaledmm.quantisation import layers
from scaledmm.quantisation.lazy import torch_dtype

N, K = 136, 288  # neither is a multiple of 128
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FORMATS = (formats.FP8_TENSOR, formats.FP8_ROW, formats.FP8_BLOCK, formats.MXFP8, formats.MXFP4, formats.NVFP4)


class Each(torch.nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def fill(layer, format):
    """Gives a layer random tensors, and returns the weight that they mean."""
    if format.element.per_byte == 2:
        codes = torch.randint(16, (N, K), dtype=torch.uint8)
        layer.weight = (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.float4_e2m1fn_x2)
        weight = FP4_VALUES[codes.long()]
    else:
        layer.weight = torch.randn(N, K).to(torch.float8_e4m3fn)
        weight = layer.weight.float()
    scale = format.scale
    layer.scales = torch.rand(scale.grid(N, K)).mul(4).exp2().to(torch_dtype(scale.dtype))
    layer.bias = torch.randn(N)
    if format.global_scale:
        layer.global_scale = torch.tensor([0.3])
    scales = layer.scales.float()[torch.arange(N) // (scale.block_rows or N)][
        :, torch.arange(K) // (scale.block_k or K)
    ]
    return weight * scales * (0.3 if format.global_scale else 1)


def calls(model):
    return model._executable.folder.manifest.calls


def test_each_weight_only_format():
    torch.manual_seed(0)
    module = Each(layers.WeightOnlyLinear(format.scale) for format in FORMATS)
    weights = list(map(fill, module, FORMATS))
    model = scaledmm.compile(module, (torch.randn(4, K),), dynamic_shapes=({0: Dim("rows")},), threads=1)
    for x in (torch.randn(1, K), torch.randn(19, K)):
        for got, layer, weight in zip(model(x), module, weights, strict=True):
            assert error(got, F.linear(x, weight, layer.bias)) < 1e-6
    assert len(calls(model)) == len(FORMATS) and not any("portable" in call["kernel"] for call in calls(model))


def test_a_static_activation_scale_with_a_weight_scale_a_row():
    torch.manual_seed(0)
    layer = layers.ScaledLinear(formats.FP8_ROW, "compressed-tensors.fp8_static")
    weight, x = fill(layer, formats.FP8_ROW), torch.randn(7, K)
    layer.scales, layer.calibration = layer.scales.T, torch.tensor([0.25])
    model = scaledmm.compile(layer, (x[:4],), dynamic_shapes=({0: Dim("rows")},), threads=1)
    assert error(model(x), F.linear((4 * x).to(torch.float8_e4m3fn).float() / 4, weight, layer.bias)) < 1e-6


@pytest.mark.parametrize(
    ("format", "rule", "bound"),
    [(formats.FP8_ROW, "fbgemm.fp8_row", torch.tensor([2.0])), (formats.FP8_BLOCK, "deepseek.fp8_block_ue8m0", None)],
)
def test_bounded_and_power_of_two_scales_in_a_tuned_kernel(format, rule, bound):
    torch.manual_seed(0)
    layer = layers.ScaledLinear(format, rule)
    fill(layer, format)
    layer.scales, layer.calibration = layers.scales_for_call(format, layer.scales), bound
    x = torch.randn(7, K) * torch.logspace(-1, 1, 7)[:, None]
    model = scaledmm.compile(layer, (x,), threads=1)
    with scaledmm.emulate():
        assert error(model(x), layer(x)) < 1e-6
    assert "portable" not in calls(model)[0]["kernel"]


class Products(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(24, 24)

    def forward(self, x):
        weight, bias, rows = self.linear.weight, self.linear.bias, x[0]
        described = self.linear(x), self.linear(rows[0]), x @ weight, rows.mm(weight.T), bias.addmm(rows, weight)
        return *described, bias.addmm(rows, weight, alpha=2), rows @ rows.T, rows @ bias


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
@pytest.mark.always("dtype0")
def test_only_plain_products_with_a_constant_matrix_are_described(dtype, bound):
    torch.manual_seed(0)
    module, x = Products().to(dtype).requires_grad_(False), torch.randn(3, 5, 24, dtype=dtype)
    model = scaledmm.compile(module, (x,), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},), threads=1)
    x = torch.randn(2, 7, 24, dtype=dtype)
    for got, wanted in zip(model(x), module.double()(x.double()), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, dtype) and error(got, wanted) < bound
    # An `addmm` with an alpha is taken apart in float32, so its weight stays a constant only in that type.
    assert len(calls(model)) == 5 + (dtype == torch.float32)

"""The op that checkpoints call for their experts, in every format."""

import pytest
import torch
from support.experts import Experts, Layers, ends_of

import scaledmm
from scaledmm.importer.custom_ops.checkpoints import linear

K = 160
# One token, experts without rows, an expert of several bands, rows past the last offset, and no rows at all.
ROUTINGS = [([1, 0, 0, 1], 0), ([0, 3, 2, 17], 0), ([5, 0, 301, 0], 3), ([0, 0, 0, 0], 2), ([0, 0, 0, 0], 0)]
CASES = {
    "tuned": [
        ("bfloat16", None),
        ("mxfp4", None),
        ("fp8_tensor", "compressed-tensors.fp8_tensor"),
        ("fp8_block", "transformers.fp8_block"),
        ("nvfp4", "modelopt.nvfp4"),
    ],
    "portable": [("mxfp4", None), ("fp8_tensor", "modelopt.fp8_static"), ("nvfp4", "modelopt.nvfp4")],
}


@pytest.fixture(scope="module", params=CASES)
def compiled(request):
    layers = Layers(Experts(format, 4, 137, K, rule, bias=format == "mxfp4") for format, rule in CASES[request.param])
    return layers, scaledmm.compile(layers.export(K), kernels=request.param, threads=2)


@pytest.mark.parametrize(("sizes", "tail"), ROUTINGS)
def test_each_expert_gets_its_rows(compiled, sizes, tail):
    layers, model = compiled
    layers.check(model, K, sizes, tail)


def test_bad_ends_are_clamped(compiled):
    layers, model = compiled
    x = torch.randn(6, K).bfloat16()
    for layer, got in zip(layers, model(x, torch.tensor([-5, 4, 2, 2**31 - 1], dtype=torch.int32)), strict=True):
        layer.assert_right(got, x, ends_of([0, 4, 0, 2]))


def test_eager_gives_a_linear_for_each_expert():
    layer, x = Experts("nvfp4", 3, 8, 32, bias=True), torch.randn(6, 32)
    own = [(layer.weight[g], layer.scales[g], layer.global_scale[g], layer.bias[g], 1, 16) for g in range(3)]
    expected = torch.cat([linear(x[:2], *own[0]), linear(x[2:5], *own[2]), torch.zeros(1, 8)])
    assert torch.equal(layer(x, ends_of([2, 0, 3])), expected)


def test_scales_of_the_wrong_shape_are_refused():
    layer = Experts("mxfp4", 3, 8, 64)
    layer.scales = layer.scales[:, :, :1]
    with pytest.raises(scaledmm.InvalidProgramError, match=r"scales is .* \[3, 8, 1\]; it must be .* \[3, 8, 2\]"):
        scaledmm.compile(layer, (torch.randn(6, 64), ends_of([2, 0, 3])))

"""Kernels that take A wide: to quantise it in the same pass, or to multiply it as it is."""

import pytest
import torch
from support.bits import every_value
from support.calls import E4M3, E5M2, E8M0, FP4, Call, assert_near_exact, assert_within_bound, draw
from support.cpu_kernels import compile_for, kernels_of
from torch.export import Dim

from scaledmm.formats.rules import RULES
from scaledmm.importer.custom_ops.checkpoints import linear
from scaledmm.importer.custom_ops.quantisers import quantise
from scaledmm.reference.product import Factor, Product

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
N, K = 45, 330


def export(layers, x):
    class Layers(torch.nn.ModuleList):
        def forward(self, x):
            return tuple(layer(x) for layer in self)

    return torch.export.export(Layers(layers), (x,), dynamic_shapes=({0: Dim.DYNAMIC},))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class WeightOnly(torch.nn.Module):
    def __init__(self, dtype, element, scale=None, block_rows=None, block_k=None, two_level=False):
        super().__init__()
        self.dtype, self.blocks = dtype, (block_rows, block_k)
        narrow = element.itemsize == 1
        weight = draw("mxfp4" if element == FP4 else "rowwise", 1, N, K, b=element).b if narrow else normal(N, K)
        grid = -(-N // (block_rows or N)), -(-K // (block_k or K))
        self.register_buffer("weight", weight if narrow else weight.to(element))
        self.register_buffer("scales", scale and normal(*grid).exp2().to(scale))
        self.register_buffer("outer", torch.tensor([0.37]) if two_level else None)
        self.register_buffer("bias", normal(N).to(dtype))

    def forward(self, x):
        return linear(x.to(self.dtype), self.weight, self.scales, self.outer, self.bias, *self.blocks)

    def product(self, x):
        scales = None if self.scales is None else self.scales.double().repeat_interleave(self.blocks[0] or N, 0)[:N]
        scales = scales if self.outer is None else scales * self.outer.double()
        return Product(Factor(x.to(self.dtype)), Factor(self.weight, scales, self.blocks[1]), self.bias, self.dtype)


WEIGHT_ONLY = {
    "avx512-bf16": [
        (BF16, FP4, E4M3, 1, 16, True),
        (F32, FP4, E8M0, 1, 32),
        (BF16, E4M3, BF16, 16, 128),
        (F32, E4M3, F32, 1),
        (BF16, BF16),
        (F16, F16),
    ],
    "avx2": [(F32, FP4, E4M3, 1, 16, True), (BF16, E5M2, BF16), (F32, BF16), (F32, F32)],
    "avx512-bf16 emulated": [(BF16, FP4, E8M0, 1, 32)],
}


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_weight_only_and_unquantised_linears(name):
    layers = [WeightOnly(*row) for row in WEIGHT_ONLY[name]]
    model = compile_for(name, export(layers, normal(5, K)))
    for m in 1, 2, 27:
        x = normal(m, K)
        x[1:2, 7], x[20:21, K - 1] = torch.nan, torch.inf
        for row, layer, got in zip(WEIGHT_ONLY[name], layers, model(x), strict=True):
            assert_near_exact(got, layer.product(x).exact(), (row, m))


class Quantised(torch.nn.Module):
    """B is the identity, so a result shows each quantised element times its scale."""

    def __init__(self, rule, recipe, k):
        super().__init__()
        self.rule, self.recipe = rule, recipe
        call = draw(recipe, 1, k, k, swizzle=0)
        ones = torch.eye(k, dtype=torch.uint8)
        identity = (2 * ones[:, ::2] + 32 * ones[:, 1::2]).view(FP4) if call.b.dtype == FP4 else ones.to(E4M3)
        self.register_buffer("weight", identity)
        self.register_buffer("scale", torch.ones(call.scale_b[0].shape).to(call.scale_b[0].dtype))
        self.register_buffer("g", torch.tensor([0.0123]))

    def call(self, x):
        a, scale = quantise(x, self.rule, self.g if RULES[self.rule].calibrated else None)
        outer = [self.g] * (self.recipe == "nvfp4_two_level")
        return Call(self.recipe, a, self.weight, [scale, *outer], [self.scale, *outer], result=F32)

    def forward(self, x):
        return self.call(x).run("aten")


QUANTISERS = {
    "avx512-bf16": {
        "torchao.fp8_tensor": "tensorwise",
        "torchao.fp8_row": "rowwise",
        "transformers.fp8_block": "1x128_1x128",
        "torchao.mxfp8_rceil": "mxfp8",
        "torchao.mxfp4_floor": "mxfp4",
        "torchao.nvfp4": "nvfp4_two_level",
    },
    "avx2": {"modelopt.fp8_static": "tensorwise", "compressed-tensors.nvfp4": "nvfp4_two_level"},
}


@pytest.mark.parametrize("name", QUANTISERS)
def test_a_fused_quantiser_gives_the_elements_and_scales_of_eager(name):
    k = 270
    layers = [Quantised(rule, recipe, k) for rule, recipe in QUANTISERS[name].items()]
    model = compile_for(name, export(layers, normal(5, k).to(BF16)))
    assert all("fused quantiser" in kernel for kernel in kernels_of(model))
    every = every_value(BF16).repeat(2)[: 243 * k].reshape(243, k)
    ordinary = normal(9, k).to(BF16)
    ordinary[3] = 0
    for x in every, ordinary, ordinary[:1]:
        for layer, got in zip(layers, model(x), strict=True):
            assert_within_bound(got, layer.call(x), edge_values=x is every)

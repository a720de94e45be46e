"""Whole models, high-precision activations, and unusual sizes."""

from dataclasses import replace

import pytest
import torch
from support import torchao_models
from support.calls import E4M3, E8M0, FP4, Matmuls, assert_near_exact, draw
from support.gpu import simulation
from support.gpu.builds import assert_all_within_bound, build
from support.gpu.simulation import as_tensor
from torch.export import Dim

import scaledmm
from scaledmm.importer.custom_ops.checkpoints import linear
from scaledmm.reference.product import Factor, Product

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


class WeightOnly(torch.nn.Module):
    def __init__(self, dtype, element, scale=None, block_rows=None, block_k=None, n=40, k=200):
        super().__init__()
        self.dtype, self.blocks, self.n = dtype, (block_rows, block_k), n
        random = torch.Generator().manual_seed(0)
        narrow = draw("mxfp4", 1, n, k).b if element == FP4 else None
        grid = -(-n // (block_rows or n)), -(-k // (block_k or k))
        self.register_buffer("weight", torch.randn(n, k, generator=random).to(element) if narrow is None else narrow)
        self.register_buffer("scales", scale and torch.randn(grid, generator=random).exp2().to(scale))

    def forward(self, x):
        return linear(x.to(self.dtype), self.weight, self.scales, None, None, *self.blocks)

    def check(self, x, got):
        scales = self.scales
        scales = None if scales is None else scales.double().repeat_interleave(self.blocks[0] or self.n, 0)[: self.n]
        product = Product(Factor(x.to(self.dtype)), Factor(self.weight, scales, self.blocks[1]), None, self.dtype)
        assert_near_exact(as_tensor(got, self.dtype), product.exact())


class Each(torch.nn.ModuleList):
    def forward(self, x):
        return tuple(layer(x) for layer in self)


FLOAT32 = "float32, as no 16-bit type holds both operands"


@pytest.mark.parametrize(
    ("target", "bf16", "f16"),
    [
        ("cuda:sm_80", "mma.sync bf16", "mma.sync f16"),
        ("rocm:gfx90a", "mfma bf16", FLOAT32),
        ("rocm:gfx1201", "wmma bf16", "wmma f16"),
    ],
)
@pytest.mark.always("gfx90a")
def test_high_precision_activations_use_16_bits_only_where_that_is_exact(target, bf16, f16, tmp_path):
    cases = {
        WeightOnly(BF16, FP4, E8M0, 1, 32): bf16,
        WeightOnly(F16, FP4, E4M3, 1, 16): f16,
        WeightOnly(BF16, E4M3, BF16, 16, 128): bf16,
        WeightOnly(BF16, BF16): bf16,
        WeightOnly(F32, FP4, E8M0, 1, 32): FLOAT32,
    }
    x = with_a_tiny_row()
    made = build(tmp_path, torch.export.export(Each(cases), (x,)), target)
    assert made.labels() == list(cases.values())
    for layer, got in zip(cases, simulation.run(made.folder, [(x,)], target).results[0], strict=True):
        layer.check(x, got)


def with_a_tiny_row(rows=3):
    """Its last row is subnormal in float16."""
    x = torch.randn(rows, 200, generator=torch.Generator().manual_seed(1))
    return torch.cat([x[:-1], x[-1:] * 1e-5])


def test_the_portable_kernel_keeps_float16s_subnormals_on_gfx90a(tmp_path):
    layer, x = WeightOnly(F16, F16, n=64), with_a_tiny_row(64)
    made = build(tmp_path, torch.export.export(layer, (x,)), "rocm:gfx90a", "portable")
    layer.check(x, simulation.run(made.folder, [(x,)], "rocm:gfx90a").results[0])


@pytest.mark.parametrize("constant", ["b", ""])
def test_no_wide_copy_of_the_weight_is_made(constant, tmp_path):
    module = Matmuls([draw("nvfp4", 1, 512, 512)], constant)
    run = simulation.run(build(tmp_path, module.export(), "a100").folder, [module.inputs()], "cuda:sm_80")
    assert_all_within_bound(run.results[0], module.calls)
    assert 512 * 512 // 2 <= run.largest_allocation < 512 * 512


class AnySize(torch.nn.Module):
    """The second result is never empty, so that every call reaches the device."""

    def forward(self, a, b, a_scale, b_scale, bias):
        return torch._scaled_mm(a, b.t(), a_scale, b_scale, bias, out_dtype=F32), bias + 1


@pytest.mark.parametrize("target", ["cuda:sm_89", "cuda:sm_90", "rocm:gfx950"])
@pytest.mark.always("sm_90")
def test_a_dynamic_n_and_a_dynamic_m_of_zero(target, tmp_path):
    calls = [draw("rowwise", m, n, 128, bias=F32, result=F32) for m, n in ((5, 7), (70, 150), (0, 9))]
    inputs = [(call.a, call.b, *call.scale_a, *call.scale_b, call.bias) for call in calls]
    m, n = Dim("m"), Dim("n")
    program = torch.export.export(AnySize(), inputs[0], dynamic_shapes=({0: m}, {0: n}, {0: m}, {1: n}, {0: n}))
    run = simulation.run(build(tmp_path, program, target).folder, inputs, target)
    assert_all_within_bound([product for product, _ in run.results], calls)


class Slices(torch.nn.Module):
    """Whole rows, and then an operand and a result at odd places in flat tensors."""

    def forward(self, a, b, a_scale, b_scale, flat):
        doubled, flat = a_scale * 2, flat ^ 1
        cut = flat[3:].view(a.dtype).view(a.shape)
        askew = torch._scaled_mm(cut, b.t(), a_scale, b_scale, out_dtype=F32)
        joined = torch.cat([doubled[:3, 0], askew.flatten()])
        return torch._scaled_mm(a[1:], b.t(), doubled[1:], b_scale, out_dtype=F32), joined, doubled.sum() + flat.sum()


def test_slices_reach_triton_as_aligned_as_it_was_promised(tmp_path):
    call = draw("rowwise", 70, 32, 128, result=F32)
    flat = torch.cat([torch.zeros(3, dtype=torch.uint8), call.a.view(torch.uint8).flatten() ^ 1])
    inputs = (call.a, call.b, *call.scale_a, *call.scale_b, flat)
    made = build(tmp_path, torch.export.export(Slices(), inputs), "h100")
    rows, joined, _ = simulation.run(made.folder, [inputs], "cuda:sm_90").results[0]
    expected = [replace(call, a=call.a[1:], scale_a=[call.scale_a[0][1:] * 2]), call]
    assert_all_within_bound([rows, joined[3:].reshape(70, 32)], expected)


@pytest.mark.parametrize(
    ("recipe", "target", "instruction"),
    [
        ("fp8_per_row", "cuda:sm_90", "wgmma fp8"),
        ("mxfp4", "cuda:sm_80", "mma.sync bf16"),
        ("mxfp8", "cuda:sm_100", "tcgen05.mma block-scaled"),
        ("nvfp4", "cuda:sm_120", "mma.sync block-scaled"),
    ],
)
def test_a_model_that_torchao_quantised(recipe, target, instruction, tmp_path):
    made = build(tmp_path, torchao_models.exported_mlp(recipe, rows=4, width=128), target)
    assert made.matrix_instructions() == [instruction] * 2
    x = torchao_models.activations(4, 128)
    with scaledmm.emulate():
        expected = torchao_models.quantised_mlp(recipe, 128)(x)
    got = as_tensor(simulation.run(made.folder, [(x,)], target).results[0], BF16)
    torch.testing.assert_close(got, expected, rtol=2**-7, atol=2**-14)

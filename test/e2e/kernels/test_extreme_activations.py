"""Activations at the ends of float32's range, against weights whose scales bring the results back into it."""

import pytest
import torch
from support.calls import E4M3, E5M2, E8M0, FP4, assert_near_exact, draw
from support.cpu_kernels import compile_for
from support.gpu import simulation
from support.gpu.builds import build

import scaledmm
from scaledmm.importer.custom_ops.checkpoints import linear
from scaledmm.importer.custom_ops.quantisers import quantise
from scaledmm.reference.product import Factor, Product

F32, BF16 = torch.float32, torch.bfloat16
N, K = 32, 256


class Layer(torch.nn.Module):
    """Its weights have the largest codes of their type among them, and are below 2^-12 once scaled."""

    def __init__(self, dtype, element, scale, block=None, two_level=False, rule=None):
        super().__init__()
        self.dtype, self.block, self.rule = dtype, block, rule
        random = torch.Generator().manual_seed(0)
        top = 6 if element == FP4 else torch.finfo(element).max
        values = torch.rand(N, K, generator=random) * top
        self.register_buffer("weight", draw("mxfp4", 1, N, K).b if element == FP4 else values.to(element))
        scales = torch.rand(N, K // (block or K), generator=random) + 0.5
        self.register_buffer("scales", (scales * (256 if two_level else 2.0**-13 / top)).to(scale))
        self.register_buffer("outer", torch.tensor([3e-8]) if two_level else None)

    def forward(self, x):
        return linear(x.to(self.dtype), self.weight, self.scales, self.outer, None, 1, self.block, self.rule)

    def check(self, x, got):
        a = Factor(x.to(self.dtype))
        if self.rule:
            elements, scales = quantise(x.to(self.dtype), self.rule, None)
            scales = scales.double().reshape(len(x), -1)
            a = Factor(elements, scales, K // scales.shape[1])
        scales = self.scales.double() * (1 if self.outer is None else self.outer.double())
        exact = Product(a, Factor(self.weight, scales, self.block), None, self.dtype).exact()
        assert_near_exact(got, exact, (self.dtype, self.weight.dtype, self.block, self.rule))


class Layers(torch.nn.ModuleList):
    def forward(self, x):
        return tuple(layer(x) for layer in self)


def activations(rows):
    x = torch.rand(rows, K, generator=torch.Generator().manual_seed(rows)) + 0.5
    x[0] *= 2e38
    x[1] *= 1e-28
    x[2, ::2] *= -1e35
    return x


FP8_BY_ROW, FP8_BY_BLOCK = Layer(BF16, E4M3, F32), Layer(BF16, E4M3, F32, 128)
NVFP4, IN_FLOAT32 = Layer(BF16, FP4, E4M3, 16, True), Layer(F32, E5M2, F32)
QUANTISED = Layer(BF16, E4M3, F32, rule="torchao.fp8_row")
ON_GPUS = [FP8_BY_ROW, FP8_BY_BLOCK, NVFP4, IN_FLOAT32, QUANTISED]
INT8 = "scaledmm.int8_block"
ON_CPUS = [*ON_GPUS, Layer(F32, FP4, E8M0, 32), Layer(F32, FP4, E4M3, 16, True, INT8)]
ON_CPUS += [Layer(F32, FP4, E8M0, 32, rule=INT8), Layer(F32, E4M3, F32, rule=INT8)]


@pytest.mark.parametrize("name", ["avx2", "portable", "sse2", "avx512-bf16", "avx512-bf16 emulated"])
@pytest.mark.always("avx2", "portable")
def test_no_sum_overflows_on_a_cpu(name):
    x = activations(5)
    program = torch.export.export(Layers(ON_CPUS), (x,))
    model = scaledmm.compile(program, kernels=name, threads=1) if name == "portable" else compile_for(name, program)
    for layer, got in zip(ON_CPUS, model(x), strict=True):
        layer.check(x, got)


@pytest.mark.parametrize("name", ["avx512-bf16", "avx512-bf16 emulated"])
def test_subnormal_activations_count_with_pairs_of_bfloat16(name):
    layer, x = Layer(BF16, E4M3, F32), activations(5)[3:] * 1e-39
    layer.scales *= 1e20
    layer.check(x, compile_for(name, torch.export.export(layer, (x,)))(x))


@pytest.mark.parametrize("rows", [3, 65])
@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942", "cuda:sm_89"])
@pytest.mark.always("sm_90-3")
def test_no_sum_overflows_on_a_gpu(target, rows, tmp_path):
    x = activations(rows)
    made = build(tmp_path, torch.export.export(Layers(ON_GPUS), (x,)), target)
    for layer, got in zip(ON_GPUS, simulation.run(made.folder, [(x,)], target).results[0], strict=True):
        layer.check(x, simulation.as_tensor(got, layer.dtype))


def test_a_gpu_decodes_a_low_precision_scale_that_spans_k(tmp_path):
    layer, x = Layer(BF16, E4M3, E8M0), activations(65)
    made = build(tmp_path, torch.export.export(layer, (x,)), "cuda:sm_80")
    layer.check(x, simulation.as_tensor(simulation.run(made.folder, [(x,)], "cuda:sm_80").results[0], BF16))

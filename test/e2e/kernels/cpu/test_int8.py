"""int8 activations beside FP4 weights, and int8 weights."""

import re
from unittest import mock

import numpy as np
import pytest
import torch
from support.calls import E4M3, E8M0, FP4, assert_near_exact
from support.cpu_kernels import ISAS, compile_for, instruction_set, kernels_of
from support.experts import Experts, Layers
from torch.export import Dim

import scaledmm
from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.importer.custom_ops.checkpoints import linear
from scaledmm.kernels.cpu import isa
from scaledmm.reference.product import Factor, Product
from scaledmm.targets import cpu

RULE = "scaledmm.int8_block"
ROWS, N, K = 27, 45, 350  # K ends in part of a block, in the second chunk
FORMATS = {"nvfp4": (E4M3, 16), "odd nvfp4": (E4M3, 16), "mxfp4": (E8M0, 32)}


def by_hand(x):
    """A scale for each 32 values, and the nearest whole multiples of it."""
    values = np.pad(x.float().numpy(), ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    scales = np.abs(values).max(2, keepdims=True) / np.float32(127)
    with np.errstate(invalid="ignore"):
        codes = np.nan_to_num(np.rint(values / scales)).reshape(len(x), -1)[:, : x.shape[1]]
    return Factor(torch.from_numpy(codes), torch.from_numpy(scales[..., 0]).double(), 32)


class Linear(torch.nn.Module):
    def __init__(self, format, dtype):
        super().__init__()
        random, self.dtype = torch.Generator().manual_seed(1), dtype
        self.k = k = K - 16 * (format == "odd nvfp4")  # whose last block has no partner under A's scale
        self.rule = None if format == "int8" else RULE
        scale, self.block = FORMATS.get(format, (torch.float32, None))
        weight = torch.randint(256, (N, k // 2 if self.block else k), dtype=torch.uint8, generator=random)
        weight[0], weight[1], weight[2] = 0x77, 0xFF, 0x80  # FP4's +6 and -6, and int8's least
        self.register_buffer("weight", weight.view(FP4 if self.block else torch.int8))
        self.register_buffer("scales", torch.randn(N, -(-k // (self.block or k)), generator=random).exp2().to(scale))
        self.register_buffer("outer", torch.tensor([0.37]) if format == "nvfp4" else None)
        self.register_buffer("bias", torch.randn(N, generator=random).to(dtype))

    def forward(self, x):
        x = x[:, : self.k].to(self.dtype)
        return linear(x, self.weight, self.scales, self.outer, self.bias, 1, self.block, self.rule)

    def product(self, x):
        scales, x = self.scales.double() * (1 if self.outer is None else self.outer.double()), x.to(self.dtype)
        a = (by_hand if self.rule else Factor)(x[:, : self.k])
        return Product(a, Factor(self.weight, scales, self.block), self.bias, self.dtype)


class Linears(torch.nn.ModuleList):
    def __init__(self, formats=("nvfp4", "mxfp4", "int8")):
        super().__init__([Linear(format, torch.bfloat16 if format == "int8" else torch.float32) for format in formats])

    def forward(self, x):
        return tuple(layer(x) for layer in self)

    def export(self, dynamic=False):
        return torch.export.export(self, (activations(ROWS),), dynamic_shapes=({0: Dim("rows")},) if dynamic else None)

    def check(self, model, rows=(ROWS,)):
        for x in map(activations, rows):
            for index, (layer, got) in enumerate(zip(self, model(x), strict=True)):
                assert_near_exact(got, layer.product(x).exact(), (index, len(x)))


def activations(rows):
    """Two rows give the largest sums that 16 bits must hold. Later ones have ties, zeros and special values."""
    x = torch.randn(max(rows, 9), K, generator=torch.Generator().manual_seed(rows))
    x[0, :128], x[1, :128] = 3.0, -3.0
    x[2] = torch.arange(K) % 32 * 4 + 0.5
    x[2, ::32] = 127
    x[3, 32:96], x[4, 7], x[5, K - 1] = 0, torch.nan, torch.inf
    x[6] *= 1e-30
    x[7] *= 1e25
    return x[:rows]


FUSED = "int8, fused quantiser"
KERNELS = {
    "avx2": {"nvfp4": FUSED, "mxfp4": FUSED, "int8": "f32"},
    "avx512-vnni emulated": {"mxfp4": FUSED, "int8a8": FUSED},
    "neon-dot emulated": {"odd nvfp4": FUSED},
    "neon-i8mm emulated": {"nvfp4": FUSED},
    "sse2": {"nvfp4": "f32, fused quantiser"},
}


@pytest.mark.parametrize("name", KERNELS)
def test_each_way_of_summing_is_within_the_bound(name):
    layers, dynamic = Linears(KERNELS[name]), name == "avx2"  # a static M compiles one kind of tile
    model = compile_for(name, layers.export(dynamic))
    assert [kernel.split(" ", 1)[1] for kernel in kernels_of(model)] == list(KERNELS[name].values())
    layers.check(model, (1, 2, ROWS) if dynamic else [ROWS])


def test_the_256_bit_vnni_kernel_is_within_the_bound():
    """Where the host lacks AVX-VNNI, LLVM gives the same intrinsic AVX-512's encoding."""
    target = "cpu:alderlake"
    if "avxvnni" not in cpu.host_features():
        instruction_set("avx512-vnni")
        target = "cpu"
    layers = Linears(("nvfp4", "int8a8"))
    with mock.patch.object(isa, "best_for", lambda target: ISAS["avx-vnni"]):
        model = scaledmm.compile(layers.export(), target=target, threads=1)
    assert kernels_of(model) == [f"avx-vnni {FUSED}"] * 2
    layers.check(model)


def test_a_laptop_gets_vnni_in_its_own_encoding(tmp_path):
    options = Options(targets.resolve("cpu:alderlake"), dump_dir=tmp_path / "dump")
    program = torch.export.export(Linears(["mxfp4"]), (activations(1),))
    pipeline.build(pipeline.read(program, options), options, tmp_path / "model")
    assembly = "".join(path.read_text() for path in options.dump_dir.glob("*.s"))
    assert len(re.findall(r"\{vex\}\s+vpdpbusd", assembly)) == assembly.count("vpdpbusd") >= 16
    assert not re.search(r"%zmm|%[xy]mm(1[6-9]|[23]\d)|%k\d|\{evex\}|\{1to", assembly)


def test_eager_and_the_portable_kernel_are_within_the_bound():
    layers = Linears()
    layers.check(layers)
    layers.check(scaledmm.compile(layers.export(), kernels="portable"))


def test_experts_take_int8_activations_too():
    layers = Layers([Experts("mxfp4", 3, 20, 96, RULE, bias=True)])
    model = scaledmm.compile(layers.export(96), threads=1)
    assert kernels_of(model)[0].endswith("fused quantiser")
    layers.check(model, 96, [1, 0, 9])

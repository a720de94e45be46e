"""The operations that a GPU's quantiser takes in, and those that it must leave, against eager."""

import pytest
import torch
import torch.nn.functional as F
from support.calls import E4M3, E8M0, FP4
from support.checkpoints import error
from support.gpu import simulation
from support.gpu.builds import build
from support.row_operations import WIDTH, Blocks
from torch.export import Dim

import scaledmm
from scaledmm.formats.rules import RULES
from scaledmm.importer.custom_ops.quantisers import quantise
from scaledmm.runtime.artifact import folder as artifact

RECIPES = {(1, 32): "BlockWise1x32", (1, 16): "BlockWise1x16", (1, 128): "BlockWise1x128", (1, None): "RowWise"}


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942"])
@pytest.mark.always("gfx942")
def test_norms_residuals_and_what_crosses_rows(target, tmp_path):
    torch.manual_seed(0)
    module, inputs = Blocks().requires_grad_(False), [(torch.randn(batch, 5, WIDTH),) for batch in (2, 13)]
    made = build(tmp_path, torch.export.export(module, inputs[0], dynamic_shapes=({0: Dim.DYNAMIC},)), target)
    for (x,), results in zip(inputs, simulation.run(made.folder, inputs, target).results, strict=True):
        assert max(map(error, results, module(x))) < 1e-5


class Quantised(torch.nn.Module):
    """The weight is an identity, so each result shows one code times its scale."""

    def __init__(self, rules):
        super().__init__()
        self.rules = rules
        self.g, eye = torch.nn.Buffer(torch.tensor([0.37])), torch.eye(WIDTH)
        self.fp8, self.fp4 = (
            torch.nn.Buffer(eye.to(E4M3)),
            torch.nn.Buffer((eye[:, ::2] * 2 + eye[:, 1::2] * 32).byte().view(FP4)),
        )
        for name, dtype, columns in ("mx", E8M0, 5), ("nv", E4M3, 10), ("block", torch.float32, 2):
            self.register_buffer(name, torch.ones(WIDTH, columns).to(dtype))
        self.row = torch.nn.Buffer(torch.ones(1, WIDTH))

    def forward(self, x):
        return [self._product(x, RULES[name]) for name in self.rules]

    def _product(self, x, rule):
        elements, scales = quantise(x, rule.name, self.g if rule.calibrated else None)
        block = rule.scale.block_rows, rule.scale.block_k
        recipe = getattr(F.ScalingType, RECIPES.get(block, "TensorWise"))
        ones = {32: self.mx, 16: self.nv, 128: self.block}.get(block[1], self.row if block[0] else self.row[:, :1])
        weight = self.fp4 if elements.dtype == FP4 else self.fp8
        return F.scaled_mm(elements, weight.t(), scales, recipe, ones, recipe, output_dtype=torch.float32)


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx950"])
@pytest.mark.always("sm_90")
def test_each_kind_of_quantiser_gives_eager_s_codes(target, tmp_path):
    rules = ["torchao.mxfp4_rceil", "compressed-tensors.mxfp8", "torchao.nvfp4", "transformers.fp8_block"]
    module = Quantised([*rules, "torchao.fp8_row", "compressed-tensors.fp8_tensor", "modelopt.fp8_static"])
    x = torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 1, 6)[:, None]
    made = build(tmp_path, torch.export.export(module, (x,)), target)
    assert not any("pass of its own" in label for label in made.labels())
    with scaledmm.emulate():
        for got, wanted in zip(simulation.run(made.folder, [(x,)], target).results[0], module(x), strict=True):
            assert len(wanted.unique()) > 30 and torch.equal(torch.tensor(got), wanted)


class NormedToken(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.scale = torch.nn.Buffer(torch.randn(16, width).to(E4M3)), torch.nn.Buffer(torch.rand(1, 16))

    def forward(self, x):
        residual = x + x.flip(-1)
        elements, scales = quantise(F.rms_norm(residual, x.shape[-1:]), "torchao.fp8_row", None)
        rows = F.ScalingType.RowWise
        return residual, F.scaled_mm(elements, self.weight.t(), scales, rows, self.scale, rows, output_dtype=x.dtype)


def test_a_token_s_quantiser_is_shared_among_blocks_that_each_reduce_its_row(tmp_path):
    torch.manual_seed(0)
    module, x = NormedToken(2400), torch.randn(1, 2400)
    made = build(tmp_path, torch.export.export(module, (x,)), "rocm:gfx942")
    launches = artifact.read(made.folder).manifest.launches
    assert [launch.grid for name, launch in launches.items() if name.startswith("quantise")] == ["1 x 10"]
    with scaledmm.emulate():
        assert max(map(error, simulation.run(made.folder, [(x,)], "rocm:gfx942").results[0], module(x))) < 1e-5

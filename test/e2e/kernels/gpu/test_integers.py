"""MXINT8, MXFP6, int8 and TOSA's rule on GPUs: each recipe's layer with its quantiser, at few rows and many."""

import pytest
import torch
from support import mx_layers
from support.checkpoints import error
from support.gpu import simulation
from support.gpu.builds import build

import scaledmm
from scaledmm.quantisation import linears
from scaledmm.quantisation.conversions import CONVERSIONS, INT8_HEAD
from scaledmm.quantisation.lazy import Lazy

N, K = 40, 300  # both end in part of a block


def rounded(conversion):
    layer = linears.quantised(Lazy.of(torch.randn(N, K)), "layer", conversion)
    for name, tensor in layer.tensors.items():
        layer.module.__dict__.pop(name)
        layer.module.register_buffer(name, tensor.load())
    return layer.module


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = rounded(INT8_HEAD)

    def forward(self, x):
        return self.layer(x.bfloat16())


LAYERS = {
    "mx": lambda: [mx_layers.linear(recipe, N, K) for recipe in mx_layers.RECIPES],
    "fp4": lambda: [rounded(CONVERSIONS["nvfp4a8"]), rounded(CONVERSIONS["mxfp4a8"]), Head()],
    "tosa": lambda: [rounded(CONVERSIONS[recipe].for_tosa) for recipe in ("mxfp8", "mxfp4")],
    "experts": lambda: [mx_layers.Experts(recipe, N, K) for recipe in ("mxint8", "mxfp6a8")],
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_each_recipe_equals_eager(target, layers, tmp_path):
    torch.manual_seed(0)
    module, batches = mx_layers.Each(LAYERS[layers]()), [torch.randn(m, K) for m in (1, 65)]
    with scaledmm.emulate():
        program = torch.export.export(module, (batches[1],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        wanted = [module(x) for x in batches]
    target = f"{'cuda' if target.startswith('sm') else 'rocm'}:{target}"
    made = build(tmp_path, program, target)
    assert not any("portable" in label or "float32" in label for label in made.labels()), made.labels()
    assert layers == "experts" or not any("pass of its own" in label for label in made.labels())
    for results, expected in zip(
        simulation.run(made.folder, [(x,) for x in batches], target).results, wanted, strict=True
    ):
        for got, eager in zip(results, expected, strict=True):
            assert error(simulation.as_tensor(got, eager.dtype), eager) < (1e-6 if eager.itemsize == 4 else 2**-8)

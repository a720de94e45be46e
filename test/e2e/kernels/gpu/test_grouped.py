"""Grouped matmuls on each kind of GPU, executed in the interpreters."""

import pytest
import torch
from support.experts import Experts, ends_of
from support.gpu import simulation
from support.gpu.builds import build
from support.grouped_calls import GroupedLayer, draw_grouped

K = 160
# One token; then several tasks for one expert, and rows past the last offset; then enough rows for the other tile.
ROUTINGS = [([1, 0, 1], 0), ([0, 19, 2], 2), ([131, 0, 3], 1)]


def as_bfloat16(bits):
    return torch.from_numpy(bits.view("i2")).view(torch.bfloat16)


@pytest.mark.parametrize(
    ("target", "format", "rule", "label"),
    [
        ("cuda:sm_80", "mxfp4", None, "decoded to bfloat16"),
        ("cuda:sm_90", "fp8_block", "transformers.fp8_block", "wgmma fp8"),
        ("cuda:sm_120", "nvfp4", "modelopt.nvfp4", "mma.sync block-scaled"),
        ("rocm:gfx942", "fp8_tensor", "compressed-tensors.fp8_tensor", "mfma fp8"),
    ],
)
@pytest.mark.always("sm_90", "sm_80")
def test_experts(tmp_path, target, format, rule, label):
    layer = Experts(format, 3, 70, K, rule, bias=rule is None)
    calls = [(torch.randn(sum(sizes) + tail, K).bfloat16(), ends_of(sizes)) for sizes, tail in ROUTINGS]
    program = torch.export.export(layer, calls[1], dynamic_shapes=({0: torch.export.Dim("rows")}, None))
    made = build(tmp_path, program, target)
    assert made.labels()[0].startswith(f"{label} by Triton")
    for call, got in zip(calls, simulation.run(made.folder, calls, target).results, strict=True):
        layer.assert_right(as_bfloat16(got), *call, sum_error=2.0**-10 * (target == "cuda:sm_90"))


class Positional(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *tensors):
        return self.layer(dict(zip(self.layer.inputs(*self.layer.call), tensors, strict=True)))


@pytest.mark.parametrize(
    ("target", "recipe", "cut", "constant"),
    [
        ("cuda:sm_100", "mxfp8", "M", False),
        ("rocm:gfx950", "mxfp4", "M", True),
        ("rocm:gfx1201", "rowwise", "K", False),
        ("cuda:sm_90", "mxfp4", "K", False),
    ],
)
@pytest.mark.always("gfx950")
def test_pytorchs_op(tmp_path, target, recipe, cut, constant):
    call = draw_grouped(recipe, cut, [64, 0, 32, 32] if (recipe, cut) == ("mxfp4", "K") else [18, 0, 3], tail=2)
    layer = GroupedLayer(call, constant)
    inputs = tuple(layer.inputs(call).values())
    made = build(tmp_path, torch.export.export(Positional(layer), inputs), target)
    assert "portable" not in made.labels()[0]
    call.assert_right(as_bfloat16(*simulation.run(made.folder, [inputs], target).results))

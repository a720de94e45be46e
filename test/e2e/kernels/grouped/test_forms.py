"""PyTorch's grouped matmuls in all four forms, against one plain call for each group."""

import pytest
import torch
import torch.nn.functional as F
from support.grouped_calls import GroupedLayer, draw_grouped

import scaledmm

V1, V2 = torch._scaled_grouped_mm, F.scaled_grouped_mm
# The recipe, the cut, whether B is constant, and the op.
CASES = {
    "tuned": [
        ("nvfp4_two_level", "M", True, V2),
        ("mxfp8", "M", False, V1),
        ("rowwise", "N", False, V2),
        ("rowwise", "none", True, V1),
        ("mxfp4", "K", False, V2),
    ],
    "portable": [("mxfp4", "M", True, V2), ("rowwise", "K", False, V2)],
}


def along(cut, sizes, tail):
    """Groups along K are whole blocks, and export holds a dynamic N to multiples of 8."""
    if cut == "K":
        return [size * 32 for size in sizes], tail * 32
    return sizes, tail + (-(sum(sizes) + tail) % 8 if cut == "N" else 0)


class Calls(torch.nn.ModuleList):
    def forward(self, given):
        return [layer(tensors) for layer, tensors in zip(self, given, strict=True)]


class Compiled:
    def __init__(self, kernels):
        self.cases = CASES[kernels]
        calls = self.calls([3, 9, 2], 2)
        self.layers = Calls(GroupedLayer(call, *case[2:]) for call, case in zip(calls, self.cases, strict=True))
        shapes = ([layer.dynamic_shapes() for layer in self.layers],)
        program = torch.export.export(self.layers, (self.inputs(calls),), dynamic_shapes=shapes)
        self.model = scaledmm.compile(program, kernels=kernels, threads=2)

    def calls(self, sizes, tail):
        return [draw_grouped(recipe, cut, *along(cut, sizes, tail), m=16) for recipe, cut, *_ in self.cases]

    def inputs(self, calls):
        return [layer.inputs(call) for layer, call in zip(self.layers, calls, strict=True)]


@pytest.fixture(scope="module")
def tuned():
    return Compiled("tuned")


@pytest.fixture(scope="module")
def portable():
    return Compiled("portable")


@pytest.mark.parametrize(("sizes", "tail"), [([1, 0, 1], 0), ([0, 131, 6], 3), ([0, 0, 0], 2)])
@pytest.mark.parametrize("kernels", CASES)
def test_each_group_is_a_plain_call(request, kernels, sizes, tail):
    compiled = request.getfixturevalue(kernels)
    calls = compiled.calls(sizes, tail)
    for call, got in zip(calls, compiled.model(compiled.inputs(calls)), strict=True):
        call.assert_right(got)


@pytest.mark.parametrize(
    ("case", "offs", "message"),
    [
        (0, [4, 3, 9], "must not fall, and must lie from 0 to M"),
        (1, [-1, 3, 9], "must not fall"),
        (2, [1, 3, 2**31 - 1], "from 0 to N"),
        (4, [32, 64, 1024], "from 0 to K"),
        (4, [32, 48, 64], "multiples of the block, 32"),
    ],
)
def test_bad_offsets_are_refused(tuned, case, offs, message):
    inputs = tuned.inputs(tuned.calls([3, 3, 3], 0))
    inputs[case]["offs"] = torch.tensor(offs, dtype=torch.int32)
    with pytest.raises(scaledmm.InputError, match=message):
        tuned.model(inputs)


@pytest.mark.parametrize(("kernels", "case"), [("tuned", 0), ("tuned", 4), ("portable", 0)])
def test_scales_that_are_too_short_for_the_offsets_are_refused(request, kernels, case):
    compiled = request.getfixturevalue(kernels)
    inputs = compiled.inputs(compiled.calls([3, 3, 3], 0))
    inputs[case]["a_scale"] = inputs[case]["a_scale"][:, :2].clone()
    with pytest.raises(scaledmm.InputError, match="scale_a is too short for these offs"):
        compiled.model(inputs)

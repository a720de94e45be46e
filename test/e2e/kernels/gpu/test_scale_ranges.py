"""E8M0 scales that no bfloat16 could hold an element times, on the GPUs that decode MX formats."""

from dataclasses import replace

import pytest
import torch
from support.calls import E5M2, E8M0, Matmuls, assert_near_exact, draw, swizzled
from support.experts import Experts, Layers, ends_of
from support.gpu import simulation
from support.gpu.builds import assert_all_within_bound, build
from support.gpu.simulation import as_tensor

from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.driver import inspection
from scaledmm.importer.custom_ops.checkpoints import linear
from scaledmm.reference.linears import read_weight_only

F32, BF16, K, RULE = torch.float32, torch.bfloat16, 128, "torchao.mxfp4_rceil"
REMARK = "scales may be extreme"


def scales(rows, codes, swizzle=0):
    return swizzled(torch.tensor(codes, dtype=torch.uint8).repeat(rows, 1).view(E8M0), swizzle)


def with_scales(call, a, b):
    return replace(call, scale_a=[scales(len(call.a), a, call.swizzle)], scale_b=[scales(len(call.b), b, call.swizzle)])


def cancelling(recipe, m, **types):
    """In the last block the scales' product, 2^254, meets zeros. One row has a NaN scale."""
    call = with_scales(draw(recipe, m, 16, K, swizzle=0, result=F32, **types), [0, 254, 1, 254], [254, 0, 252, 254])
    call.a.view(torch.uint8).view(m, 4, -1)[:, 3] = 0
    call.scale_a[0].view(torch.uint8)[2, 1] = 255
    return call


TARGETS = ["cuda:sm_80", "cuda:sm_90", "rocm:gfx90a", "rocm:gfx942", "rocm:gfx1201", "cuda:sm_89"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.always("sm_90")
def test_scales_that_cancel_with_few_rows_and_many(target, tmp_path):
    module = Matmuls([cancelling("mxfp4", 5), cancelling("mxfp8", 65, a=E5M2)], ["b", ""])
    made = build(tmp_path, module.export(), target)
    assert_all_within_bound(simulation.run(made.folder, [module.inputs()], target).results[0], module.calls)
    assert all(REMARK in label for label in made.labels())


def of_size(rows, size):
    return (torch.rand(rows, K, generator=torch.Generator().manual_seed(rows)) * 2 - 1).mul(size).bfloat16()


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942"])
@pytest.mark.always("sm_80")
def test_experts_with_extreme_scales_and_the_largest_activations(target, tmp_path):
    """The last layer is an ordinary one, whose quantiser rounds some values up to 2^128."""
    layers = Layers(Experts("mxfp4", 2, 16, K, rule) for rule in (None, RULE, RULE))
    for layer, code in zip(layers, (0, 0, 100), strict=True):
        layer.scales.view(torch.uint8)[1] = code
        layer.scales.view(torch.uint8)[0] = 100
    inputs = of_size(5, 3.3e38), ends_of([2, 3])
    made = build(tmp_path, torch.export.export(layers, inputs), target)
    for layer, got in zip(layers, simulation.run(made.folder, [inputs], target).results[0], strict=True):
        layer.assert_right(as_tensor(got, BF16), *inputs)
    assert [REMARK in label for label in made.labels()] == [True, True, False]


class Linear(torch.nn.Module):
    def __init__(self, code, rule=None, dtype=BF16):
        super().__init__()
        self.weight, self.scales = map(torch.nn.Buffer, (draw("mxfp4", 1, 16, K).b, scales(16, [code] * 4)))
        self.rule, self.dtype = rule, dtype

    def arguments(self, x):
        return x.to(self.dtype), self.weight, self.scales, None, None, 1, 32, self.rule


class Linears(torch.nn.ModuleList):
    def forward(self, *inputs):
        return tuple(linear(*layer.arguments(x)) for layer, x in zip(self, inputs, strict=True))


@pytest.mark.parametrize("m", [5, 65])
@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942", "cuda:sm_89"])
@pytest.mark.always("sm_90-5")
def test_linears_whose_activations_make_up_for_the_weight(target, m, tmp_path):
    """The last one is ordinary, and its quantiser rounds some values up to 2^128."""
    huge, tiny = of_size(m, 3.3e38), of_size(m, 2.0**-100)
    layers = Linears([Linear(0), Linear(254), Linear(254, dtype=F32), Linear(254, RULE), Linear(100, RULE)])
    inputs = huge, tiny, tiny.clone(), tiny.clone(), huge.clone()
    made = build(tmp_path, torch.export.export(layers, inputs), target)
    for layer, x, got in zip(layers, inputs, simulation.run(made.folder, [inputs], target).results[0], strict=True):
        assert_near_exact(as_tensor(got, layer.dtype), read_weight_only(*layer.arguments(x)).exact(), layer.scales[0])
    assert [REMARK in label for label in made.labels()] == [True] * 4 + [False]


def test_inspect_names_the_matmuls_that_lose_their_usual_kernel():
    """The padding of swizzled scales is not looked at, nor is the scale of a block of zeros."""
    ordinary = with_scales(draw("mxfp4", 5, 16, K, swizzle=1), [127] * 4, [27, 143, 255, 127])
    ordinary.scale_b[0].view(torch.uint8)[-1] = 254
    zeros = replace(with_scales(ordinary, [127] * 4, [127, 0, 127, 127]), b=ordinary.b.clone())
    zeros.b.view(torch.uint8)[:, 16:32] = 0x88
    nearly_zeros = replace(zeros, b=zeros.b.clone())
    nearly_zeros.b.view(torch.uint8)[15, 31] = 0x10
    calls = [ordinary, zeros, nearly_zeros, with_scales(ordinary, [254] * 4, [127] * 4), draw("mxfp4", 5, 16, K)]
    program = Matmuls(calls, ["ab"] * 4 + ["b"]).export()

    def remarks(target):
        return [REMARK in row["kernel"] for row in inspection.rows(program, Options(targets.resolve(target)))]

    assert remarks("h100") == [False, False, True, True, True]
    assert remarks("b200") == remarks("cpu") == [False] * 5

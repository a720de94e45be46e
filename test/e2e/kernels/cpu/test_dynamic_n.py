"""A B whose rows are counted only by a call. It is packed, or quantised and packed, on each call."""

import pytest
import torch
import torch.nn.functional as F
from support.calls import RECIPES, Matmuls, assert_within_bound, draw
from support.cpu_kernels import compile_for, kernels_of
from support.grouped_calls import GroupedLayer, draw_grouped
from support.memory import exit_status, sanitised
from torch.export import Dim

import scaledmm
from scaledmm.importer.custom_ops.quantisers import quantise

# M and N: ragged panels, whole ones, more than one a workgroup, and none.
SIZES = ((5, 71), (1, 1), (13, 32), (1, 129), (2, 1100), (3, 0), (0, 7))
K = 294
CASES = {
    "two": [("nvfp4", 1), ("rowwise", 0)],
    "every recipe": [(name, recipe.swizzles[0]) for name, recipe in RECIPES.items()],
    "other layouts": [("mxfp4", 0), ("mxfp4", 2), ("mxfp8", 3), ("nvfp4", 0)],
}


def drawn(case, m, n):
    options = {"values": "special", "bias": torch.bfloat16, "result": torch.float32}
    return [draw(recipe, m, n, K, swizzle=swizzle, **options) for recipe, swizzle in CASES[case]]


def with_dynamic_m_and_n(case):
    """Only the axes that follow from M or N differ between two examples."""
    module = Matmuls(drawn(case, 261, 390), constant="")
    pairs = zip(module.inputs(), module.inputs(drawn(case, 5, 7)), strict=True)
    shapes = tuple({axis: Dim.DYNAMIC for axis in range(x.dim()) if x.shape[axis] != y.shape[axis]} for x, y in pairs)
    return module, torch.export.export(module, module.inputs(), dynamic_shapes=(shapes,))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["avx2", "avx512-bf16"])
@pytest.mark.always("avx2-two")
def test_any_n_is_within_the_bound_and_its_buffers(name, case):
    module, program = with_dynamic_m_and_n(case)
    with sanitised():
        model = compile_for(name, program)
    batches = [drawn(case, m, n) for m, n in SIZES]
    assert exit_status(model, list(map(module.inputs, batches))) == 0
    for calls in batches:
        for got, call in zip(model(*module.inputs(calls)), calls, strict=True):
            assert_within_bound(got, call, edge_values=not got.numel())


@pytest.mark.parametrize(
    ("recipe", "cut"), [("rowwise", "M"), ("mxfp8", "M"), ("nvfp4_two_level", "M"), ("rowwise", "N")]
)
@pytest.mark.always("rowwise-M")
def test_groups_that_share_a_dynamic_size(recipe, cut):
    """A cut along N swaps the operands, so there it is M that the kernel takes for its N."""

    def grouped(size):
        return draw_grouped(recipe, cut, [3, 0, 9], 4, **{"n" if cut == "M" else "m": size})

    layer, side = GroupedLayer(grouped(400)), "b" if cut == "M" else "a"
    given = layer.inputs(grouped(400))
    shapes = {name: {1: Dim.DYNAMIC} if name in (side, f"{side}_scale") else None for name in given}
    with sanitised():
        model = compile_for("avx2", torch.export.export(layer, (given,), dynamic_shapes=(shapes,)))
    calls = list(map(grouped, (16, 48, 1104)))
    assert exit_status(model, [(layer.inputs(call),) for call in [*calls, grouped(0)]]) == 0
    for call in calls:
        call.assert_right(model(layer.inputs(call)))


class Scores(torch.nn.Module):
    def forward(self, x, y):
        (a, of_a), (b, of_b) = (quantise(each, "compressed-tensors.mxfp8", None) for each in (x, y))
        recipe = F.ScalingType.BlockWise1x32
        return F.scaled_mm(a, b.t(), of_a, recipe, of_b, recipe, output_dtype=torch.float32)


def test_a_b_that_is_quantised_on_each_call():
    torch.manual_seed(0)
    x, keys = torch.randn(2, 64), [torch.randn(n, 64) * torch.logspace(-2, 2, n)[:, None] for n in (37, 2, 96)]
    model = scaledmm.compile(Scores(), (x, keys[0]), dynamic_shapes=(None, {0: Dim.DYNAMIC}), threads=2)
    assert kernels_of(model)[0].endswith("B quantised and packed on each call")
    with scaledmm.emulate():
        for y in keys:
            size = y.abs().amax(1)
            torch.testing.assert_close(model(x, y) / size, Scores()(x, y) / size, rtol=0, atol=2e-5)

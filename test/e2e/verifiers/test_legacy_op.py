"""`torch._scaled_mm` compiles to the same numbers as the newer op with the same scales."""

from dataclasses import replace

import pytest
import torch
from support.calls import RECIPES, Matmuls, assert_within_bound, draw, swizzled
from torchao.prototype.mx_formats.utils import to_blocked

import scaledmm
from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.ir import dialect

ONE_LEVEL = [name for name, recipe in RECIPES.items() if len(recipe.a) == 1]
BLOCKS_OF_128 = [name for name in ONE_LEVEL if "128" in name]


def test_recipes_that_only_shapes_tell_apart_with_a_dynamic_m():
    calls = [draw(name, 5, 130, 528, bias=torch.float32) for name in ("rowwise", *BLOCKS_OF_128)]
    module = Matmuls(calls, form="legacy")
    model = scaledmm.compile(module.export(dynamic_m=True))
    for rows in 3, 200:
        taller = [call.with_rows(rows) for call in calls]
        for got, call in zip(model(*module.inputs(taller)), taller, strict=True):
            assert_within_bound(got, call)


def test_every_recipe_with_a_constant_a_and_b_passed_at_run_time():
    calls = [draw(name, 130, 130, 160) for name in ONE_LEVEL]
    module = Matmuls(calls, constant="a", form="legacy")
    for got, call in zip(scaledmm.compile(module.export())(*module.inputs()), calls, strict=True):
        assert_within_bound(got, call)


def test_reoriented_scales_of_a_constant_b_stay_constant():
    module = Matmuls([draw(name, 5, 130, 528) for name in BLOCKS_OF_128], form="legacy")
    options = Options(targets.resolve("cpu"))
    program = pipeline.read(module.export(), options)
    pipeline.describe(program, options)
    operands = [dialect.description_of(operation).b for operation in program.operations(dialect.MATMUL)]
    assert [operand.constant for operand in operands] == [True] * len(BLOCKS_OF_128)


def test_plain_scales_are_read_only_when_the_user_says_so():
    module = Matmuls([draw("mxfp4", 128, 128, 128, swizzle=0)], form="legacy")  # both layouts have 512 scales
    program = module.export()
    assert "v1_scales" in scaledmm.check(program)[0].reason
    for refuses in scaledmm.compile, scaledmm.verify:
        with pytest.raises(scaledmm.UnsupportedProgramError, match=r"fit both\. Pass v1_scales"):
            refuses(program)
    (got,) = scaledmm.compile(program, v1_scales="unswizzled")(*module.inputs())
    assert_within_bound(got, module.calls[0])


class Swizzling(torch.nn.Module):
    """Swizzles A's plain scales, or a constant B's. At these sizes, the result has a shape that plain scales have."""

    def __init__(self, swizzle, of):
        super().__init__()
        self.swizzle, self.of, self.call = swizzle, of, draw("mxfp8", 128, 256, 256, swizzle=0)
        self.b, (scale_a,), (scale_b,) = torch.nn.Buffer(self.call.b), self.call.scale_a, self.call.scale_b
        self.scale_b = torch.nn.Buffer(scale_b if of == "b" else swizzled(scale_b, 1).flatten())
        self.inputs = self.call.a, scale_a if of == "a" else swizzled(scale_a, 1).flatten()

    def forward(self, a, scale_a):
        scales = (self.swizzle(scale_a), self.scale_b) if self.of == "a" else (scale_a, self.swizzle(self.scale_b))
        return torch._scaled_mm(a, self.b.t(), *scales, out_dtype=torch.bfloat16)


def in_one_step(scales, axes=(0, 3, 2, 1, 4)):
    return scales.view(-1, 4, 32, 2, 4).permute(axes).reshape(scales.shape)


def test_the_graphs_own_swizzle_tells_however_it_is_spelled():
    def layout(swizzle, of):
        module = Swizzling(swizzle, of)
        return scaledmm.check(module, module.inputs)[0].layout

    assert {layout(swizzle, of) for swizzle in (to_blocked, in_one_step) for of in "ab"} == {"32_4_4"}
    assert layout(lambda scales: in_one_step(scales, (0, 3, 1, 2, 4)), "a") == ""


def test_a_swizzle_in_the_graph_needs_no_option_on_any_path():
    module = Swizzling(to_blocked, "b")
    assert scaledmm.verify(module, module.inputs, kernels="portable").ok
    assert_within_bound(torch.compile(module, backend="scaledmm")(*module.inputs), module.call)


def test_at_k_0_only_the_older_op_adds_its_bias():
    call = replace(draw("tensorwise", 3, 16, 0), bias=torch.arange(16.0).bfloat16())
    module = Matmuls([call, call], form=["legacy", "aten"])
    older, newer = scaledmm.compile(module.export())(*module.inputs())
    assert torch.equal(older, call.bias.expand(3, 16))
    assert torch.equal(newer, torch.zeros(3, 16, dtype=torch.bfloat16))

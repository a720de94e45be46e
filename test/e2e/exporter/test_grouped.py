"""The TOSA of grouped matmuls: valid for Arm's validator, and right in Arm's reference model."""

import math
import re

import numpy as np
import pytest
import torch
from support.calls import FP4
from support.grouped_calls import GroupedLayer, draw_grouped
from support.tosa_tools import NUMPY, argument_types, run_reference_model, validate
from torchao.quantization import Float8Tensor, PerRow
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

import scaledmm
from scaledmm.cli.main import main


def emit(folder, call, *flags, dynamic=False):
    layer = GroupedLayer(call, constant=call.cut == "M")
    shapes = (layer.dynamic_shapes(),) if dynamic else None
    scaledmm.save_program(
        torch.export.export(layer, (layer.inputs(call),), dynamic_shapes=shapes), folder / "model.pt2"
    )
    status = main(["compile", str(folder / "model.pt2"), "--emit", "tosa", "-o", str(folder / "out.mlir"), *flags])
    if status == 0:
        validate(text := (folder / "out.mlir").read_text())
    return status or text


def plain_scales(call):
    """As the notes ask for them: undone for each group on its own."""
    factors = [each.product().a for each in (*call.groups, call.tail) if len(each.a)]
    outer = [float(each.scale_a[1]) if each.scale_a[1:] else 1 for each in (*call.groups, call.tail) if len(each.a)]
    return torch.cat([factor.scales / by for factor, by in zip(factors, outer, strict=True)]).to(
        call.tail.scale_a[0].dtype
    )


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp4", "nvfp4_two_level"])
def test_arms_model_gives_each_group_its_rows(tmp_path, recipe):
    call = draw_grouped(recipe, "M", [3, 0, 6], tail=2)
    text, given = emit(tmp_path, call), call.tensors()
    tensors = [given["a"], plain_scales(call), *given.get("a_global", ()), given["offs"]]
    arrays = [
        raw if tensor.dtype == FP4 else raw.view(NUMPY.get(element, np.int32)).reshape(shape)
        for tensor, (shape, element) in zip(tensors, argument_types(text), strict=True)
        for raw in [tensor.flatten().view(torch.uint8).numpy()]
    ]
    (raw,) = run_reference_model(text, arrays, 1)
    call.assert_right(torch.from_numpy(raw).view(torch.bfloat16).reshape(11, 48))
    assert text.count('"tosa.matmul_t_block_scaled"') == (0 if recipe == "nvfp4_two_level" else 3)
    assert max(math.prod(map(int, sizes.split("x")[:-1])) for sizes in re.findall(r"tensor<([\dx]+x)", text)) == 48 * 96


@pytest.mark.parametrize(
    ("cut", "dynamic", "flags", "note"),
    [("M", True, ("--tosa-op", "matmul_t"), "the numbers from 0 to M - 1"), ("K", False, (), "each piece of K")],
)
def test_what_cannot_be_written_whole_has_a_function(tmp_path, cut, dynamic, flags, note):
    call = draw_grouped("mxfp8", cut, [32, 64], tail=32)
    assert emit(tmp_path, call, dynamic=dynamic) == 3
    assert note in emit(tmp_path, call, "--matmuls-only", *flags, dynamic=dynamic)


def test_the_groups_share_one_quantiser():
    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            weight, rows = torch.randn(3, 16, 32).bfloat16(), QuantizeTensorToFloat8Kwargs(granularity=PerRow())
            quantised = Float8Tensor.from_hp(weight, granularity=PerRow(), act_quant_kwargs=rows)
            self.weight = torch.nn.Parameter(quantised, requires_grad=False)

        def forward(self, x, offs):
            return torch._grouped_mm(x, self.weight.transpose(-2, -1), offs)

    inputs = torch.randn(6, 32).bfloat16(), torch.tensor([2, 2, 6], dtype=torch.int32)
    program = torch.export.export(Experts(), inputs)
    assert scaledmm.verify(program, inputs, tosa=True).ok

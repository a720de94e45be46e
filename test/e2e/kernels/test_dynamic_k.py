"""Matmuls whose K only a call knows."""

import pytest
import torch
from support.calls import Matmuls, assert_within_bound, draw

import scaledmm

CASES = [("nvfp4_two_level", {}), ("1x128_128x128", {"bias": torch.bfloat16}), ("rowwise", {})]


def calls(m, k):
    return [draw(recipe, m, 140, k, **options) for recipe, options in CASES]


@pytest.fixture(scope="module")
def compiled():
    module = Matmuls(calls(150, 1100), constant="", form=["aten", "functional", "legacy"])
    shapes = torch.export.ShapesCollection()
    for tensor in module.inputs():
        shapes[tensor] = {axis: torch.export.Dim.AUTO for axis, size in enumerate(tensor.shape) if size not in (140, 2)}
    return module, scaledmm.compile(module, module.inputs(), dynamic_shapes=shapes)


@pytest.mark.parametrize(("m", "k"), [(3, 2), (17, 256), (130, 650)])
def test_one_model_takes_every_k(compiled, m, k):
    module, model = compiled
    for got, call in zip(model(*module.inputs(drawn := calls(m, k))), drawn, strict=True):
        assert_within_bound(got, call)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (6 + 1, lambda scales: scales.t().contiguous(), "scale_a must be"),
        (1, lambda scales: scales[:-4], "a_scale has the wrong number of elements"),
    ],
)
def test_sizes_are_checked_on_each_call(compiled, index, change, message):
    module, model = compiled
    inputs = list(module.inputs(calls(3, 650)))
    inputs[index] = change(inputs[index])
    with pytest.raises(scaledmm.InputError, match=message):
        model(*inputs)

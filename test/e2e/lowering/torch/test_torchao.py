"""torchao's models compile as they come, with their quantisers fused and op by op."""

import pytest
import torch
from support import torchao_models
from support.torchao_models import RECIPES, activations
from torch import nn

import scaledmm

WIDTH = 96  # its scales need padding along K


def linear(recipe):
    """One layer, so that no rounding of a sum reaches another quantiser."""
    torch.manual_seed(0)
    return torchao_models.quantise(nn.Sequential(nn.Linear(WIDTH, 48)).bfloat16(), recipe, activations(64, WIDTH))


def assert_as_eager(compiled, model, x):
    with scaledmm.emulate():
        expected = model(x)
    got = compiled(x)
    # Only the order of the float32 sum is free, which seldom shows in bfloat16. One wrong code changes a whole row.
    assert (got != expected).float().mean() < 0.01
    torch.testing.assert_close(got, expected, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.always("mxfp8", "fp8_per_row")
def test_a_static_batch_op_by_op(recipe):
    model, x = linear(recipe), activations(10, WIDTH).reshape(2, 5, WIDTH)
    assert_as_eager(scaledmm.compile(model, (x,), kernels="portable"), model, x)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("kernels", "example", "batches"), [("portable", 200, (129, 300)), ("tuned", 32, (1, 128, 300))]
)
@pytest.mark.always("tuned-32-batches1-mxfp4", "tuned-32-batches1-fp8_per_tensor", "portable-200-batches0-nvfp4")
def test_a_dynamic_batch(recipe, kernels, example, batches):
    model, shapes = linear(recipe), ({0: torch.export.Dim.DYNAMIC},)
    compiled = scaledmm.compile(model, (activations(example, WIDTH),), dynamic_shapes=shapes, kernels=kernels)
    for rows in batches:
        assert_as_eager(compiled, model, activations(rows, WIDTH, seed=rows))


def test_a_named_batch_that_spans_128_rows_is_refused_with_the_cure():
    with pytest.raises(scaledmm.UnsupportedProgramError, match=r"mark the batch Dim\.DYNAMIC"):
        scaledmm.compile(linear("mxfp8"), (activations(8, WIDTH),), dynamic_shapes=({0: torch.export.Dim("rows")},))

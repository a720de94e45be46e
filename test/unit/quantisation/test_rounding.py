"""The rounding methods, against ml_dtypes' casts and the error of a layer's output."""

import ml_dtypes
import numpy as np
import pytest
import torch

from scaledmm.formats import dtypes
from scaledmm.quantisation import rounding, weights
from scaledmm.quantisation.conversions import CONVERSIONS
from scaledmm.quantisation.statistics import Statistics
from scaledmm.reference.linears import read_weight_only

RECIPES = ["nvfp4a8", "mxfp4a8", "mxfp6a8", "mxint8a8", "mxfp8", "fp8"]


@pytest.mark.parametrize("name", ["float4_e2m1fn_x2", "float6_e2m3fn", "float8_e4m3fn"])
def test_nearest_values_with_their_ties(name):
    element, kind = dtypes.BY_NAME[name], getattr(ml_dtypes, name.removesuffix("_x2"))
    top = float(ml_dtypes.finfo(kind).max)
    x = torch.cat([torch.arange(-4096, 4097) / 2048 * scale for scale in (2.0**-8, 1, 4, 256)])
    wanted = x.clamp(-top, top).numpy().astype(kind).astype(np.float32)
    assert torch.equal(weights.nearest_values(x, element), torch.from_numpy(wanted))


def stood_for(weight, recipe, method, statistics=None):
    """What the reference makes of the stored bytes."""
    conversion = CONVERSIONS[recipe]
    found, format = rounding.method(method)(weight, conversion, statistics), conversion.format
    outer = weights.global_scale(weight) if format.global_scale else None
    block = format.scale.block_rows, format.scale.block_k
    product = read_weight_only(weight, found.elements, found.scales, outer, None, *block, None, format.named_element)
    values = product.b.values().float()
    assert found.values is None or torch.allclose(found.values, values, rtol=1e-6, atol=0)
    return values


def layer(k, rows=2048):
    """A weight with a block and a row of zeros, and correlated inputs of which one is always zero."""
    generator = torch.Generator().manual_seed(0)
    weight, mixing = torch.randn(24, k, generator=generator), torch.randn(k, k, generator=generator)
    weight[0], weight[1, :32], mixing[:, 5] = 0, 0, 0
    x = torch.randn(2 * rows, k, generator=generator) * 0.9 ** torch.arange(k) @ mixing
    statistics = Statistics.empty(k, "cpu")
    statistics.add(x[:rows], None)
    return weight, statistics, x[rows:]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_search_is_no_worse_in_any_row(recipe):
    weight, _, _ = layer(88)
    nearest, searched = ((stood_for(weight, recipe, method) - weight).norm(dim=1) for method in ("nearest", "search"))
    assert (searched <= nearest * 1.00001).all()
    assert recipe != "nvfp4a8" or searched.norm() < 0.9 * nearest.norm()


@pytest.mark.parametrize("recipe", RECIPES)
def test_feedback_cuts_the_error_on_unseen_inputs(recipe):
    weight, statistics, x = layer(88)
    plain, fed = (stood_for(weight, recipe, *how) - weight for how in (["search"], ["gptq", statistics]))
    assert (x @ fed.T).norm() < 0.8 * (x @ plain.T).norm()


def test_a_few_rows_or_one_huge_row_do_no_harm():
    weight, statistics, x = layer(96)
    few = layer(96, rows=2)[1]
    statistics.add(torch.cat([x[:8], torch.full((1, 96), 1e6)]), None)
    errors = [stood_for(weight, "nvfp4a8", *how) - weight for how in (["search"], ["gptq", few], ["gptq", statistics])]
    plain, from_few, with_huge = ((x @ error.T).norm() for error in errors)
    assert from_few < 1.05 * plain and with_huge < 0.8 * plain

"""The GPU check's seeded calls of any recipe, and the check of a result.

calls = [draw("mxfp4", 5, 48, 96, bias=torch.bfloat16), draw("rowwise", 3, 16, 40, result=torch.float32)]
module = Matmuls(calls)
model = scaledmm.compile(module.export(dynamic_m=True))
taller = [call.with_rows(130) for call in calls]
for got, call in zip(model(*module.inputs(taller)), taller, strict=True):
    assert_within_bound(got, call)
"""

import numpy as np
import torch
from support.expectations import assert_finite_and_distinct

from scaledmm.gpu_check.calls import E4M3, E5M2, E8M0, FP4, FP8, RECIPES, Call, draw, swizzled
from scaledmm.gpu_check.matmuls import Matmuls
from scaledmm.reference import floats

__all__ = ["E4M3", "E5M2", "E8M0", "FP4", "FP8", "RECIPES", "Call", "Matmuls", "draw", "swizzled"]


def assert_within_bound(got, call, edge_values=False):
    """Holds a result to the documented bound around the call's exact value. A NumPy array may hold its bits.

    `edge_values` says that the call is meant to give mostly NaNs, infinities or equal values.
    """
    if isinstance(got, np.ndarray):
        assert got.itemsize == call.result.itemsize, f"{call}: the result is {got.dtype}"
        got = torch.tensor(got.view(f"i{got.itemsize}")).view(call.result)
    assert (got.dtype, got.shape) == (call.result, (len(call.a), len(call.b))), f"{call}: got {got.dtype} {got.shape}"
    assert_near_exact(got, call.product().exact(), call, edge_values)


def assert_near_exact(got, exact, what="the result", edge_values=False):
    """The same for any op whose reference gives an `Exact`."""
    if not edge_values:
        assert_finite_and_distinct(floats.round_once(exact.value, exact.dtype), what)
    errors = exact.errors(got)
    if (errors > 1).any():
        at = tuple(int(index) for index in torch.unravel_index(errors.argmax(), errors.shape))
        raise AssertionError(
            f"{what}: {int((errors > 1).sum())} of {errors.numel()} elements are outside the bound; at {at}, "
            f"got {got[at].item()} for {exact.value[at].item()}, which is {errors[at]:.3g} times the bound"
        )

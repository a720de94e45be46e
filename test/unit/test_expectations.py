"""The check that a comparison could have failed."""

from dataclasses import replace

import pytest
import torch
from support.calls import assert_within_bound, draw
from support.expectations import assert_finite_and_distinct

from scaledmm.gpu_check.cases import dynamic_rows, every_recipe


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2, torch.nan, torch.inf, torch.nan], "only 2 of 5 expected values are finite"),
        ([448.0] * 6, "6 expected values take 1 forms"),
        ([0.0] * 100 + list(range(20)), "one 101 times"),
    ],
)
def test_values_that_show_little_are_refused(values, message):
    with pytest.raises(AssertionError, match=message):
        assert_finite_and_distinct(torch.tensor(values))


def test_a_matmul_of_nans_does_not_pass_for_right():
    call = draw("mxfp8", 1, 48, 160).with_rows(1, values="spoiled")
    with pytest.raises(AssertionError, match="only 0 of 48"):
        assert_within_bound(call.product().result(), call)


def test_each_case_for_gpus_tells_a_wrong_order_along_k():
    for call in *every_recipe().calls, *dynamic_rows().calls:
        assert_within_bound(call.product().result(), call)
        turned = call.a.view(torch.uint8).roll(4, 1).view(call.a.dtype)
        with pytest.raises(AssertionError, match="outside the bound"):
            assert_within_bound(replace(call, a=turned).product().result(), call)

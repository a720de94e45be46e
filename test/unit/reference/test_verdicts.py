"""The reference accepts and refuses the same calls as the operator's contract."""

import json
from pathlib import Path

import pytest
import torch
from support.calls import E4M3, draw

import scaledmm
from scaledmm import InvalidProgramError, UnsupportedProgramError, reference

CALLS = json.loads((Path(__file__).parents[2] / "fixtures" / "calls.json").read_text())
ERRORS = {"invalid": InvalidProgramError, "unsupported": UnsupportedProgramError}


def zeros(spec):
    dtype = getattr(torch, spec["dtype"])
    if dtype.itemsize == 1:
        return torch.zeros(spec["shape"], dtype=torch.uint8).view(dtype)
    return torch.zeros(spec["shape"], dtype=dtype)


def run(call):
    sides = [each for x in "ab" for each in ([zeros(scale) for scale in call[f"scale_{x}"]], call[f"recipe_{x}"])]
    bias, dtype = call["bias"] and zeros(call["bias"]), call["out_dtype"] and getattr(torch, call["out_dtype"])
    a, b, swizzles = zeros(call["a"]), zeros(call["b"]), (call["swizzle_a"], call["swizzle_b"])
    return reference.scaled_mm(a, b, *sides, *swizzles, bias, dtype, call["contraction_dim"])


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call["name"])
def test_verdict(call):
    if call["verdict"] == "valid":
        assert list(run(call).shape) == [call["a"]["shape"][0], call["b"]["shape"][1]]
    else:
        with pytest.raises(ERRORS[call["verdict"]]):
            run(call)


def test_a_wrong_shape_is_answered_with_the_right_one():
    a, b, scale_a, recipe_a, (scale_b,), recipe_b, *_ = draw("1x128_128x128", 4, 256, 640).functional_arguments()
    with pytest.raises(InvalidProgramError, match=r"scale_b has shape \[5, 2\]; it must be \[8, 2\]"):
        reference.scaled_mm(a, b, scale_a, recipe_a, scale_b[:5], recipe_b)
    with pytest.raises(InvalidProgramError, match="scale_recipe_a holds a Tensor"):
        reference.scaled_mm(a, b, scale_a, scale_b, recipe_a, recipe_b)


def test_the_older_op_refuses_what_has_no_meaning():
    a, b, scale_a, scale_b, *_ = draw("rowwise", 4, 16, 32).legacy_arguments()
    with scaledmm.emulate():
        with pytest.raises(InvalidProgramError, match="fit no recipe"):
            torch._scaled_mm(a, b, scale_a[:3], scale_b)
        with pytest.raises(UnsupportedProgramError, match="scale_result"):
            torch._scaled_mm(a, b, scale_a, scale_b, scale_result=torch.ones(1), out_dtype=E4M3)

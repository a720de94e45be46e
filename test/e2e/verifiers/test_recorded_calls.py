"""The calls of fixtures/calls.json, exported from PyTorch: each gets its verdict, and the valid ones run."""

import functools

import pytest
import torch
from support.calls import assert_near_exact
from support.specs import RECORDED

import scaledmm
from scaledmm.reference.contract import read_v2

EXPORTABLE = [spec for spec in RECORDED if spec.get("exportable", True)]
if torch.__version__ >= "2.15":  # tracing refuses another contraction_dim itself
    EXPORTABLE = [spec for spec in EXPORTABLE if not spec["why"].startswith("U3")]


def with_verdict(verdict):
    return [spec for spec in EXPORTABLE if spec["verdict"] == verdict]


def random_tensor(given, is_scale=False):
    dtype, shape = getattr(torch, given["dtype"]), given["shape"]
    if dtype == torch.float4_e2m1fn_x2:
        return torch.randint(256, shape, dtype=torch.uint8).view(dtype)
    return (2 ** (torch.rand(shape) * 3 - 3) if is_scale else torch.randn(shape)).to(dtype)


def random_tensors(spec):
    scales = [[random_tensor(scale, is_scale=True) for scale in spec[f"scale_{side}"]] for side in "ab"]
    a, b, bias = (spec[name] and random_tensor(spec[name]) for name in ("a", "b", "bias"))
    return {"a": a, "scale_a": scales[0]}, {"b": b, "scale_b": scales[1], "bias": bias}


class Layer(torch.nn.Module):
    def __init__(self, spec, weights):
        super().__init__()
        self.spec, self.weights = spec, weights

    def arguments(self, activations):
        given = self.spec | self.weights | activations
        given["out_dtype"] = given["out_dtype"] and getattr(torch, given["out_dtype"])
        names = "a b scale_a recipe_a swizzle_a scale_b recipe_b swizzle_b bias out_dtype contraction_dim"
        return [given[name] for name in names.split()]

    def forward(self, activations):
        return torch.ops.aten._scaled_mm_v2(*self.arguments(activations))


class Calls(torch.nn.Module):
    """A layer for each call, under the call's name. B, its scales and the bias are constants."""

    def __init__(self, specs):
        super().__init__()
        torch.manual_seed(0)
        self.inputs = {}
        for spec in specs:
            self.inputs[spec["name"]], weights = random_tensors(spec)
            self.add_module(spec["name"], Layer(spec, weights))

    def forward(self, inputs):
        return {name: layer(inputs[name]) for name, layer in self.named_children()}


@functools.cache
def exported(verdict):
    module = Calls(with_verdict(verdict))
    return module, torch.export.export(module, (module.inputs,))


def faults(error):
    """The layer and the rule of each line of the message."""
    return {(line.split("'")[1], line.split("): ", 1)[1].partition(":")[0]) for line in str(error).splitlines()}


def recorded_faults(verdict):
    return {(spec["name"], spec["why"].partition(":")[0]) for spec in with_verdict(verdict)}


def test_check_reports_every_invalid_call_by_layer_and_rule():
    with pytest.raises(scaledmm.InvalidProgramError) as raised:
        scaledmm.check(exported("invalid")[1])
    assert faults(raised.value) == recorded_faults("invalid")


def test_check_returns_the_unsupported_calls_that_compile_refuses():
    program = exported("unsupported")[1]
    calls = scaledmm.check(program)
    assert {(call.layer, call.reason.partition(":")[0]) for call in calls} == recorded_faults("unsupported")
    assert {(call.verdict, call.file) for call in calls} == {("unsupported", __file__)}
    with pytest.raises(scaledmm.UnsupportedProgramError) as raised:
        scaledmm.compile(program)
    assert faults(raised.value) == recorded_faults("unsupported")


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
@pytest.mark.always("tuned")
def test_every_valid_call_matches_the_reference(kernels):
    module, program = exported("valid")
    results = scaledmm.compile(program, kernels=kernels)(module.inputs)
    assert len(results) == sum(spec["verdict"] == "valid" for spec in RECORDED)
    for name, layer in module.named_children():
        product = read_v2(*layer.arguments(module.inputs[name]), False)
        expected = product.result()
        assert (results[name].dtype, results[name].shape) == (expected.dtype, expected.shape), name
        assert_near_exact(results[name], product.exact(), name, edge_values=product.a.k == 0)

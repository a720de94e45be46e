"""Training: torchao's FP8 layers under the back end, and its MXFP8 layers under `emulate`."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torchao.float8 import convert_to_float8_training
from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear

import scaledmm
from scaledmm.dynamo import modules


@pytest.fixture
def constants(monkeypatch):
    """How many constants each compiled piece had."""
    counts, compile_graph = [], modules.compile_graph

    def counting(graph, constants, *rest):
        counts.append(len(constants))
        return compile_graph(graph, constants, *rest)

    monkeypatch.setattr(modules, "compile_graph", counting)
    return counts


def test_the_examples_loss_follows_eagers_and_nothing_compiles_twice(constants):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/fp8_training.py"))
    assert example["compiled"] == pytest.approx(example["eager"], rel=0.02)
    assert example["compiled"][-1] < example["compiled"][0] / 4
    assert constants == [0] * 5  # a piece for each matmul


def gradients(model, *inputs):
    output = model(*inputs)
    return torch.autograd.grad(output, [x for x in inputs if x.requires_grad], torch.ones_like(output).cumsum(1))


def test_a_frozen_weight_is_a_constant_in_both_directions(constants):
    layer = convert_to_float8_training(torch.nn.Sequential(torch.nn.Linear(32, 48, bias=False))).requires_grad_(False)
    x = torch.randn(16, 32, requires_grad=True)
    torch.testing.assert_close(gradients(torch.compile(layer, backend="scaledmm"), x), gradients(layer, x))
    assert constants == [1, 1]


def test_the_gradients_of_unquantised_experts():
    def experts(x, weight, ends):
        return F.grouped_mm(x, weight.mT, offs=ends)

    x, weight = (torch.randn(shape).bfloat16().requires_grad_() for shape in [(24, 32), (3, 16, 32)])
    inputs = x, weight, torch.tensor([8, 8, 24], dtype=torch.int32)
    torch.testing.assert_close(
        gradients(torch.compile(experts, backend="scaledmm"), *inputs), gradients(experts, *inputs)
    )


def test_mxfp8_trains_under_emulate_and_only_there():
    layer, x = MXFP8Linear(64, 96, bias=False, dtype=torch.bfloat16), torch.randn(32, 64).bfloat16().requires_grad_()
    weight = copy.deepcopy(layer.weight)
    with scaledmm.emulate():
        got = torch.autograd.grad(layer(x).square().sum(), [x, layer.weight])
    for found, exact in zip(got, torch.autograd.grad(F.linear(x, weight).square().sum(), [x, weight]), strict=True):
        assert 0.005 < (found - exact).norm() / exact.norm() < 0.08  # the error of E4M3's three bits
    with pytest.raises(AssertionError, match="needs triton"):
        layer(x)

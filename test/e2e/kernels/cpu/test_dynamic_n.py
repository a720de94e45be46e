"""A B whose rows are counted only by a call. It is packed, or quantised and packed, on each call."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.calls import assert_within_bound, draw
from support.cpu_kernels import compile_for, kernels_of
from support.memory import exit_status, sanitised
from torch.export import Dim

import scaledmm
from scaledmm.importer.custom_ops.quantisers import quantise

SIZES = ((5, 70), (1, 1), (13, 32), (2, 1100))  # M and N: ragged panels, whole ones, and more than one a workgroup
K = 294


def drawn(m, n):
    options = {"values": "special", "bias": torch.bfloat16, "swizzle": 0}
    return [draw("nvfp4", m, n, K, **options), draw("rowwise", m, n, K, result=torch.float32, **options)]


def inputs_of(calls):
    return ([(call.a, call.b, call.scale_a[0], call.scale_b[0], call.bias) for call in calls],)


class Products(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, operands):
        pairs = zip(self.calls, operands, strict=True)
        return [replace(call, a=a, b=b, scale_a=[x], scale_b=[y], bias=c).run() for call, (a, b, x, y, c) in pairs]


@pytest.mark.parametrize("name", ["avx2", "avx512-bf16"])
@pytest.mark.always("avx2")
def test_any_n_is_within_the_bound_and_its_buffers(name):
    examples, rows = drawn(*SIZES[0]), {0: Dim.DYNAMIC}
    shapes = [(rows,) * 5, (rows, rows, rows, {1: Dim.DYNAMIC}, rows)]
    program = torch.export.export(Products(examples), inputs_of(examples), dynamic_shapes=(shapes,))
    with sanitised():
        model = compile_for(name, program)
    cases = [drawn(m, n) for m, n in SIZES]
    assert exit_status(model, list(map(inputs_of, cases))) == 0
    for calls in cases:
        for got, call in zip(model(*inputs_of(calls)), calls, strict=True):
            assert_within_bound(got, call)


class Scores(torch.nn.Module):
    def forward(self, x, y):
        (a, of_a), (b, of_b) = (quantise(each, "compressed-tensors.mxfp8", None) for each in (x, y))
        recipe = F.ScalingType.BlockWise1x32
        return F.scaled_mm(a, b.t(), of_a, recipe, of_b, recipe, output_dtype=torch.float32)


def test_a_b_that_is_quantised_on_each_call():
    torch.manual_seed(0)
    x, keys = torch.randn(2, 64), [torch.randn(n, 64) * torch.logspace(-2, 2, n)[:, None] for n in (37, 2, 96)]
    model = scaledmm.compile(Scores(), (x, keys[0]), dynamic_shapes=(None, {0: Dim.DYNAMIC}), threads=2)
    assert kernels_of(model)[0].endswith("B quantised and packed on each call")
    with scaledmm.emulate():
        for y in keys:
            size = y.abs().amax(1)
            torch.testing.assert_close(model(x, y) / size, Scores()(x, y) / size, rtol=0, atol=2e-5)

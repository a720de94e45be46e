"""Copying the nodes of an earlier call gives the graph that `torch.export` gives by tracing each."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

import scaledmm
from scaledmm.importer.branches.graphs import is_same_graph
from scaledmm.importer.exporting import export, repeats
from scaledmm.importer.graphs.origins import origin_of


class Layer(torch.nn.Module):
    def __init__(self, step, number):
        super().__init__()
        self.step, self.number, self.linear = step, number, torch.nn.Linear(16, 16, dtype=torch.bfloat16)

    def forward(self, x):
        return self.step(self, x)


def written_through_a_view(layer, x):
    y = layer.linear(x)
    y.view(-1).mul_(2)
    return y.to(y.dtype).relu_()


def by_layout(layer, x):
    y = (x.t().contiguous().t() if layer.number == 1 else x) + 1
    return (y if y.is_contiguous() else -y).contiguous()


def by_gradient(layer, x):
    with torch.set_grad_enabled(layer.number != 1):
        y = layer.linear(x)
    return y + 1 if y.requires_grad and not y.is_leaf else y - 1


def by_autocast(layer, x):
    with torch.autocast("cpu", torch.float16, enabled=layer.number == 1):
        return layer.linear(x).bfloat16()


def by_data(layer, x):
    return x + x[x[:, 0] > 0].sum(0) + x.nonzero().sum()


STEPS = {
    "alike": lambda layer, x: F.layer_norm(layer.linear(x), (16,)).reshape(len(x.shape), -1, 8).view(x.shape),
    "numbers": lambda layer, x: x * [1, 1.0, True, 1][layer.number] / [0.0, -0.0][layer.number % 2],
    "twice": lambda layer, x: (y := x + 1) * (x + 1 if layer.number % 2 else y),
    "several": lambda layer, x: torch.cat([x.topk(8).values, x.chunk(2, 1)[layer.number % 2]], 1),
    "constants": lambda layer, x: -x + float(torch.tensor(float(layer.number)) + 1),
    "sizes": lambda layer, x: torch.cat([x, x])[: x.shape[0] + layer.number % 2] * x.shape[0],
    **{step.__name__: step for step in (written_through_a_view, by_layout, by_gradient, by_autocast, by_data)},
    "torchao": lambda layer, x: layer.linear(x),
}


def origins(program):
    return [origin_of(node) for node in program.graph.nodes if isinstance(node.meta.get("val"), torch.Tensor)]


@pytest.mark.parametrize("name", STEPS)
def test_the_graph_is_exports_own(name, monkeypatch):
    module = torch.nn.Sequential(*(Layer(STEPS[name], number) for number in range(4)))
    given = (torch.ones(6, 16, dtype=torch.bfloat16),), None, ({0: Dim.DYNAMIC},)
    copied, copy = [], repeats._copy
    monkeypatch.setattr(repeats, "_copy", lambda first, *rest: (copied.append(len(first.nodes)), copy(first, *rest)))
    with scaledmm.emulate():
        if name == "torchao":  # with one layer of another recipe
            quantize_(module[1], Float8DynamicActivationFloat8WeightConfig())
            for index in 0, 2, 3:
                quantize_(module[index], Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
        ours, theirs = export.export(module, *given), torch.export.export(module, *given[:2], dynamic_shapes=given[2])
    assert max(copied) > (5 if name == "torchao" else 0)
    assert is_same_graph(theirs, ours, dict.fromkeys(map(str, theirs.range_constraints), 6))
    assert (ours._guards_code, origins(ours)) == (theirs._guards_code, origins(theirs))


def test_a_size_that_was_checked_for_one_mask_is_not_taken_for_another():
    def selected(_, x):
        first, second = x > 0.5, x > 0
        torch._check(first.nonzero().shape[0] == 2)
        return torch.tensor(1) * x[first].shape[0], torch.tensor(1) * x[second].shape[0]

    x = torch.linspace(-1, 1, 8)
    assert list(map(int, export.export(Layer(selected, 0), (x,), None, None).module()(x))) == [2, 4]


def test_a_gradient_flows_through_a_repeated_call():
    def slope(_, x):
        y = x.detach().requires_grad_()
        return torch.autograd.grad(y.sin() + (y * 2).sin(), y, x)[0]

    x = torch.linspace(-1, 1, 8)
    program = export.export(Layer(slope, 0), (x,), None, None)
    torch.testing.assert_close(program.module()(x), x * (x.cos() + 2 * (2 * x).cos()))

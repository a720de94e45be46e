"""torchao's quantisation is recognised, nothing else is, and the fused graph computes what the original does."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import torchao_models
from support.torchao_models import activations
from torch import nn
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization import Float8Tensor, PerBlock, PerRow

import scaledmm
from scaledmm.importer import rewriting
from scaledmm.importer.custom_ops.quantisers import QUANTISE
from scaledmm.importer.exporting import export

DYNAMIC = torch.export.Dim.DYNAMIC
E4M3, FP4, E8M0 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
RULES = {
    "fp8_per_tensor": "torchao.fp8_tensor",
    "fp8_per_row": "torchao.fp8_row",
    "mxfp8": "torchao.mxfp8_rceil",
    "mxfp4": "torchao.mxfp4_rceil",
    "nvfp4": "torchao.nvfp4",
}


class Around(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def linear(recipe, width=64, dtype=torch.bfloat16):
    torch.manual_seed(0)
    layer = nn.Sequential(nn.Linear(width, 48)).to(dtype)
    return torchao_models.quantise(layer, recipe, activations(8, width).to(dtype))


def traced(model, x, dynamic=None):
    return export.trace(torch.export.export(model, (x,), dynamic_shapes=dynamic and (dynamic,)))


def fused(model, x, dynamic=None):
    trace = traced(model, x, dynamic)
    rewriting.run(rewriting.FUSION, trace)
    return trace


def rules(trace):
    return [node.args[1] for node in trace.graph.nodes if node.target is QUANTISE]


def assert_same_results(trace, model, x):
    inputs = [
        trace.constants[n].load() if n in trace.constants else x for n in trace.graph.find_nodes(op="placeholder")
    ]
    with scaledmm.emulate():
        (got,) = torch.fx.GraphModule(nn.Module(), trace.copy().graph)(*inputs)
        assert torch.equal(got, model(x))


@pytest.mark.parametrize("recipe", RULES)
def test_one_graph_serves_every_batch(recipe):
    model = linear(recipe, 576)
    trace = fused(model, activations(32, 576), {0: DYNAMIC})
    assert rules(trace) == [RULES[recipe]]
    assert not any(node.target is torch.ops.aten.amax.default for node in trace.graph.nodes)
    for rows in 1, 128, 129:
        trace.signature.bind([(rows, 576)])
        assert_same_results(trace, model, activations(rows, 576, seed=rows))


@pytest.mark.parametrize(
    ("recipe", "dtype", "shape", "dynamic"),
    [
        ("fp8_per_tensor", torch.float16, (3, 5, 64), {0: DYNAMIC, 1: DYNAMIC}),
        ("fp8_per_row", torch.float32, (3, 5, 64), {1: DYNAMIC}),
        ("fp8_per_row", torch.bfloat16, (1, 64), None),
        ("fp8_per_tensor", torch.bfloat16, (1, 64), None),
        ("mxfp8", torch.bfloat16, (30, 5, 64), {0: DYNAMIC, 1: DYNAMIC}),
        ("mxfp8", torch.bfloat16, (128, 128), None),
        ("mxfp8", torch.bfloat16, (1, 32), None),
        ("nvfp4", torch.float32, (1, 7, 64), {1: DYNAMIC}),
    ],
)
def test_other_ranks_and_types(recipe, dtype, shape, dynamic):
    model, x = linear(recipe, shape[-1], dtype), torch.randn(shape).to(dtype)
    trace = fused(model, x, dynamic)
    assert rules(trace) == [RULES[recipe]]
    assert_same_results(trace, model, x)
    assert trace.signature.guards == ()


@pytest.mark.parametrize("dynamic", [{1: DYNAMIC}, {0: DYNAMIC, 1: DYNAMIC}])
def test_a_slice_before_the_linear_does_not_keep_the_limit(dynamic):
    model = Around(lambda x, layer: layer(x[:, 3:].contiguous()), linear("nvfp4"))
    trace = fused(model, activations(22, 64).reshape(2, 11, 64), dynamic)
    x = activations(200, 64).reshape(2, 100, 64)
    trace.signature.bind([x.shape])
    assert_same_results(trace, model, x)


def test_one_activation_feeds_several_linears():
    model, x = Around(lambda x, p, q: p(x) * q(x), linear("mxfp8"), linear("fp8_per_row")), activations(4, 64)
    trace = fused(model, x)
    assert rules(trace) == ["torchao.mxfp8_rceil", "torchao.fp8_row"]
    assert_same_results(trace, model, x)


def _mx(x, dtype, mode, swizzle=False):
    scales, elements = to_mx(x, dtype, 32, mode)
    elements, scales = elements.view(dtype), to_blocked(scales) if swizzle else scales
    kind, layout = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4 if swizzle else F.SwizzleType.NO_SWIZZLE
    return F.scaled_mm(elements, elements.t(), scales, kind, scales, kind, layout, layout)


def _nv_one_level(x):
    scales, elements = nvfp4_quantize(x)
    kind = F.ScalingType.BlockWise1x16
    return F.scaled_mm(elements.view(FP4), elements.view(FP4).t(), scales, kind, scales, kind)


def _fp8(x, granularity, **options):
    a = Float8Tensor.from_hp(x, granularity=granularity, **options)
    return torch._scaled_mm(a.qdata, a.qdata.t(), a.scale, a.scale.t(), out_dtype=torch.float32)


BY_HAND = {
    "torchao.mxfp8_floor": functools.partial(_mx, dtype=E4M3, mode=ScaleCalculationMode.FLOOR, swizzle=True),
    "torchao.mxfp8_even": functools.partial(_mx, dtype=E4M3, mode=ScaleCalculationMode.EVEN),
    "torchao.mxfp4_ceil": functools.partial(_mx, dtype=FP4, mode=ScaleCalculationMode.CEIL),
    "torchao.nvfp4_one_level": _nv_one_level,
    "torchao.fp8_block": functools.partial(_fp8, granularity=PerBlock([1, 128])),
    "torchao.fp8_e5m2_row": functools.partial(_fp8, granularity=PerRow(), float8_dtype=torch.float8_e5m2),
}


@pytest.mark.parametrize("rule", BY_HAND)
def test_torchao_functions_called_by_hand(rule):
    model, x = Around(BY_HAND[rule]), activations(4)
    trace = fused(model, x)
    assert rules(trace) == [rule]
    assert_same_results(trace, model, x)


def test_a_bound_on_the_scale_is_another_rule():
    assert rules(fused(Around(functools.partial(_fp8, granularity=PerRow(), hp_value_lb=0.5)), activations(4))) == []


def _mutations(node):
    """Each scalar constant changed, and the op swapped for one that takes the same arguments."""
    aten = torch.ops.aten
    swaps = {
        aten.amax.default: aten.amin.default,
        aten.ceil.default: aten.floor.default,
        aten.lt.Scalar: aten.le.Scalar,
    }
    if node.target in swaps:
        yield swaps[node.target], node.args
    if torch.Tag.pointwise in getattr(node.target, "tags", ()) or "__" in str(node.target) or "where" in node.name:
        for i, value in enumerate(node.args):
            if type(value) in (int, float):
                yield node.target, (*node.args[:i], value + 1, *node.args[i + 1 :])
    if node.target is aten.permute.default and node.name.endswith("_3"):
        yield node.target, (node.args[0], [2, 0, 1, 3])


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4"])
def test_a_graph_that_differs_anywhere_is_left_alone(recipe):
    original = traced(linear(recipe), activations(4, 64))
    changes = [(i, change) for i, node in enumerate(original.graph.nodes) for change in _mutations(node)]
    assert len(changes) >= 20
    for index, (target, args) in changes:
        trace = original.copy()
        node, names = list(trace.graph.nodes)[index], {node.name: node for node in trace.graph.nodes}
        node.target, node.args = target, torch.fx.node.map_arg(args, lambda source, names=names: names[source.name])
        rewriting.run(rewriting.FUSION, trace)
        assert rules(trace) == [], node.format_node()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, layer: layer(x * 2 if x.shape[0] <= 128 else x),
        lambda x, layer: layer(x) + torch.ones(512, 48)[: x.shape[0]],
        lambda x, layer: (layer(x), to_blocked(x)),
    ],
    ids=["branch", "table", "another swizzle"],
)
def test_the_guard_stays_if_something_else_needs_it(function):
    trace = fused(Around(function, linear("mxfp8")), activations(32, 64), {0: DYNAMIC})
    assert rules(trace) == ["torchao.mxfp8_rceil"]
    with pytest.raises(scaledmm.InputError, match="128"):
        trace.signature.bind([(600, 64)])

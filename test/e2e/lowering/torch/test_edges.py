"""Values and sizes on which torch-mlir's or IREE's own lowering is wrong, or fails."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.bits import Functions, compiled_and_eager
from support.gpu import simulation
from torch.export import Dim

import scaledmm

ROWS = (({0: Dim.DYNAMIC},),)


def assert_close(functions, *args, rtol=1e-5, atol=1e-6):
    torch.testing.assert_close(*compiled_and_eager(functions, *args), rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.edge_values
def test_values_far_from_the_usual():
    grid = torch.tensor([[[[1.5, 0.0], [0.0, -2.0], [-1.0, -1.0], [1e9, -1e9]]]])
    functions = {
        "logsigmoid": F.logsigmoid,
        "with logits": lambda x: F.binary_cross_entropy_with_logits(x, (x < 9).float(), reduction="none"),
        "a negative int on a constant": lambda x: x + torch.ones_like(x) * -1 + (-2 - torch.ones(6)),
        "a roll past the end": lambda x: x.roll(-15, 0),
        "points outside the image": lambda x: F.grid_sample(x.view(1, 1, 2, 3), grid, align_corners=False),
        "a row that is all masked": lambda x: F.scaled_dot_product_attention(
            *[x.view(1, 3, 2).tanh()] * 3, torch.ones(3, 3).tril(-1).bool()
        ),
        "a large identity": lambda x: torch.eye(300, 6) * x + torch.eye(300).sum(),
        "same padding": lambda x: F.conv1d(x.view(1, 1, 6), x[2:].view(1, 1, 4), padding="same"),
    }
    assert_close(functions, torch.tensor([-100.0, -1e4, 1.0, 100.0, 0.0, 3.0]))


@pytest.mark.edge_values
def test_order_with_nan_ties_and_large_integers():
    functions = {
        "sort": lambda x, n: tuple(x.sort(stable=True)),
        "descending": lambda x, n: tuple(x.sort(descending=True, stable=True)),
        "topk": lambda x, n: x.topk(3)[0],
        "integers": lambda x, n: n.argsort(),
    }
    x = torch.tensor([3.0, math.nan, 1.0, -math.inf, 0.0, -0.0, 1.0, -math.nan, math.inf])
    assert_close(functions, x, torch.tensor([2**53 + 1, 2**53, -(2**63), 2**63 - 1]), rtol=0, atol=0)


@pytest.mark.edge_values
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 2e-6), (torch.float64, 1e-13)], ids=str)
def test_functions_are_accurate_from_tiny_to_huge(dtype, rtol):
    names = ["sin", "cos", "exp", "expm1", "log", "log10", "log1p", "tanh", "atan", "erf"]
    functions = {name: getattr(torch, name) for name in names} | {"fmod": lambda x: x.fmod(0.7)}
    sizes = torch.logspace(-30, 30 if dtype == torch.float32 else 300, 997, dtype=dtype)
    x = torch.cat([sizes, -sizes, torch.linspace(-7, 7, 500, dtype=dtype), torch.tensor([math.nan, math.inf, 0])])
    assert_close(functions, x, rtol=rtol, atol=1e-37)


def test_the_floor_of_log10_counts_digits():
    powers = 10 ** torch.arange(1, 7)
    functions = {"digits": lambda n, x: n.log10().floor() + 1, "exponents": lambda n, x: x.log10()}
    assert_close(functions, torch.cat([powers, powers - 1]), 10 ** torch.arange(-37.0, 39).double(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_whole_quotients_of_16_bit_floats_round_each_step(dtype):
    functions = {
        "truncated": lambda x, y: x.div(y, rounding_mode="trunc"),
        "floored": lambda x, y: x // y,
        "by a scalar": lambda x, y: x // 0.3,
        "by one element": lambda x, y: x // y[:1],
    }
    x, y = torch.randn(2, 4099, generator=torch.Generator().manual_seed(0))
    assert_close(functions, (x * 30).to(dtype), y.to(dtype), rtol=0, atol=0)


def routed(x):
    weights, experts = x.softmax(1).topk(2)
    order = experts.flatten().argsort(stable=True)
    ends = experts.float().histc(4, 0, 3).cumsum(0)
    rows = x[order // 2] * weights.flatten()[order, None]
    return ends, torch.zeros_like(rows).index_copy(0, order, rows), x.index_add(0, order // 2, rows)


def test_routing_with_a_dynamic_number_of_tokens():
    functions = {
        "routed": routed,
        "scatter into a slice": lambda x: x[1:].scatter(0, (x[1:2] > 0).long(), x[:1]) + 1,
        "patches": lambda x: F.unfold(x.view(-1, 1, 2, 2), 3, padding=1),
        "groups of dynamic filters": lambda x: F.conv_transpose2d(*[x.t().reshape(2, 2, 1, -1)] * 2, groups=2),
    }
    model, x = Functions(functions), torch.randn(37, 4, generator=torch.Generator().manual_seed(0))
    compiled = scaledmm.compile(torch.export.export(model, (x[:5],), dynamic_shapes=ROWS), threads=1)
    for rows in 3, 37:
        torch.testing.assert_close(compiled(x[:rows]), model(x[:rows]))


@pytest.mark.parametrize("gpu", ["cuda:sm_90", "rocm:gfx950"])
@pytest.mark.always("gfx950")
def test_routing_on_a_gpu(gpu, tmp_path):
    model, x = Functions({"routed": routed}), torch.randn(9, 4, generator=torch.Generator().manual_seed(0))
    scaledmm.compile(torch.export.export(model, (x[:5],), dynamic_shapes=ROWS), target=gpu).save(tmp_path / "m")
    (got,) = simulation.run(tmp_path / "m", [(x,)], gpu).results
    torch.testing.assert_close(tuple(map(torch.from_numpy, got["routed"])), routed(x))


BAD_VALUES = {
    "remainder divides an integer by zero": (lambda n: 7 % n, 0),
    "floor_divide divides an integer by zero": (lambda n: n.new_full((2,), -(2**63)) // n.abs(), 0),
    "an index of gather is out of range": (lambda n: F.cross_entropy(n.float().expand(2, 2).repeat(1, 2), n), 4),
    "a class of one_hot is out of range": (lambda n: F.one_hot(n, 3), -1),
    "an index of index_add is out of range": (lambda n: torch.zeros(3).index_add(0, n, n.float()), 3),
}


@pytest.mark.edge_values
def test_a_value_on_which_eager_raises_is_bad_input():
    functions = {message: lambda *x, i=i, f=f: f(x[i]) for i, (message, (f, _)) in enumerate(BAD_VALUES.items())}
    model, good = Functions(functions), [torch.tensor([1, 2]) for _ in functions]
    compiled = scaledmm.compile(model, good, threads=1)
    for place, (message, (_, value)) in enumerate(BAD_VALUES.items()):
        bad = [*good[:place], torch.tensor([1, value]), *good[place + 1 :]]
        with pytest.raises((RuntimeError, IndexError)):
            model(*bad)
        with pytest.raises(scaledmm.InputError, match=rf"\.py:\d+.*{message}"):
            compiled(*bad)
    torch.testing.assert_close(compiled(*good), model(*good))


class Losses(torch.nn.Module):
    def forward(self, x, classes):
        signs = x.sign()
        losses = (F.nll_loss, x, classes), (F.hinge_embedding_loss, x, signs), (F.margin_ranking_loss, x, x * x, signs)
        return [loss(*given, reduction=how) for loss, *given in losses for how in ("none", "mean", "sum")]


def test_each_reduction_of_a_loss_with_dynamic_sizes():
    example, inputs = ((torch.randn(rows, 5), torch.arange(rows) % 5) for rows in (4, 7))
    program = torch.export.export(Losses(), example, dynamic_shapes=({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}))
    torch.testing.assert_close(scaledmm.compile(program, threads=1)(*inputs), Losses()(*inputs))


def test_interpolating_integers_is_refused():
    image = torch.arange(16, dtype=torch.uint8).view(1, 1, 4, 4)
    with pytest.raises(scaledmm.UnsupportedProgramError, match=r"upsample_bilinear2d.* convert the image to float32"):
        scaledmm.compile(torch.nn.Upsample(scale_factor=2, mode="bilinear"), (image,))

"""The TOSA of the ops around a matmul, in Arm's reference model and read back, against eager."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.tosa_tools import run_reference_model, validate

import scaledmm
from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.driver import emitting

EDGES = [0, -0.0, 1, -1, 0.5, -2.5, 3, 41, -47, 55, 0.1, 1e-6, -1e-9, 1000, 8, 1e10, -3e38, 2e-38, 8388609, 90]
FLOATS = torch.tensor([*EDGES, math.inf, -math.inf, math.nan])
LONGS = torch.tensor(
    [1, -1, 7, -7, 41, 2**24 + 1, 2**31, 2**40 + 2**16 + 1, 2**60 + 2**36 + 1, -(2**53) - 1, 1 - 2**63]
)


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def emitted(function, *inputs):
    return emitting.to_tosa(torch.export.export(Program(function), inputs), Options(targets.resolve("cpu"))).text


def assert_as_eager(function, *inputs, error=0.0, folder=None):
    """With a folder, the TOSA is read back too."""
    text, wanted = emitted(function, *inputs), function(*inputs)
    validate(text)
    arrays = [x.view(torch.int8).numpy() if x.dtype == torch.uint8 else x.numpy() for x in inputs]
    runs = [run_reference_model(text, arrays, len(wanted))]
    if folder:
        (folder / "m.mlir").write_text(text)
        runs.append(scaledmm.compile(folder / "m.mlir", threads=1)(*arrays))
    for run in runs:
        for index, (got, right) in enumerate(zip(run, wanted, strict=True)):
            got = torch.from_numpy(np.ravel(got).view(np.uint8).copy()).view(right.dtype).view(right.shape)
            torch.testing.assert_close(
                got, right, rtol=error, atol=2e-45, equal_nan=True, msg=lambda text, i=index: f"{i}: {text}"
            )


def all_pairs(values):
    """And some of random bits, and of small whole numbers."""
    torch.manual_seed(0)
    pairs = torch.cartesian_prod(values, values)
    if values.is_floating_point():
        drawn = torch.randint(-(2**31), 2**31, (2000, 2)).int().view(torch.float32)
        pairs = torch.cat([pairs, drawn, torch.randint(-99, 99, (2000, 2)).float()])
    return pairs[:, 0].clone(), pairs[:, 1].clone()


@pytest.mark.edge_values
def test_quotients_that_are_rounded_are_exact():
    def rounded(x, y):
        whole = [x // y, x.div(y, rounding_mode="trunc"), (x / y).floor(), (x / 41 * 2).ceil(), x // 0.1]
        whole.append(x.bfloat16().div(y.bfloat16(), rounding_mode="trunc").float())
        return [*whole, x / y == 1, x.reciprocal() >= 1 / 41, x.new_ones(41).mul(y[7]).mean() == y[7]]

    x, y = all_pairs(FLOATS)
    fits = ~(x / y).isinf() | (y == 0)  # eager's vector code gives NaN for the others, and its scalar code does not
    assert_as_eager(rounded, x[fits], y[fits])


def test_floored_quotients_of_16_bit_floats_round_each_step():
    x, y = torch.randn(2, 4096, generator=torch.Generator().manual_seed(0))
    assert_as_eager(lambda x, y: [(x.bfloat16() // y.bfloat16()).float()], x * 30, y)


@pytest.mark.edge_values
def test_remainders_are_exact():
    x, y = all_pairs(FLOATS)
    (raw,) = run_reference_model(emitted(torch.fmod, x, y), [x.numpy(), y.numpy()], 1)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(raw.view(np.float32), np.fmod(x.numpy(), y.numpy()))


def test_divisions_are_read_back(tmp_path):
    x, y = torch.tensor([41.0, 47, -55, 7, 1e10, 0.3]), torch.tensor([41.0, -47, 55, -2, 3, 0.1])
    assert_as_eager(lambda x, y: [x // y, x % y, (x / y).long(), x / (y * 2.0**-20)], x, y, folder=tmp_path, error=2e-7)


@pytest.mark.edge_values
def test_integers_and_casts():
    def compute(x, y, floats, octets):
        quotients = [f(*pair) for pair in ((x, y), (x.int() % 1000 - 500, y.clamp(-99, 99).int())) for f in divisions]
        casts = [x.float(), x * 0.5, floats.long(), floats.int(), floats.clamp(0, 255).byte(), x.byte()]
        unsigned = [octets.float(), octets / 256, octets > 100, octets // 7, octets.maximum(octets * 3), octets.long()]
        unsigned += [octets.amax(), octets.argmax(), octets.cumsum(0), octets >> 1, octets.flip(0).sort()[0]]
        return [*quotients, *casts, *unsigned, floats + torch.full_like(floats, 200, dtype=torch.uint8)]

    divisions = torch.floor_divide, torch.remainder, torch.fmod, lambda x, y: x.div(y, rounding_mode="trunc")
    assert_as_eager(compute, *all_pairs(LONGS), FLOATS, torch.arange(256, dtype=torch.uint8))


@pytest.mark.edge_values
def test_functions_at_their_edges():
    def compute(x, y, table, at):
        powers = [x**y, x**0.5, x**-1, x**4, x**5, x**1.5, 2**x, x.sqrt(), x.exp2(), x.ldexp(y.clamp(-9, 9).round())]
        bounded = [x.relu(), x.clamp(min=0), x.clamp(max=0), x.clamp(y, y + 1), F.hardtanh(x), x.maximum(y), x * 0]
        logarithms = [x.expm1(), x.log1p(), x.log2(), x.log10(), x.log2().floor(), x.log10().floor()]
        return [*powers, *bounded, *logarithms, x / y, table.index_put((at,), table[:2])]

    x, y = torch.cartesian_prod(FLOATS, FLOATS).t().contiguous()
    assert_as_eager(compute, x, y, torch.arange(6.0).view(3, 2), torch.tensor([-1, 0]), error=2e-5)  # of Arm's own pow


@pytest.mark.exhaustive
def test_an_index_out_of_range_is_not_brought_back_in(tmp_path):
    x, good = torch.arange(6.0).view(3, 2), torch.tensor([[1], [-1], [2]])
    (tmp_path / "m.mlir").write_text(emitted(lambda x, at: x[at[0], at[1]] + F.embedding(at[2], x), x, good))
    model = scaledmm.compile(tmp_path / "m.mlir", threads=1)
    assert model(x, good).tolist() == [[7, 8]]
    for bad in [0, 2, 0], [2, -3, 0], [2**32, 0, 0], [0, 0, -1], [0, 0, 2**32]:
        with pytest.raises(scaledmm.InputError, match="out of range"):
            model(x, torch.tensor(bad)[:, None])

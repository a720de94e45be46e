"""Ops in combination, where IREE's fusions and updates in place go wrong: known cases, and seeded random programs.

tools/program_sweep.py runs more of those.
"""

import functools
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from support.bits import Functions
from support.gpu import simulation
from support.ops import programs, verdicts
from torch.export import Dim
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import scaledmm


def numbers(*shape):
    return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def assert_as_eager(functions, *calls, dynamic=None):
    """The first call is the example."""
    module = Functions(functions)
    exported = torch.export.export(module, calls[0], dynamic_shapes=dynamic and (dynamic,))
    model = scaledmm.compile(exported, threads=1)
    for inputs in calls:
        torch.testing.assert_close(model(*inputs), module(*inputs))


@pytest.mark.parametrize("dynamic", [None, ({1: Dim.DYNAMIC},)], ids=["static", "dynamic"])
def test_reductions_of_what_is_not_in_memory(dynamic):
    functions = {
        "a constant": lambda x: torch.ones_like(x).sum(1),
        "mean pooling": lambda x: x.sum(1) / torch.ones(x.shape).sum(1),
        "a product": lambda x: torch.full_like(x, 1.0625).prod(1),
        "one element": lambda x: x[0, 1].expand(x.shape).sum(1),
        "positions": lambda x: torch.arange(x.shape[1]).expand(x.shape).sum(1),
        "integers that cancel": lambda x: (x.long() - x.long() + 1).sum(1),
        "rows": lambda x: torch.arange(8)[:, None].expand(x.shape).sum(1),
        "the largest position": lambda x: torch.arange(x.shape[1]).expand(x.shape).amax(1),
        "a power of 0": lambda x: (x**0).sum(1),
        "a scan": lambda x: torch.ones_like(x).cumsum(1),
        "constant labels": lambda x: F.cross_entropy(x.t(), torch.zeros(x.shape[1], dtype=torch.long)),
    }
    assert_as_eager(functions, (numbers(8, 16),), *[(numbers(8, 43),)] * bool(dynamic), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [None, ({0: Dim.DYNAMIC},)], ids=["static", "dynamic"])
def test_a_total_that_is_read_along_two_axes(dynamic):
    def symmetric(matrix):
        return matrix + matrix.t()

    functions = {
        "squared norms": lambda x: (norms := (x * x).sum(1))[:, None] + norms,
        "largest": lambda x: symmetric(torch.eye(x.shape[0]) - x.amax(1)),
        "columns": lambda x: symmetric(torch.eye(8) - x.sum(0)),
        "a product": lambda x: symmetric(x @ x.flip(1).relu().t()),
    }
    assert_as_eager(functions, (numbers(40, 8),), *[(numbers(300, 8),)] * bool(dynamic), dynamic=dynamic)


def test_gathers_from_slices():
    functions = {
        "a column": lambda x, rows: x[:, 0][rows],
        "every other column": lambda x, rows: x[:, ::2][rows],
        "of a transpose": lambda x, rows: x.t()[1].index_select(0, rows),
        "bytes of a column": lambda x, rows: x[:, 1].contiguous().view(torch.uint8),
    }
    rows = torch.tensor([4, 0, 2])
    assert_as_eager(functions, (numbers(6, 5), rows), (numbers(6, 10), rows), dynamic=({1: Dim.AUTO}, None))


def test_broadcasts_of_slices_with_a_dynamic_start():
    functions = {
        "the second half": lambda x, y: x[0, x.shape[1] // 2 :] + y[:, None, None],
        "the last matrix": lambda x, y: x[-1] + y[:, None, None],
        "inner halves": lambda x, y: x[:, x.shape[1] // 2 :] + y[:, None, None, None],
    }
    dynamic = dict.fromkeys(range(3), Dim.AUTO), {0: Dim.AUTO}
    assert_as_eager(functions, (numbers(3, 6, 5), numbers(4)), (numbers(2, 9, 7), numbers(3)), dynamic=dynamic)


def test_fusions_that_would_need_a_dynamic_size_on_the_stack():
    def scattered_twice(x):
        for _ in range(2):
            x = x.scatter_add(0, torch.zeros_like(x, dtype=torch.long), x)
        return x

    functions = {
        "a strided slice of a widening": lambda x: (wide := x.long())[1:, ::2] * 2 + wide.amax(),
        "computed indices": lambda x: x[x.gather(1, x.long() % x.shape[1]).long() % x.shape[0]],
        "a count": lambda x: (x.long() % x.shape[1]).sum() + (x > 0).sum(),
        "constant indices": scattered_twice,
    }
    assert_as_eager(functions, (numbers(7, 5),), (numbers(12, 9),), dynamic=({0: Dim.AUTO, 1: Dim.AUTO},))


def test_a_size_that_export_finds_to_be_fixed():
    functions = {"pooled": lambda x: F.max_pool1d(x[:, 1], 2)}
    assert_as_eager(functions, (numbers(8, 3, 4),), (numbers(8, 5, 4),), dynamic=({1: Dim.AUTO, 2: Dim.AUTO},))


def written(*steps):
    def function(x):
        h = x * 2
        for place, value in steps:
            h[place] = value(h)
        return h

    return function


def keeps_an_earlier_part(x):
    h = written((0, lambda h: 1.0))(x)
    part = h[1].clone()
    h[1] = 5.0
    return h + part


def padded(x):
    """Twice, as two linears do with their scales."""
    results = []
    for part in x[:, 0, :1], x[:, 1, :2] + 1:
        results.append(torch.zeros((x.shape[0] + 127) // 128 * 128, 4))
        results[-1][: x.shape[0], : part.shape[1]] = part
    return results[0] + results[1].sum()


def test_writes_that_overlap_their_source():
    after, every = slice(1, None), slice(None)
    functions = {
        "along rows": written(((every, after), lambda h: h[:, :-1].clone())),
        "whole rows": written((after, lambda h: h[:-1].clone())),
        "a transpose": written((0, lambda h: h[0].t().clone())),
        "twice": written(*[(after, lambda h: h[:-1].clone())] * 2),
        "a recurrence": written(*[(row, lambda h, row=row: h[row - 1].t() + 1) for row in (1, 2, 1)]),
        "an earlier part": keeps_an_earlier_part,
        "one element": lambda x: x[0, 0].index_put((x[1, 0].argmax(),), x[0, 0, 0], accumulate=True),
        "nothing": written(((every, slice(2, 2), slice(1, None)), lambda h: 5.0)),
        "into equal zeros": padded,
        "a scatter into itself": lambda x: x.scatter_add(2, (x > 0).long(), x),
    }
    assert_as_eager(functions, (numbers(4, 37, 37),), (numbers(7, 37, 37),), dynamic=({0: Dim.AUTO},))


def test_a_write_to_an_expanded_tensor_is_refused():
    def zeroed(x, prepare):
        expanded = prepare((x[0] * 2).expand(3, -1))
        expanded[:, :2].zero_()
        return expanded

    with pytest.raises(scaledmm.UnsupportedProgramError, match=r"writes to an expanded tensor.*\.clone\(\)"):
        assert_as_eager({"shared": lambda x: zeroed(x, lambda y: y.float())}, (numbers(2, 8),))
    copies = {"cloned": torch.clone, "contiguous": torch.Tensor.contiguous, "wider": torch.Tensor.double}
    assert_as_eager(
        {name: functools.partial(zeroed, prepare=copy) for name, copy in copies.items()}, (torch.randn(2, 64),)
    )


def test_the_only_state_is_written_by_index():
    steps = (programs.Step("self.state.index_copy_(0, i % 8, x)"),)
    program = programs.Program(0, (((1, 4), (1,), (1,)),) * 3, (8, 4), steps, ("self.state.sum(0)",))
    assert [verdict for _, verdict, _ in verdicts.judged([program])] == [verdicts.RIGHT]


class Shuffling(torch.nn.Module):
    """Its buffers are written in place, and then given each other's values, or the input's."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (torch.nn.Buffer(numbers(4, 8) + start) for start in range(4))

    def forward(self, x):
        first = self.a.clone()
        self.a.copy_(self.b)
        self.b.copy_(first)
        self.a[1:] += self.a[:-1].clone()
        self.c[0], self.d[1] = x[2], x[3]
        both = self.c - self.d
        self.c.copy_(x)
        self.d.copy_(x)
        return self.a, self.b, both


def test_buffers_share_no_memory_with_each_other_or_the_caller():
    inputs, eager = [numbers(4, 8) * call for call in (1, 2, 3)], Shuffling()
    expected = [[result.clone() for result in eager(x)] for x in inputs]
    model = scaledmm.compile(Shuffling(), (inputs[0],), threads=1)
    torch.testing.assert_close([model(x) for x in inputs], expected)
    torch.testing.assert_close(inputs, [numbers(4, 8) * call for call in (1, 2, 3)])


def test_isclose():
    functions = {"isclose": lambda x: torch.isclose(x, x.round(), atol=0.1).float() + x}
    assert_as_eager(functions, (torch.tensor([1.0, 2.5, 3.01, -4.2]),))


class Flexible(torch.nn.Module):
    """Its first query sees no key."""

    def __init__(self):
        super().__init__()
        documents, self.slopes = torch.arange(16) // 5, torch.nn.Buffer(torch.tensor([0.5, -0.25, 0.1, 1.0]))
        self.mask = create_block_mask(
            lambda batch, head, q, k: (q > k) & (documents[q] == documents[k]), None, None, 16, 16, device="cpu"
        )

    def forward(self, q, k, v):
        def biased(score, batch, head, q, k):
            return score.tanh() + self.slopes[head] * (q - k)

        return flex_attention(q, k, v, biased, self.mask, enable_gqa=True)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    example, other = ((numbers(batch, 4, 16, 16), *numbers(2, batch, 2, 16, 16) / 9) for batch in (3, 5))
    exported = torch.export.export(Flexible(), example, dynamic_shapes=[{0: Dim("batch")}] * 3)
    torch.testing.assert_close(scaledmm.compile(exported, threads=1)(*other), Flexible()(*other))


@pytest.mark.parametrize("gpu", ["cuda:sm_90", "rocm:gfx942"])
@pytest.mark.always("sm_90")
def test_a_gpu_reduces_a_gather_without_reading_past_it(gpu, tmp_path):
    module = Functions(
        {
            "largest": lambda x, i: x[:, i].amax(1),
            "least": lambda x, i: x.flip(1).amin(1),
            "softmax": lambda x, i: x[:2, i].softmax(1),
        }
    )
    inputs = torch.randn(3, 150), torch.randint(150, (70,))
    exported = torch.export.export(module, inputs, dynamic_shapes=[({1: Dim.DYNAMIC}, {0: Dim.DYNAMIC})])
    scaledmm.compile(exported, target=gpu).save(tmp_path / "model")
    (got,) = simulation.run(tmp_path / "model", [inputs], gpu).results
    torch.testing.assert_close({name: torch.as_tensor(value) for name, value in got.items()}, module(*inputs))


@pytest.mark.parametrize("first", [0, 8, 16, 24, 32, 40])
@pytest.mark.always("16")
def test_random_programs(first):
    found = verdicts.judged(map(programs.draw, range(first, first + 8)))
    for seed, (program, verdict, detail) in enumerate(found, first):
        wanted = verdicts.REFUSED if seed == 35 else verdicts.RIGHT  # it writes to an expanded tensor
        assert verdict == wanted, f"{program}\n{detail}"


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda *inputs: os.kill(os.getpid(), signal.SIGKILL), verdicts.CRASHED),
        (lambda x, y, i: (x,), verdicts.WRONG),
        (lambda *inputs: 1 / 0, verdicts.FAILED),
    ],
    ids=["crash", "wrong", "error"],
)
def test_a_fault_is_a_verdict(fault, expected, monkeypatch):
    monkeypatch.setattr(scaledmm, "load", lambda folder, threads: fault)
    program = programs.Program(0, (((2, 4), (1,), (1,)),), (8, 4), results=("x + 1",))
    assert [verdict for _, verdict, _ in verdicts.judged([program])] == [expected]

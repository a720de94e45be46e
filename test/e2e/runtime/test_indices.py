"""Indices that come from data: right when eager accepts them, and an error, never a crash, when it does not."""

import re

import pytest
import torch
from torch.export import Dim

import scaledmm
from scaledmm.cli.main import main

ROWS = 5
OPERATIONS = {
    "embedding": lambda x, i: torch.nn.functional.embedding(i, x),
    "index_select": lambda x, i: x.t().index_select(-1, i.int()),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index": lambda x, i: x.t()[:, i],
    "index_put": lambda x, i: x.index_put((i, i % 3), x[0, 0] + 100),
    "scatter": lambda x, i: x.scatter(0, i[:, None], x + 100),
    "scatter_add": lambda x, i: x.scatter_add(0, i[:, None], x),
}


class Indexes(torch.nn.Module):
    def forward(self, x, indices):
        return [operation(x, indices[name]) for name, operation in OPERATIONS.items()]


def inputs(rows=ROWS, **changed):
    indices = {name: torch.tensor([rows - 1, changed.get(name, 1)]) for name in OPERATIONS}
    return torch.arange(rows * 3.0).reshape(rows, 3), indices


@pytest.fixture(scope="module")
def model():
    shapes = {0: Dim.DYNAMIC}, dict.fromkeys(OPERATIONS)
    return scaledmm.compile(Indexes(), inputs(), dynamic_shapes=shapes)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("rows", [ROWS, 9])
def test_an_index_is_accepted_exactly_when_eager_accepts_it(model, name, rows):
    for index in 0, -2, -rows, -rows - 1, rows, 10**9, -(10**9), *([2**32 + 1] if name != "index_select" else []):
        given = inputs(rows, **{name: index})
        try:
            expected = Indexes()(*given)
        except (IndexError, RuntimeError):
            with pytest.raises(scaledmm.InputError, match=rf"test_indices.py:\d+.*an index of {name} is out of range"):
                model(*given)
        else:
            torch.testing.assert_close(model(*given), expected, rtol=0, atol=0)


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.values = (torch.nn.Buffer(torch.zeros(4, 2)) for _ in range(2))
        self.table = torch.nn.Embedding(6, 2)

    def forward(self, token, position):
        x = self.table(token)
        self.keys[position] = x
        self.values[position] = -x
        return self.keys[[3, 0]] - self.values[[3, 0]]


def test_a_refused_call_leaves_state_alone_and_one_wait_serves_all_the_checks(tmp_path):
    eager, good = Cache().requires_grad_(False), (torch.tensor([2]), torch.tensor([0]))
    scaledmm.save_program(torch.export.export(eager, good), tmp_path / "m.pt2")
    assert main(["compile", str(tmp_path / "m.pt2"), "-o", str(tmp_path / "m"), "--dump-dir", str(tmp_path)]) == 0
    assert len(re.findall(r'"tensor\.extract"\(%\w+\)', next(tmp_path.glob("*iree.mlir")).read_text())) == 1
    model = scaledmm.load(tmp_path / "m")
    with pytest.raises(scaledmm.InputError, match=r"layer 'table'.* axis 0 of size 6"):
        model(torch.tensor([6]), torch.tensor([3]))
    with pytest.raises(scaledmm.InputError, match="index_put is out of range for axis 0 of size 4"):
        model(torch.tensor([1]), torch.tensor([4]))
    assert torch.equal(model(*good), eager(*good))

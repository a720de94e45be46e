"""What a call is told of sizes that export never saw, and of the names of its dimensions."""

import warnings

import pytest
import torch

import scaledmm

ROWS = ({0: torch.export.Dim("rows", max=9)},)
EXAMPLE, ONE = (torch.ones(5, 4),), torch.ones(1, 4)


class Branches(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] > 1 else x * 100


def reloaded(model, folder):
    model.save(folder)
    return scaledmm.load(folder, threads=1)


def test_a_module_that_branches_refuses_that_size_by_the_users_name(tmp_path):
    model = reloaded(scaledmm.compile(Branches(), EXAMPLE, dynamic_shapes=ROWS), tmp_path)
    assert "x: float32[rows, 4]" in repr(model)
    with pytest.raises(scaledmm.InputError, match=r"x.shape\[0\] is 1 \(dimension 'rows'\), .* another branch"):
        model(ONE)
    with pytest.raises(scaledmm.InputError, match=r"is 10, but must be from 0 to 9 \(dimension 'rows'\)"):
        model(torch.ones(10, 4))


def test_a_program_warns_once_and_a_module_that_was_checked_never(tmp_path):
    program = torch.export.export(Branches(), EXAMPLE, dynamic_shapes=ROWS)
    model = reloaded(scaledmm.compile(program), tmp_path)
    checked = scaledmm.compile(torch.nn.ReLU(), EXAMPLE, dynamic_shapes=ROWS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in 0, 2, 9:
            model(torch.ones(rows, 4))
        checked(ONE)
        assert not caught
        assert model(ONE).tolist() == model(ONE).tolist() == [[2] * 4]
    assert [(warning.filename, str(warning.message)[:15]) for warning in caught] == [(__file__, "x.shape[0] is 1")]

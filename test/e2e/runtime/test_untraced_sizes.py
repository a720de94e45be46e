"""What a call is told of sizes that export never saw, and of the names of its dimensions."""

import json
import warnings

import pytest
import torch

import scaledmm
from scaledmm.runtime.artifact import manifest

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


def test_a_program_gives_what_its_own_module_gives_unless_it_was_saved_with_the_original(tmp_path):
    program = torch.export.export(Branches(), EXAMPLE, dynamic_shapes=ROWS)
    alone = scaledmm.compile(program)
    with warnings.catch_warnings(action="error"):
        assert alone(ONE).tolist() == [[2] * 4]
    scaledmm.save_program(program, tmp_path / "m.pt2", module=Branches())
    assert torch.export.load(tmp_path / "m.pt2").module()(ONE).tolist() == [[2] * 4]
    checked = scaledmm.compile(tmp_path / "m.pt2")
    assert checked(torch.ones(2, 4)).tolist() == [[2] * 4] * 2
    with pytest.raises(scaledmm.InputError, match="another branch"):
        checked(ONE)


def test_a_folder_that_release_0_1_made_of_a_program_takes_one_row_and_no_unchecked_size(tmp_path):
    scaledmm.compile(torch.export.export(Branches(), EXAMPLE, dynamic_shapes=ROWS)).save(tmp_path)
    document = json.loads((tmp_path / manifest.MANIFEST).read_text())
    document |= {"format_version": 2, "signature": document.pop("functions")["main"]["signature"]}
    document["versions"]["scaledmm"], document["signature"]["traced"] = "0.1.0", [["rows >= 2", "rows <= 6"]]
    (tmp_path / manifest.MANIFEST).write_text(json.dumps(document | {"checksum": manifest.checksum(document)}))
    model = scaledmm.load(tmp_path, threads=1)
    assert [model(torch.ones(rows, 4)).tolist() for rows in (0, 1, 6)] == [[[2] * 4] * rows for rows in (0, 1, 6)]
    with pytest.raises(scaledmm.InputError, match=r"x.shape\[0\] is 7, .*nothing has checked.*save_program as module="):
        model(torch.ones(7, 4))

"""Nothing that a user hands on names a folder of the machine that made it."""

import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from support.checkpoints import random_model, save_tokenizer

import scaledmm
from scaledmm.cli.main import main
from scaledmm.errors import Diagnostic, Origin, without_folder


class Checked(torch.nn.Module):
    def forward(self, table, rows):
        torch._assert_async(table.sum() > 0, "the table is empty")
        return table[rows] * 2


class Plain(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.relu(x) + 1


def assert_names_no_folder(scratch, *files):
    places = [Path(__file__).parent, Path(scaledmm.__file__).parent, Path(torch.__file__).parents[1], Path(sys.prefix)]
    places += [scratch, Path(tempfile.gettempdir(), "scaledmm-"), Path(tempfile.gettempdir(), "tmp")]
    assert not [(file.name, place) for file in files for place in places if bytes(place) in file.read_bytes()]


@pytest.mark.parametrize(
    ("origin", "wanted"),
    [
        (Origin("a/b", "/home/x (1)/m.py", 3), "layer 'a/b' (m.py:3)"),
        (Origin("it's", "C:\\Users\\x\\m.py", 3), 'layer "it\'s" (m.py:3)'),
        (Origin("", "../x/m.mlir", 12), "m.mlir:12"),
        (Origin("a/b", "m.py", 3), "layer 'a/b' (m.py:3)"),
        (Origin("a/b"), "layer 'a/b'"),
    ],
)
def test_a_stored_message_keeps_all_but_the_folder(origin, wanted):
    assert without_folder(str(Diagnostic(origin, "x / y is 0"))) == f"{wanted}: x / y is 0"


def test_a_program_in_each_form_and_its_folders(tmp_path):
    program = torch.export.export(Checked(), (torch.ones(6, 4), torch.tensor([1, 2])))
    saved, emitted = tmp_path / "m.pt2", tmp_path / "m.mlir"
    scaledmm.save_program(program, saved)
    assert any(__file__ in (node.stack_trace or "") for node in program.graph.nodes)
    torch.export.save(program, tmp_path / "by_torch.pt2")
    assert main(["compile", str(tmp_path / "by_torch.pt2"), "--emit", "torch", "-o", str(emitted)]) == 0
    assert_names_no_folder(tmp_path, saved, emitted)
    for source, name in (program, Path(__file__).name), (saved, Path(__file__).name), (emitted, emitted.name):
        model = scaledmm.compile(source, threads=1)
        model.save(tmp_path / "model")
        assert_names_no_folder(tmp_path, *(tmp_path / "model").iterdir())
        with pytest.raises(scaledmm.InputError, match=rf"\b{re.escape(name)}:\d+: .* out of range"):
            model(torch.ones(6, 4), torch.tensor([1, 6]))


def test_emitted_tosa(tmp_path):
    torch.export.save(torch.export.export(Plain(), (torch.ones(4),)), tmp_path / "m.pt2")
    assert main(["compile", str(tmp_path / "m.pt2"), "--emit", "tosa", "-o", str(tmp_path / "m.mlir")]) == 0
    assert_names_no_folder(tmp_path, tmp_path / "m.mlir")


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90", "rocm:gfx942"])
def test_a_checkpoint_with_its_tokenizer_and_dumps(target, tmp_path):
    source, output = tmp_path / "checkpoint", tmp_path / "model"
    random_model("llama", torch.bfloat16, num_hidden_layers=1, hidden_size=192).save_pretrained(source)
    save_tokenizer(source)
    options = ["--target", target, "--quantize", "fp8", "--dump-dir", str(tmp_path / "dumps")]
    assert main(["compile", str(source), "-o", str(output), *options]) == 0
    assert_names_no_folder(tmp_path, *output.iterdir())

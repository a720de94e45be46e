"""`compile --stop-after`, and going on from the folder that it writes."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import checkpoints
from support.calls import Matmuls, assert_within_bound, draw

import scaledmm
from scaledmm.cli import opt
from scaledmm.cli.main import main
from scaledmm.core.options import STAGES
from scaledmm.driver import passes

CALL = draw("mxfp4", 5, 48, 96, result=torch.float32)


class Counting(torch.nn.Module):
    """Has a weight, state, and a number to edit."""

    def __init__(self):
        super().__init__()
        self.matmul, self.total = Matmuls([CALL]), torch.nn.Buffer(torch.zeros(5, 48))

    def forward(self, a, scale):
        return self.total.add_(self.matmul(a, scale)[0]) * 1.5


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """The folder of each stage, made from the one before, and `whole`, from one compile."""
    root = tmp_path_factory.mktemp("stages")
    scaledmm.save_program(torch.export.export(Counting(), (CALL.a, CALL.scale_a[0])), source := root / "m.pt2")
    assert run("compile", source, "-o", root / "whole") == 0
    for stage in STAGES:
        assert run("compile", source, "--stop-after", stage, "-o", root / stage) == 0
        source = root / stage
    return root


def run(*words):
    return main(list(map(str, words)))


def edited(stages, stage, folder, change):
    shutil.copytree(stages / stage, folder)
    text = (folder / "program.mlir").read_text()
    assert change(text) != text
    (folder / "program.mlir").write_text(change(text), newline="\r\n", encoding="utf-8-sig")
    return folder


def test_the_stages_are_those_of_the_table():
    assert tuple(passes.STAGES) == STAGES


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.always("iree")
def test_going_on_gives_the_files_of_one_compile(stage, stages, tmp_path):
    assert run("compile", stages / stage, "-o", tmp_path) == 0
    assert checkpoints.files_of(tmp_path) == checkpoints.files_of(stages / "whole")


@pytest.mark.parametrize("target", ["cpu", "h100", "mi300x"])
@pytest.mark.exhaustive
def test_a_checkpoint_goes_through_every_stage(target, tmp_path):
    source = checkpoints.edited("modelopt-nvfp4", tmp_path / "checkpoint")
    checkpoints.save_tokenizer(source)
    assert run("compile", source, "--target", target, "-o", tmp_path / "whole") == 0
    for stage in STAGES:
        assert run("compile", source, "--target", target, "--stop-after", stage, "-o", tmp_path / stage) == 0
        source = tmp_path / stage
    assert run("compile", source, "-o", tmp_path / "chained") == 0
    assert checkpoints.files_of(tmp_path / "chained") == checkpoints.files_of(tmp_path / "whole")


@pytest.mark.parametrize("stage", ["torch", "described", "tosa"])
@pytest.mark.always("torch")
def test_an_edit_takes_effect(stage, stages, tmp_path):
    source = edited(stages, stage, tmp_path / "edited", lambda text: text.replace("1.500000e+00", "1.0"))
    assert run("compile", source, "-o", tmp_path / "model") == 0
    assert_within_bound(scaledmm.load(tmp_path / "model")(CALL.a, CALL.scale_a[0]), CALL)


def test_upstream_parses_the_first_stage(stages):
    tool = Path(sys.executable).with_name("torch-mlir-opt")
    done = subprocess.run([tool, stages / "torch/program.mlir"], capture_output=True, text=True)
    assert done.returncode == 0 and "_scaled_mm_v2" in done.stdout, done.stderr


@pytest.mark.parametrize("stage", STAGES)
def test_inspect_shows_the_kernel_that_the_compile_will_have(stage, stages, capsys):
    def calls(folder):
        assert run("inspect", folder, "--json") == 0
        report = json.loads(capsys.readouterr().out)
        return [(call["layer"], call["recipe"], call["kernel"]) for call in report["calls"]]

    assert run("inspect", stages / stage) == 0 and "MXFP4" in capsys.readouterr().out
    assert calls(stages / stage) == calls(stages / "whole") != []


def test_scaledmm_opt_has_the_weights_that_a_kernel_repacks(stages, capsys):
    assert opt.main([str(stages / "bytes"), "--release-tosa-calls", "--bind-kernels", "--bind-weights"]) == 0
    assert "flow.parameter.named" in capsys.readouterr().out


def test_only_the_first_stage_serves_another_target(stages, capsys):
    assert run("inspect", stages / "torch", "--kernels", "portable") == 0 and "portable" in capsys.readouterr().out
    assert run("inspect", stages / "tosa", "--target", "h100") == 2 and "its own target" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("@main", "@other"), "@main must keep its name and its type"),
        (lambda text: re.sub(r'(weight"\(\) \{scaledmm.name = ")', r"\1other", text), "put such a tensor in weights"),
        (lambda text: text.replace("return", "retrun"), r"program\.mlir:\d+"),
    ],
)
def test_a_faulty_edit_is_named(change, message, stages, tmp_path, capsys):
    assert run("compile", edited(stages, "torch", tmp_path / "edited", change), "-o", tmp_path / "model") == 2
    assert re.search(message, capsys.readouterr().err)


def test_no_edit_is_overwritten(stages, tmp_path, capsys):
    folder = edited(stages, "tosa", tmp_path / "edited", lambda text: f"// mine\n{text}")
    before = checkpoints.files_of(folder)
    assert run("compile", stages / "described", "--stop-after", "tosa", "-o", folder) == 2
    assert run("compile", stages / "described", "-o", folder) == 2
    assert run("compile", folder, "-o", folder) == 2
    assert run("verify", folder) == 2 and f"{folder} stopped after a stage" in capsys.readouterr().err
    assert checkpoints.files_of(folder) == before
    with pytest.raises(scaledmm.InputError, match="stopped after the stage tosa; give it to `scaledmm compile`"):
        scaledmm.load(folder)


def test_emit_keeps_the_ir_that_it_reads(stages, tmp_path, capsys):
    folder = edited(stages, "torch", tmp_path / "edited", lambda text: f"// mine\n{text}")
    assert run("compile", folder, "--emit", "torch", "-o", folder / "program.mlir") == 2
    assert "the source itself" in capsys.readouterr().err

"""`verify --interpret` and `run --interpret`: a GPU's code, run with no GPU."""

import dataclasses
import importlib.metadata
import json

import numpy as np
import pytest
import torch

import scaledmm
from scaledmm.cli.main import main
from scaledmm.runtime.artifact import folder
from scaledmm.simulator import calls
from scaledmm.simulator.ptx import matrix, warps


def linear():
    torch.manual_seed(0)
    layer = scaledmm.quantize(torch.nn.Sequential(torch.nn.Linear(1024, 16, bias=False)).bfloat16(), "nvfp4a16")
    return layer, torch.randn(3, 1024, dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A saved program, its input, and its folder for an MI300X."""
    root, (layer, x) = tmp_path_factory.mktemp("files"), linear()
    scaledmm.save_program(torch.export.export(layer, (x,)), root / "layer.pt2")
    np.save(root / "x.npy", x.view(torch.uint16).numpy())
    assert main(["compile", str(root / "layer.pt2"), "-o", str(root / "layer"), "--target", "mi300x"]) == 0
    return root


@pytest.fixture
def here(files, monkeypatch):
    monkeypatch.chdir(files)


def test_a_rocm_folder_runs(here, capsys):
    layer, x = linear()
    assert main(["run", "layer", "--input", "x.npy", "-o", "y.npy", "--interpret"]) == 0
    assert "Interpreted for rocm:gfx942, with no GPU" in capsys.readouterr().err
    torch.testing.assert_close(torch.from_numpy(np.load("y.npy")).bfloat16(), layer(x))


def test_the_report_says_that_it_is_interpreted(here, capsys):
    assert main(["verify", "layer.pt2", "--target", "h100", "--interpret", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["interpreted"], report["rows"][0]["kernel"][:8]) == (True, True, "mma.sync")


def test_wrong_machine_code_fails(monkeypatch):
    layer, x = linear()
    monkeypatch.setattr(matrix, "multiply", lambda a, b, right=matrix.multiply: right(a, b[..., ::-1]))
    report = scaledmm.verify(layer, (x,), target="h100", interpret=True)
    assert not report.ok and "Interpreted for cuda:sm_90, with no GPU, the compiled program differs" in str(report)


@pytest.mark.exhaustive
def test_a_race_is_an_error_that_names_its_kernel(monkeypatch):
    layer, x = linear()
    monkeypatch.setattr(warps.Barrier, "leave", lambda self, chosen: self.expected.fill(False) or chosen)
    with pytest.raises(scaledmm.CompilerError, match=r"cuda:sm_90 stopped in the kernel \w+, at `ld.shared.*a race"):
        scaledmm.verify(layer, (x,), target="h100", interpret=True)


@pytest.mark.exhaustive
def test_a_checkpoint_s_prompt_and_next_token(request, capsys):
    checkpoint = request.config.rootpath / "test/fixtures/checkpoints/compressed-tensors-nvfp4"
    assert main(["verify", str(checkpoint), "--target", "mi355x", "--interpret"]) == 0
    assert "Interpreted for rocm:gfx950" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("verify layer.pt2 --interpret", 2, "only code for CUDA and ROCm is interpreted"),
        ("verify layer.pt2 --target mi300x", 3, "add --interpret"),
        ("verify layer --target mi300x --interpret", 2, "use `scaledmm run --interpret`"),
        ("run layer --input x.npy -o z.npy --interpret --device 1", 2, "leave --device out"),
    ],
)
def test_a_refusal(command, status, message, here, capsys):
    assert main(command.split()) == status
    assert message in capsys.readouterr().err


def test_a_missing_package_is_named_with_its_extra(monkeypatch):
    def distribution(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "distribution", distribution)
    with pytest.raises(scaledmm.InputError, match=r"needs ziglang; install scaledmm\[interpret\]"):
        scaledmm.verify("never_read.pt2", target="h100", interpret=True)


def test_a_long_run_is_announced_and_one_of_hours_refused(files):
    def interpret(size):
        small = folder.read(files / "layer")
        manifest = dataclasses.replace(small.manifest, calls=[small.manifest.calls[0] | dict.fromkeys("mnk", size)])
        return calls.interpret(dataclasses.replace(small, manifest=manifest), [[np.load(files / "x.npy")]])

    with pytest.raises(scaledmm.InputError, match=r"about \d+ hours; give fewer rows"):
        interpret(32768)
    with pytest.warns(UserWarning, match=r"about \d+ minutes"):
        interpret(8192)

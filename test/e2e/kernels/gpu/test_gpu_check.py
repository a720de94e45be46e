"""The GPU check: how it outlives its checks, and the command and the bundle on stubs of GPUs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.gpu.simulation import Machine

from scaledmm.cli.main import main
from scaledmm.core.tuning import read_tuning

BUILD = Path(__file__).parents[4] / "tools/gpu_check/build.py"
COMMAND = [sys.executable, "-c", "import sys; from scaledmm.cli.main import main; sys.exit(main())", "check-gpu"]
needs_cuda = pytest.mark.skipif(not torch.version.cuda, reason="this PyTorch is not built for CUDA")
MISBEHAVING = """
import os, shutil, sys, time
from functools import partial
from pathlib import Path
from scaledmm.gpu_check import plans, report, running

def compiled(folder): shutil.copytree(sys.argv[1], folder / "model")
def never_compiled(folder): time.sleep(100)
def refused(folder): raise ValueError("no kernel")
def right(built): yield "fine", 0.5
def crashes(built): yield "begun", 0.5; os.abort()
def hangs(built): time.sleep(100)
def raises(built): raise RuntimeError("a fault\\nin two lines")

def status(name, *checks):
    checks = [plans.Check("speed", report.RESULTS, rows.__name__, build.__name__, rows) for build, rows in checks]
    written, root = report.Report(Path(name + ".md"), name), Path(name)
    root.mkdir()
    running.run(checks, root, {check.folder: globals()[check.folder] for check in checks}, written, 1)
    return written.status

if __name__ == "__main__":
    passing = status("passing", (compiled, right))
    running._PATIENCE = 2 / plans.PART_SECONDS["speed"]
    failing = status("failing", (refused, right), *((compiled, rows) for rows in (crashes, hangs, raises, right)))
    plans.PART_SECONDS["speed"] = 0.5
    print(passing, failing, status("late", (never_compiled, right)))
"""


def rows(report, start):
    lines = report.read_text().splitlines()
    return [line.strip("| ").split(" | ")[1:] for line in lines if line.startswith(f"| {start}")]


def test_no_failure_hides_another_check_and_the_status_tells_of_lack_of_time(tmp_path):
    (tmp_path / "script.py").write_text(MISBEHAVING)
    model = next((Path(__file__).parents[3] / "fixtures/format_3").rglob("module.vmfb")).parent
    done = subprocess.run([sys.executable, "script.py", model], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "0 1 5", done.stdout + done.stderr
    failing = tmp_path / "failing.md"
    assert sorted(rows(failing, "right")) == [["FAILED to compile: ValueError: no kernel"], ["fine", "0.5"]]
    assert rows(failing, "crashes") == [["begun", "0.5"], ["FAILED: the process ended with status -6"]]
    assert rows(failing, "hangs") == [["FAILED: it had not ended after 2 s"]]
    assert rows(failing, "raises") == [["FAILED: RuntimeError: a fault"]]
    assert "0 wrong, 0 failed, 1 not run for lack of time" in (tmp_path / "late.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "cpu"], "is no GPU"),
        (["--target", "h100", "--size", "100"], "a multiple of 32"),
        (["--target", "h100", "--only", "mxfp5"], "no check of correctness or speed has 'mxfp5'"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message, capsys):
    assert main(["check-gpu", *arguments]) == 2
    assert message in capsys.readouterr().err


@needs_cuda
@pytest.mark.exhaustive
def test_the_command_checks_and_times_a_checkpoint_attention_and_a_quantised_layer(tmp_path):
    only = ["--only", "small layers", "causal attention, 2", "layer in fp8"]
    done = Machine("cuda:sm_90", torch_cuda=True).run([*COMMAND, "--size", "64", "--time-factor", "9", *only], tmp_path)
    assert done.returncode == 0, done.stdout
    report = tmp_path / "gpu-report.md"
    errors = [
        float(row[1]) for start in ("a checkpoint of two small layers |", "a layer") for row in rows(report, start)
    ]
    assert len(errors) == 6 and max(errors) <= 1
    steps = [row for row in rows(report, "a checkpoint of two small layers, decoding") if "greedy" in row[0]]
    (kernel, error, _, whole_call), peer = rows(report, "causal attention")
    assert len(steps) == 2 and "Triton" in kernel and 0 < float(error) <= 1 and float(whole_call) > 0
    assert peer == ["PyTorch's SDPA", "-"]  # its kernels do not run here


class Faulty(Machine):
    """The first kernel faults, and those with 16 blocks for few rows write nothing."""

    launches = 0

    def launch(self, image, name, *rest):
        self.launches += 1
        return self.launches > 1 and (
            (name.startswith("few_rows") and rest[0] == (16, 1, 1)) or super().launch(image, name, *rest)
        )


@needs_cuda
@pytest.mark.exhaustive
def test_a_bundle_runs_without_the_compilers_and_outlives_a_fault(tmp_path):
    parts = ["--parts", "correctness", "recipes", "tiles"]
    only = ["--only", "nvfp4, 80", "mxfp8, 16 x 64", "mxfp8, 64 x 64", "dynamic", "threads", "device", "sums"]
    command = [sys.executable, BUILD, "a100", "-o", "check.zip", "--size", "64", "--no-wheels", *parts, *only]
    subprocess.run(command, cwd=tmp_path, check=True)
    absent = ["torch_mlir", "iree.compiler", "torchao", "triton", "transformers", "xxhash", "greenlet", "tenacity"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    machine = Faulty("cuda:sm_80", torch_cuda=True)
    machine.environment["PYTHONPATH"] = str(tmp_path)
    done = machine.run([sys.executable, "check.zip", "--time-factor", "9", *parts], cwd=tmp_path)
    assert done.returncode == 1, done.stdout
    report = tmp_path / "gpu-report.md"
    faulted, portable = rows(report, "nvfp4")
    assert (
        faulted[0].startswith("FAILED: DeviceError: a kernel has faulted")
        and portable[0] == "portable"
        and float(portable[1]) <= 1
    )
    errors = [float(row[1]) for start in ("dynamic rows", "threads", "device tensors") for row in rows(report, start)]
    assert len(errors) == 8 and max(errors) <= 1
    assert [-26 < float(row[4].removeprefix("2^")) < -18 for row in rows(report, "sums")] == [True] * 4
    (_, error, _, whole_call), _, _, *tiles = rows(report, "mxfp8, 16 x")  # PyTorch's kernels do not run here
    assert float(error) <= 1 and float(whole_call) > 0
    assert report.read_text().count("FAILED") == 1
    assert rows(report, "mxfp8, 64 x")[0][1].endswith("WRONG")
    many, few = read_tuning(tmp_path / "gpu-tuning.json", "cuda:sm_80")
    assert len(tiles) == 3 and str(few.tile) in min(tiles, key=lambda cells: float(cells[3]))[0]
    assert (many.m, many.tile.x) == (64, 32)  # the only one that was right

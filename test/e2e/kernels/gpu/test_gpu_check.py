"""Both steps of tools/gpu_check, on a stub of an A100 on which some kernels go wrong."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.gpu.simulation import Machine

from scaledmm.core.tuning import read_tuning

BUILD = Path(__file__).parents[4] / "tools/gpu_check/build.py"


class Faulty(Machine):
    """The first kernel faults, and those with 16 blocks for few rows write nothing."""

    launches = 0

    def launch(self, image, name, *rest):
        self.launches += 1
        return self.launches > 1 and (
            (name.startswith("few_rows") and rest[0] == (16, 1, 1)) or super().launch(image, name, *rest)
        )


@pytest.mark.skipif(not torch.version.cuda, reason="this PyTorch is not built for CUDA")
@pytest.mark.exhaustive
def test_a_bundle_runs_without_the_compilers_and_outlives_a_fault(tmp_path):
    options = ["--size", "64", "--recipes", "nvfp4", "--timed", "mxfp8", "--no-checkpoint", "--no-wheels"]
    subprocess.run([sys.executable, BUILD, "a100", "-o", "check.zip", *options], cwd=tmp_path, check=True)
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(dict.fromkeys(['torch_mlir', 'iree.compiler', 'torchao', 'triton']))"
    )
    machine = Faulty("cuda:sm_80", torch_cuda=True)
    machine.environment["PYTHONPATH"] = str(tmp_path)
    done = machine.run([sys.executable, "check.zip", "--time-factor", "3"], cwd=tmp_path)
    assert done.returncode == 1, done.stdout
    lines = (tmp_path / "gpu-report.md").read_text().splitlines()

    def rows(start):
        return [line.strip("| ").split(" | ")[1:] for line in lines if line.startswith(f"| {start}")]

    faulted, portable = rows("nvfp4")
    assert faulted[0].startswith("FAILED") and portable[1] == "portable" and float(portable[2]) <= 1
    errors = [float(row[1]) for start in ("dynamic rows", "threads", "device tensors") for row in rows(start)]
    assert len(errors) == 8 and max(errors) <= 1
    assert [-26 < float(row[4].removeprefix("2^")) < -18 for row in rows("sums")] == [True] * 4
    (_, error, _, whole_call), _, *tiles = rows("mxfp8, 16 x")  # the second is of PyTorch's kernels, which fail here
    assert float(error) <= 1 and float(whole_call) > 0
    assert rows("mxfp8, 64 x")[0][1].endswith("WRONG") and lines[-1].startswith("3 wrong, 3 failed, 0 not run")
    few, many = read_tuning(tmp_path / "gpu-tuning.json", "cuda:sm_80")
    assert len(tiles) == 3 and str(few.tile) in min(tiles, key=lambda cells: float(cells[3]))[0]
    assert (many.m, many.tile.x) == (64, 32)  # the only one that was right

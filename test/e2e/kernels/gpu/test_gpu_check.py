"""Both steps of tools/gpu_check, on Vulkan. This is also where every recipe runs on Vulkan."""

import os
import subprocess
import sys
from pathlib import Path

BUILD = Path(__file__).parents[4] / "tools/gpu_check/build.py"


def test_a_bundle_runs_without_the_compilers_and_reports(vulkan, tmp_path):
    options = ["--size", "64", "--recipes", "mxfp8", "--no-wheels"]
    subprocess.run([sys.executable, BUILD, "vulkan", "-o", "check.zip", *options], cwd=tmp_path, check=True)
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(dict.fromkeys(['torch_mlir', 'iree.compiler', 'torchao', 'triton']))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "check.zip"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "gpu-report.md").read_text()
    assert report.count(" x ") == 2 * (1 + 10 + 2), "a header, ten recipes and two timings"
    assert "| nvfp4_two_level | 5 x 130 x 512 |" in report and report.endswith("Every result is within its bound.\n")

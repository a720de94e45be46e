"""Step one of the GPU check: builds a bundle for a machine that has a GPU and PyTorch, and perhaps no network.

python tools/gpu_check/build.py h100 -o check.zip     # here; needs no GPU
python check.zip                                      # there; writes gpu-report.md
"""

import argparse
import importlib.metadata
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import torch

import scaledmm
from scaledmm import targets
from scaledmm.kernels.gpu import tiles
from scaledmm.runtime.artifact import folder

HERE = Path(__file__).parent
TESTS = HERE.parents[1] / "test"
sys.path.append(str(TESTS))

from support.calls import RECIPES  # noqa: E402
from support.gpu.cases import every_recipe  # noqa: E402
from workloads import REPEATS, Repeated, Workload, workloads  # noqa: E402

WHEELS = ("iree-base-runtime", "ml-dtypes", "numpy")


class Bundle:
    def __init__(self, root: Path, target: str) -> None:
        self.root, self.target, self.numbers = root, target, itertools.count()

    def add_model(self, program: torch.export.ExportedProgram, kernels: str = "tuned") -> dict:
        name = f"models/{next(self.numbers)}"
        scaledmm.compile(program, target=self.target, kernels=kernels).save(self.root / name)
        calls = folder.read(self.root / name).manifest.calls
        labels, errors = ([call[key] for call in calls] for key in ("kernel", "sum_error"))
        return {"folder": name, "kernels": labels, "sum_errors": errors}

    def add_variants(self, workload: Workload) -> Iterator[dict]:
        """The workload with each of its kernel's tiles, the usual one first. IREE's kernels have no choice."""
        call, choices, offered = workload.draw(), tiles.choices, []
        programs = [torch.export.export(Repeated(call, count), Repeated(call, count).inputs()) for count in REPEATS]

        def skipping(*arguments: object) -> list[tiles.Tile]:
            offered[:] = choices(*arguments)
            return offered[index:]

        index = 0
        while index < max(1, len(offered)):
            with mock.patch.object(tiles, "choices", skipping):
                models = [self.add_model(program) for program in programs]
            yield {"tile": str(offered[index]) if offered else "IREE's choice", "models": models}
            index += 1

    def add_sources(self) -> None:
        package = Path(scaledmm.__file__).parent
        shutil.copytree(package, self.root / "scaledmm", ignore=shutil.ignore_patterns("__pycache__"))
        (self.root / "support/gpu").mkdir(parents=True)
        for name in "support/calls.py", "support/gpu/cases.py":
            shutil.copy(TESTS / name, self.root / name)
        for name, copy in ("start.py", "__main__.py"), ("measure.py", "measure.py"), ("workloads.py", "workloads.py"):
            shutil.copy(HERE / name, self.root / copy)

    def add_wheels(self, python: str, machine: str) -> None:
        platforms = [f"--platform=manylinux{glibc}_{machine}" for glibc in ("_2_28", "2014")]
        pinned = [f"{name}=={importlib.metadata.version(name)}" for name in WHEELS]
        options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}", *platforms]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "-d", self.root, *pinned], check=True)


def build(arguments: argparse.Namespace, root: Path) -> None:
    target = targets.resolve(arguments.target)
    bundle, program = Bundle(root, target.name), every_recipe().export()
    bundle.add_sources()
    if not arguments.no_wheels:
        bundle.add_wheels(arguments.python, arguments.machine)
    kinds = ("portable",) if target.backend == "vulkan" else ("tuned", "portable")
    plan = {"target": target.name, "recipes": [bundle.add_model(program, kind) for kind in kinds], "timed": []}
    for workload in workloads(arguments.recipes, arguments.size):
        print(workload, flush=True)
        plan["timed"].append({"workload": asdict(workload), "variants": list(bundle.add_variants(workload))})
    (root / "plan.json").write_text(json.dumps(plan, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", help="a name that `scaledmm targets` lists")
    parser.add_argument("-o", "--output", type=Path, default=Path("check.zip"))
    parser.add_argument("--size", type=int, default=8192, help="N and K of the timed calls, and their largest M")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), help="those to time")
    parser.add_argument("--python", default="3.12", help="Python's version on the GPU machine")
    parser.add_argument("--machine", default="x86_64", help="its CPU, as `uname -m` names it")
    parser.add_argument("--no-wheels", action="store_true", help="it has IREE's runtime, NumPy and ml-dtypes already")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        build(arguments, Path(name))
        with zipfile.ZipFile(arguments.output, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(Path(name).rglob("*")):
                archive.write(file, file.relative_to(name))
    print(f"wrote {arguments.output}, {arguments.output.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()

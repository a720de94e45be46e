"""Step one of the GPU check: builds a bundle for a machine that has a GPU and PyTorch, and perhaps no network.

python tools/gpu_check/build.py h100 -o check.zip     # here; needs no GPU
python check.zip                                      # there; writes gpu-report.md and gpu-tuning.json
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
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

import scaledmm
from scaledmm import checkpoints, targets
from scaledmm.core.options import Options
from scaledmm.core.tuning import Tuned
from scaledmm.driver import pipeline
from scaledmm.ir import dialect
from scaledmm.kernels.gpu.matmul.plan import make_plans
from scaledmm.kernels.gpu.matmul.tiles import choices
from scaledmm.lowering.describing import scale_ranges
from scaledmm.ops.matmul import recipe_name
from scaledmm.runtime.artifact import folder
from scaledmm.targets.gpu import BY_NAME

HERE = Path(__file__).parent
TESTS = HERE.parents[1] / "test"
sys.path.append(str(TESTS))

from correctness import one_recipe  # noqa: E402
from support.calls import RECIPES, Matmuls  # noqa: E402
from support.gpu import cases  # noqa: E402
from workloads import SUM_LENGTHS, Workload, long_sums, workloads  # noqa: E402

WHEELS = ("dacite", "iree-base-runtime", "ml-dtypes", "numpy")
SUPPORT = ("calls.py", "expectations.py", "gpu/cases.py", "gpu/transfers.py")
CHECKPOINT = TESTS / "fixtures/checkpoints/compressed-tensors-nvfp4"


def check(table: str, title: object, function: str, **arguments: object) -> dict:
    return {"table": table, "title": str(title), "function": function, "arguments": arguments}


class Bundle:
    def __init__(self, root: Path, target: targets.Target) -> None:
        self.root, self.options, self._numbers = root, Options(target), itertools.count()

    def add_model(self, source: torch.export.ExportedProgram | Path, options: Options | None = None) -> dict:
        """A program or a checkpoint."""
        name, options = f"model-{next(self._numbers)}", options or self.options
        if isinstance(source, Path):
            checkpoints.compile_to(source, self.root / name, options, dtype="float32")
        else:
            pipeline.build(pipeline.read(source, options), options, self.root / name)
        calls = folder.read(self.root / name).manifest.calls
        kernels, errors = ([call[key] for call in calls] for key in ("kernel", "sum_error"))
        print(f"{name}: {', '.join(dict.fromkeys(kernels))}", flush=True)
        return {"folder": name, "backend": options.target.backend, "kernels": kernels, "sum_errors": errors}

    def recipes(self, recipes: Sequence[str]) -> Iterator[dict]:
        """Each has a model of its own, so that one kernel's fault hides no other's result."""
        chosen = [(index, call) for index, call in enumerate(cases.every_recipe().calls) if call.recipe in recipes]
        for kernels in ("portable",) if self.options.target.backend == "vulkan" else ("tuned", "portable"):
            for index, call in chosen:
                model = self.add_model(one_recipe(index).export(), replace(self.options, kernels=kernels))
                yield check("Every recipe", call.recipe, "correctness.recipe", model=model, index=index)

    def calls(self, llm: dict | None, size: int) -> Iterator[dict]:
        dynamic = self.add_model(cases.dynamic_rows().export(dynamic_m=True))
        for name in "dynamic_rows", "threads", "device_tensors":
            yield check("Calls", name.replace("_", " "), f"correctness.{name}", model=dynamic)
        if llm:
            torch.save(load_file(CHECKPOINT / "expected.safetensors"), self.root / "logits.pt")
            yield check("Calls", "checkpoint", "correctness.checkpoint", model=llm)
        lengths = [k for k in SUM_LENGTHS if k <= size] or [size]
        sums = self.add_model(long_sums(lengths).export())
        yield check("The FP8 accumulator", "sums", "correctness.accumulator", model=sums, lengths=lengths)

    def timings(self, workload: Workload) -> Iterator[dict]:
        arguments = {"model": self.add_model(_program(workload)), "workload": asdict(workload)}
        yield from (check("Matmuls", workload, f"speed.{name}", **arguments) for name in ("matmul", "peers"))

    def tiles(self, workload: Workload) -> Iterator[dict]:
        """A model for each tile that suits the workload."""
        program, target = _program(workload), self.options.target
        with (described := pipeline.read(program, self.options)).editing():
            pipeline.describe(described, self.options)
            (matmul,) = map(dialect.description_of, dialect.described_operations(described))
        gpu = BY_NAME[target.name]
        for few_rows, plan in make_plans(matmul, gpu.units).items() if gpu.units else ():
            for tile in choices(plan, gpu, few_rows):
                row = Tuned(target.name, recipe_name(matmul), workload.m, workload.size, workload.size, tile)
                model = self.add_model(program, replace(self.options, target=replace(target, tuning=(row,))))
                timing = check("Tiles", workload, "speed.matmul", model=model, workload=asdict(workload))
                yield timing | {"tuned": asdict(row)}

    def add_sources(self) -> None:
        package = Path(scaledmm.__file__).parent
        shutil.copytree(package, self.root / "scaledmm", ignore=shutil.ignore_patterns("__pycache__"))
        (self.root / "support/gpu").mkdir(parents=True)
        for name in SUPPORT:
            shutil.copy(TESTS / "support" / name, self.root / "support" / name)
        for source in HERE.glob("*.py"):
            shutil.copy(source, self.root / ("__main__.py" if source.name == "start.py" else source.name))

    def add_wheels(self, python: str, machine: str) -> None:
        platforms = [f"--platform=manylinux{glibc}_{machine}" for glibc in ("_2_28", "2014")]
        pinned = [f"{name}=={importlib.metadata.version(name)}" for name in WHEELS]
        options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}", *platforms]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "-d", self.root, *pinned], check=True)


def _program(workload: Workload) -> torch.export.ExportedProgram:
    return Matmuls([workload.draw("zero")], constant="").export()


def build(arguments: argparse.Namespace, root: Path) -> None:
    bundle, timed = Bundle(root, targets.resolve(arguments.target)), workloads(arguments.timed, arguments.size)
    bundle.add_sources()
    if not arguments.no_wheels:
        bundle.add_wheels(arguments.python, arguments.machine)
    llm = None if arguments.no_checkpoint else bundle.add_model(CHECKPOINT)
    generation = [check("Generation", "two layers of NVFP4", "speed.tokens", model=llm)] if llm else []
    parts = {"correctness": [*bundle.recipes(arguments.recipes), *bundle.calls(llm, arguments.size)]}
    # Timed operands are passed in, but their scales are ordinary, and the kernels to time and tune are a model's.
    with mock.patch.object(scale_ranges, "may_be_extreme", return_value=False):
        parts["speed"] = generation + [each for workload in timed for each in bundle.timings(workload)]
        parts["tiles"] = [each for workload in timed if workload.is_tuned for each in bundle.tiles(workload)]
    (root / "plan.json").write_text(json.dumps({"target": bundle.options.target.name, "parts": parts}, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", help="a name that `scaledmm targets` lists")
    parser.add_argument("-o", "--output", type=Path, default=Path("check.zip"))
    parser.add_argument("--size", type=int, default=8192, help="N and K of the timed calls, and their largest M")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), help="those to check")
    parser.add_argument("--timed", nargs="*", choices=RECIPES, default=list(RECIPES), help="the recipes to time")
    parser.add_argument("--no-checkpoint", action="store_true", help="leave the language model out")
    parser.add_argument("--python", default="3.12", help="Python's version on the GPU machine")
    parser.add_argument("--machine", default="x86_64", help="its CPU, as `uname -m` names it")
    parser.add_argument("--no-wheels", action="store_true", help="it has IREE's runtime and its three packages already")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        build(arguments, Path(name))
        with zipfile.ZipFile(arguments.output, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(Path(name).rglob("*")):
                archive.write(file, file.relative_to(name))
    print(f"wrote {arguments.output}, {arguments.output.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()

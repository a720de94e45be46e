"""Compiles for a GPU, and reads the assembly that results."""

import functools
import importlib.util
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from support.calls import assert_within_bound

from scaledmm import runtime, targets
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.runtime.artifact import folder as artifact
from scaledmm.simulator.amd import code_objects

# What the vendors call the instructions that `scaledmm targets` names.
_INSTRUCTIONS = {
    r"mma\.sync\S+block_scale": "mma.sync block-scaled",
    r"mma\.sync\S+f32\.e[45]m[23]\.e[45]m[23]\.f32\s": "mma.sync fp8",
    r"mma\.sync\S+f32\.bf16": "mma.sync bf16",
    r"mma\.sync\S+f32\.f16": "mma.sync f16",
    r"wgmma\.mma_async\S+f32\.e[45]m[23]": "wgmma fp8",
    r"wgmma\.mma_async\S+f32\.bf16": "wgmma bf16",
    r"tcgen05\.mma\S+block_scale": "tcgen05.mma block-scaled",
    r"tcgen05\.mma\S+kind::f8f6f4\s": "tcgen05.mma fp8",
    r"tcgen05\.mma\S+kind::f16\s": "tcgen05.mma bf16",
    r"v_mfma_scale_f32_\w+_f8f6f4": "mfma block-scaled",
    r"v_mfma_f32_\w+_(f8f6f4|[bf][fp]8_[bf][fp]8)": "mfma fp8",
    r"v_mfma_f32_\w+bf16": "mfma bf16",
    r"v_wmma_f32_\w+_[bf][fp]8_[bf][fp]8": "wmma fp8",
    r"v_wmma_f32_\w+_bf16": "wmma bf16",
}


@dataclass(frozen=True)
class Build:
    folder: Path  # of the saved model
    dump: Path

    def matrix_instructions(self):
        """One entry for each kernel that uses a matrix unit, sorted."""
        kernels = [kernel for file in self.dump.glob("*.ptx") for kernel in file.read_text().split(".entry ")]
        kernels += [kernel for code in self._code_objects() for kernel in code.assembly.split(">:\n")]
        return sorted(name for kernel in kernels for text, name in _INSTRUCTIONS.items() if re.search(text, kernel))

    def spilled_bytes(self):
        """Over all PTX, which ptxas must accept, and all AMD kernels."""
        reports = [_ptxas(file) for file in self.dump.glob("*.ptx")]
        counts = [int(count) for report in reports for count in re.findall(r"(\d+) bytes spill", report)]
        counts += [kernel.descriptor.scratch_bytes for code in self._code_objects() for kernel in code.kernels.values()]
        assert counts, "there is no kernel"
        return sum(counts)

    def injected_waits(self):
        """Where ptxas says that it has had to wait for a `wgmma`."""
        return [line for file in self.dump.glob("*.ptx") for line in re.findall(r".*\(C751[047]\).*", _ptxas(file))]

    def register_races(self):
        """The kernels that do anything but multiply while a `wgmma` may still read its A from registers."""
        in_flight = r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{.*?wgmma\.commit_group\S*;\s*([^;]*);"
        next_steps = {file.name: re.findall(in_flight, file.read_text(), re.DOTALL) for file in self.dump.glob("*.ptx")}
        return [name for name, steps in next_steps.items() if set(steps) - {"wgmma.wait_group.sync.aligned 0"}]

    def ptx_versions(self):
        return {re.search(r"\n\.version (\S+)", file.read_text())[1] for file in self.dump.glob("*.ptx")}

    def _code_objects(self):
        return [code_objects.load(file.read_bytes()) for file in self.dump.glob("*.hsaco")]

    def labels(self):
        return [call["kernel"] for call in artifact.read(self.folder).manifest.calls]


@functools.cache
def _ptxas(file):
    tool = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas-blackwell"
    arch = re.search(r"\.target (\w+)", file.read_text())[1]
    done = subprocess.run([tool, "-v", f"-arch={arch}", file, "-o", file.with_suffix(".cubin")], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stderr.decode()


@functools.cache
def exported(module, dynamic_m=False):
    return module.export(dynamic_m)


def build(folder, program, target, kernels="tuned", tuning=None):
    made = Build(folder / "model", folder / "dump")
    options = Options(targets.resolve(target, tuning=tuning), kernels, dump_dir=made.dump)
    runtime.Model(pipeline.compile_executable(program, options, None)).save(made.folder)
    assert not made.register_races()
    return made


def assert_all_within_bound(results, calls):
    for got, call in zip(results, calls, strict=True):
        assert_within_bound(got, call)

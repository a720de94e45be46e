"""Compiles for a GPU, and reads the assembly that results."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.calls import assert_within_bound
from support.gpu import assemblers, sass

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
_A_IN_REGISTERS = r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{"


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
        """Over all PTX, which the newest ptxas must accept, and all AMD kernels."""
        counts = [assemblers.assemble(file).spilled_bytes for file in self.dump.glob("*.ptx")]
        counts += [kernel.descriptor.scratch_bytes for code in self._code_objects() for kernel in code.kernels.values()]
        assert counts, "there is no kernel"
        return sum(counts)

    def assert_assembles_well(self):
        """By the oldest assembler that reads each file, and by the newest. It may skip the test, so it comes last."""
        if not assemblers.are_installed():
            pytest.skip("it passes up to NVIDIA's old assemblers, which test/support/gpu/assemblers.py installs")
        for file in self.dump.glob("*.ptx"):
            for release in (assemblers.oldest(file), assemblers.NEWEST):
                made = assemblers.assemble(file, release)
                races = re.search(_A_IN_REGISTERS, file.read_text()) and sass.register_races(made.sass())
                assert not (faults := made.spilled_bytes or made.injected_waits or races), (file.name, release, faults)

    def register_races(self):
        """The kernels that do anything but multiply while a `wgmma` may still read its A from registers."""
        in_flight = _A_IN_REGISTERS + r".*?wgmma\.commit_group\S*;\s*([^;]*);"
        next_steps = {file.name: re.findall(in_flight, file.read_text(), re.DOTALL) for file in self.dump.glob("*.ptx")}
        return [name for name, steps in next_steps.items() if set(steps) - {"wgmma.wait_group.sync.aligned 0"}]

    def ptx_versions(self):
        return {re.search(r"\n\.version (\S+)", file.read_text())[1] for file in self.dump.glob("*.ptx")}

    def _code_objects(self):
        return [code_objects.load(file.read_bytes()) for file in self.dump.glob("*.hsaco")]

    def labels(self):
        return [call["kernel"] for call in artifact.read(self.folder).manifest.calls]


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

"""Calls a compiled folder on a simulated GPU. The calls are made in a child process, which loads the stub driver."""

import math
import pickle
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from scaledmm import subprocesses
from scaledmm.core.progress import Progress
from scaledmm.core.target import Target
from scaledmm.errors import CompilerError, Error, InputError
from scaledmm.runtime.artifact import folder as artifact
from scaledmm.runtime.artifact.manifest import Manifest, Requirements
from scaledmm.runtime.executable import Executable
from scaledmm.simulator import tools
from scaledmm.simulator.machine import VENDORS, Machine
from scaledmm.simulator.memory import Array, KernelFaultError, Memory, Shape

# On one core of a Zen 4, to within a factor of about three.
_PRODUCTS_A_SECOND = {"tuned": 2e8, "portable": 6e6}
_FEWEST_ROWS = 50  # decoding a weight takes as long as multiplying this many by it
_WARNING_SECONDS, _MOST_SECONDS = 300, 3 * 3600


def check_target(target: Target | Requirements) -> None:
    """Before anything is compiled."""
    if target.backend not in VENDORS:
        raise InputError(
            f"only code for CUDA and ROCm is interpreted, and this is for {target.name}; name a GPU target"
        )
    tools.check_installed(target.backend)


def interpret(
    folder: artifact.Folder, calls: Sequence[Sequence[Array]], function: str | None = None
) -> list[list[Array]]:
    """The results of each call. Later ones find the state that earlier ones left, and count as checked."""
    check_target(target := folder.manifest.target)
    _check_length(sum(_seconds(folder.manifest, function, inputs) for inputs in calls))
    with tempfile.TemporaryDirectory() as scratch, Progress("{desc} [{elapsed}]") as progress:
        file = Path(scratch, "exchange")
        file.write_bytes(pickle.dumps((folder.path.resolve(), calls, function)))
        try:
            done = _Showing(target.name, progress).run([sys.executable, "-P", "-m", __name__, file])
        except KernelFaultError as fault:
            raise CompilerError(f"the interpreter of {target.name} stopped in the kernel {fault}") from None
        if done.returncode:
            raise CompilerError(f"the interpreted call failed ({subprocesses.ending(done)}): {done.stdout[-2000:]}")
        outcome = pickle.loads(file.read_bytes())
    if isinstance(outcome, Error):
        raise outcome
    return outcome


def _seconds(manifest: Manifest, function: str | None, inputs: Sequence[Array]) -> float:
    """Of the matmuls. A size that is known only at run time is taken for the product of the call's own."""
    signature = manifest.functions[manifest.function(function)].signature
    dynamic, total = math.prod(signature.bind([array.shape for array in inputs]).values()), 0.0
    for call in manifest.calls:
        if {"n", "k"} <= call.keys():
            m, n, k = (call.get(size) or dynamic for size in "mnk")
            if "portable" in call["kernel"]:
                total += m * n * k / _PRODUCTS_A_SECOND["portable"]
            else:
                total += max(m, _FEWEST_ROWS) * n * k / _PRODUCTS_A_SECOND["tuned"]
    return total


def _check_length(seconds: float) -> None:
    cure = "give fewer rows or tokens, or take one layer of the model"
    if seconds > _MOST_SECONDS:
        raise InputError(f"interpreting this would take about {seconds / 3600:,.0f} hours; {cure}")
    if seconds > _WARNING_SECONDS:
        warnings.warn(
            f"interpreting this will take about {seconds / 60:.0f} minutes; to be quicker, {cure}", stacklevel=2
        )


class _Showing(Machine):
    def __init__(self, target: str, progress: Progress) -> None:
        super().__init__(target)
        self._progress, self._launches = progress, 0

    def launch(
        self, image: bytes, name: str, grid: Shape, block: Shape, shared_bytes: int, values: list[int], memory: Memory
    ) -> bool:
        self._launches += 1
        self._progress.stage(f"interpreting launch {self._launches}: {name[:30]}", 0)
        return super().launch(image, name, grid, block, shared_bytes, values, memory)


def _call_in_child(file: Path) -> None:
    path, calls, function = pickle.loads(file.read_bytes())
    outcome: object
    try:
        executable = Executable(artifact.read(path), None)
        outcome = [executable.run(inputs, checked=step > 0, function=function) for step, inputs in enumerate(calls)]
    except Error as error:
        outcome = error
    file.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _call_in_child(Path(sys.argv[1]))

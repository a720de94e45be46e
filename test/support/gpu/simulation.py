"""Runs scripts and saved models on the simulator's machine.

run(folder, [inputs], "cuda:sm_90").results                  # calls a saved model
Machine("cuda:sm_80", "cuda:sm_90").python(script, value)    # runs any script there
"""

import itertools
import pickle
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import torch

from scaledmm.simulator import machine as simulator


@dataclass(frozen=True)
class Costs:
    launches: int
    submissions: int  # that launch a kernel
    waits: int  # one for each submission, those of transfers too
    allocations: int
    copied_bytes: int  # within the device


class Machine(simulator.Machine):
    """With `torch_cuda`, PyTorch can keep tensors on the GPUs too."""

    seconds = 900

    def __init__(self, *gpus, torch_cuda=False, **settings):
        super().__init__(*gpus, **settings)
        if torch_cuda:
            folder = simulator.library(Path(__file__).with_name("torch_cuda.c"), "libcuda.so.1").name
            self.environment |= {"LD_LIBRARY_PATH": folder, "LD_PRELOAD": f"{folder}/libcuda.so.1"}

    def between(self, start, end):
        """The lines of the log between a script's two notes, the last time that it made them."""
        first, last = (len(self.log) - self.log[::-1].index([note]) for note in (start, end))
        return self.log[first : last - 1]

    def costs(self, start, end):
        lines = self.between(start, end)
        work = [first for first, *_ in lines if first in ("event", "launch", "upload", "download", "copy")]
        batches = [list(run) for is_end, run in itertools.groupby(work, lambda first: first == "event") if not is_end]
        return Costs(
            launches=work.count("launch"),
            submissions=sum("launch" in batch for batch in batches),
            waits=len(batches),
            allocations=sum(first == "allocate" for first, *_ in lines),
            copied_bytes=sum(int(rest[0]) for first, *rest in lines if first == "copy"),
        )

    def python(self, script, value=None):
        """Runs a script that finds `value` in a variable of that name, and returns what it leaves in `result`."""
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "exchange")
            file.write_bytes(pickle.dumps((textwrap.dedent(script), value)))
            done = self.run([sys.executable, "-P", Path(__file__).with_name("script_runner.py"), file])
            assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout[-4000:]}"
            result, error = pickle.loads(file.read_bytes())
        if error:
            raise error
        return result


@dataclass(frozen=True)
class Run:
    results: list  # of each call
    largest_allocation: int


def run(folder, calls, gpu, **settings):
    """Calls the model in `folder` with each tuple of tensors, on a `Machine` with that GPU."""
    machine = Machine(gpu, **settings)
    return Run(call(machine, folder, calls), max(int(size) for size, _ in machine.noted("allocate")))


def call(machine, folder, calls):
    script = "model = scaledmm.load(value[0]); result = [model(*arguments) for arguments in value[1]]"
    return machine.python(script, (folder, [[as_array(tensor) for tensor in call] for call in calls]))


def as_array(tensor):
    """The child does without torch, so types that NumPy lacks go as their bits."""
    bits = {1: torch.uint8, 2: torch.uint16}
    plain = tensor.dtype == torch.float16 or not tensor.is_floating_point() or tensor.itemsize not in bits
    return (tensor if plain else tensor.view(bits[tensor.itemsize])).numpy()


def as_tensor(array, dtype):
    """The inverse of `as_array`."""
    return torch.tensor(array.view(f"i{array.itemsize}")).view(dtype)

"""A machine with GPUs that do not exist: IREE's real drivers on stubs, and interpreters of machine code behind them.

run(folder, [inputs], "cuda:sm_90").results                  # calls a saved model
Machine("cuda:sm_80", "cuda:sm_90").python(script, value)    # runs any script there
"""

import contextlib
import functools
import importlib
import itertools
import mmap
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from support.gpu.memory import KernelFaultError, Memory

_STUBS = Path(__file__).with_name("stubs")
_ARENA = _ARENA_SIZE = 1 << 37  # as in stub.h
_HOST = 254
_SECONDS = 900
# From NVIDIA's table of compute capabilities, and AMD's of its accelerators. Others have 64.
_SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx950": 160}


@dataclass(frozen=True)
class _Vendor:
    source: str
    library: str  # only the versioned name, as in a container
    interpreter: str
    driver_version: int


_VENDORS = {
    "cuda": _Vendor("cuda.c", "libcuda.so.1", "support.gpu.ptx", 13000),
    "rocm": _Vendor("hip.c", "libamdhip64.so.7", "support.gpu.amd", 70000000),
}


@functools.cache
def library(source, name):
    """A folder that holds the stub, and lasts as long as this process."""
    folder = tempfile.TemporaryDirectory()
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", _STUBS / source, "-o", name]
    subprocess.run(command, cwd=folder.name, check=True)
    return folder


@dataclass(frozen=True)
class Costs:
    launches: int
    submissions: int  # that launch a kernel
    waits: int  # one for each submission, those of transfers too
    allocations: int
    copied_bytes: int  # within the device


class Machine:
    """Has a GPU of each of these targets. With only a vendor's name, such as "cuda", it has a driver and no GPU.

    With `torch_cuda`, PyTorch can keep tensors on the GPUs too.
    """

    def __init__(self, *gpus, driver_version=None, shared_kib=None, torch_cuda=False):
        self._vendor = _VENDORS[gpus[0].partition(":")[0]]
        architectures = [gpu.partition(":")[2] for gpu in gpus]
        self.environment = {
            "LD_LIBRARY_PATH": library(self._vendor.source, self._vendor.library).name,
            "STUB_GPUS": " ".join(architectures),
            "STUB_DRIVER_VERSION": str(driver_version or self._vendor.driver_version),
            "STUB_SHARED_BYTES": str(1024 * (shared_kib or _SHARED_KIB.get(architectures[-1], 64))),
        }
        if torch_cuda:
            folder = library("torch_cuda.c", self._vendor.library).name
            self.environment |= {"LD_LIBRARY_PATH": folder, "LD_PRELOAD": f"{folder}/{self._vendor.library}"}
        self.log = []  # what the driver did in the last run: the words of each NOTE in the stubs

    def noted(self, event, after=None):
        """The rest of each line of the log that starts with `event`, perhaps only after a script's `note(after)`."""
        start = self.log.index([after]) if after else 0
        return [rest for first, *rest in self.log[start:] if first == event]

    def costs(self, start, end):
        """What the driver did between a script's two notes."""
        lines = self.log[self.log.index([start]) : self.log.index([end])]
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

    def run(self, command, cwd=None):
        """Runs a command, and the kernels that it launches. A faulty kernel or a broken rule of the driver raises."""
        with tempfile.TemporaryDirectory() as name, socket.socket(socket.AF_UNIX) as server, _arena() as (path, arena):
            files = {f"STUB_{kind}": Path(name, kind) for kind in ("SOCKET", "LOG", "OUTPUT")}
            files["STUB_LOG"].touch()
            server.bind(str(files["STUB_SOCKET"]))
            server.listen()
            environment = os.environ | self.environment | files | {"STUB_ARENA": path}
            with files["STUB_OUTPUT"].open("w") as output:
                options = {"stdout": output, "stderr": output, "start_new_session": True}
                child = subprocess.Popen(command, cwd=cwd, env=environment, **options)
            try:
                self._serve(server, child, arena)
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            self.log = [line.split() for line in files["STUB_LOG"].read_text().splitlines()]
            assert not (broken := self.noted("broken")), " ".join(broken[0])
            return subprocess.CompletedProcess(command, child.returncode, files["STUB_OUTPUT"].read_text())

    def launch(self, image, name, grid, block, shared_bytes, values, memory):
        """Returns whether the driver should report success."""
        interpreter = importlib.import_module(self._vendor.interpreter)
        interpreter.launch(image, name, grid, block, shared_bytes, values, memory)
        return True

    def _serve(self, server, child, arena):
        memory, deadline = Memory(arena[:_ARENA_SIZE], arena[_ARENA_SIZE:], _ARENA), time.monotonic() + _SECONDS
        while child.poll() is None:
            assert time.monotonic() < deadline, f"{child.args} hangs"
            if select.select([server], [], [], 0.05)[0]:
                with server.accept()[0] as connection, connection.makefile() as lines:
                    name, *numbers = lines.readline().split()
                    device, start, size, shared_bytes, *numbers = map(int, numbers)
                    grid, block, values = tuple(numbers[:3]), tuple(numbers[3:6]), numbers[6:]
                    _check_owners(name, device, values, memory)
                    if self.launch(
                        arena[start : start + size].tobytes(), name, grid, block, shared_bytes, values, memory
                    ):
                        connection.send(b".")


@contextlib.contextmanager
def _arena():
    """The path by which a stub opens it, and its bytes. Only the pages in use take memory."""
    with os.fdopen(os.memfd_create("arena"), "r+b") as file:
        file.truncate(2 * _ARENA_SIZE)
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}", np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


def _check_owners(name, device, values, memory):
    owners = {int(memory.live[value - _ARENA]) - 1 for value in values if 0 <= value - _ARENA < _ARENA_SIZE}
    if others := owners - {-1, device, _HOST}:
        raise KernelFaultError(f"{name} runs on device {device}, and is given memory of device {others.pop()}")


@dataclass(frozen=True)
class Run:
    results: list  # of each call
    largest_allocation: int


def run(folder, calls, gpu, **settings):
    """Calls the model in `folder` with each tuple of tensors, on a `Machine` with that GPU."""
    machine, calls = Machine(gpu, **settings), [[as_array(tensor) for tensor in call] for call in calls]
    script = "model = scaledmm.load(value[0]); result = [model(*arguments) for arguments in value[1]]"
    results = machine.python(script, (folder, calls))
    return Run(results, max(int(size) for size, _ in machine.noted("allocate")))


def as_array(tensor):
    """The child does without torch, so types that NumPy lacks go as their bits."""
    bits = {1: torch.uint8, 2: torch.uint16}
    plain = tensor.dtype == torch.float16 or not tensor.is_floating_point() or tensor.itemsize not in bits
    return (tensor if plain else tensor.view(bits[tensor.itemsize])).numpy()


def as_tensor(array, dtype):
    """The inverse of `as_array`."""
    return torch.tensor(array.view(f"i{array.itemsize}")).view(dtype)

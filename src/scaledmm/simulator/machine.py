"""A machine with GPUs that do not exist: IREE's real drivers on stubs, with interpreters behind them."""

import contextlib
import functools
import importlib
import mmap
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scaledmm.simulator.memory import KernelFaultError, Memory

_DRIVERS = Path(__file__).with_name("drivers")
_ARENA = _ARENA_SIZE = 1 << 37  # as in stub.h
_HOST = 254
_SECONDS = 900
# From NVIDIA's table of compute capabilities, and AMD's of its accelerators. Others have 64.
_SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx950": 160}
_SHARED_KIB |= {"sm_103": 227, "sm_121": 99}


@dataclass(frozen=True)
class _Vendor:
    source: str
    library: str  # only the versioned name, as in a container
    interpreter: str
    driver_version: int


_VENDORS = {
    "cuda": _Vendor("cuda.c", "libcuda.so.1", "scaledmm.simulator.ptx", 13000),
    "rocm": _Vendor("hip.c", "libamdhip64.so.7", "scaledmm.simulator.amd", 70000000),
}


@functools.cache
def library(source, name):
    """A folder that holds the stub, and lasts as long as this process."""
    folder = tempfile.TemporaryDirectory()
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", f"-I{_DRIVERS}", _DRIVERS / source, "-o", name]
    subprocess.run(command, cwd=folder.name, check=True)
    return folder


class Machine:
    """Has a GPU of each of these targets. With only a vendor's name, such as "cuda", it has a driver and no GPU."""

    def __init__(self, *gpus, driver_version=None, shared_kib=None):
        self._vendor = _VENDORS[gpus[0].partition(":")[0]]
        architectures = [gpu.partition(":")[2] for gpu in gpus]
        self.environment = {
            "LD_LIBRARY_PATH": library(self._vendor.source, self._vendor.library).name,
            "STUB_GPUS": " ".join(architectures),
            "STUB_DRIVER_VERSION": str(driver_version or self._vendor.driver_version),
            "STUB_SHARED_BYTES": str(1024 * (shared_kib or _SHARED_KIB.get(architectures[-1], 64))),
        }
        self.log = []  # what the driver did in the last run: the words of each NOTE in the stubs

    def noted(self, event, after=None):
        """The rest of each line of the log that starts with `event`, perhaps only after a script's `note(after)`."""
        start = self.log.index([after]) if after else 0
        return [rest for first, *rest in self.log[start:] if first == event]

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

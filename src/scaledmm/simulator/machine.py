"""A machine with GPUs that do not exist: IREE's real drivers on stubs, with interpreters behind them."""

import contextlib
import functools
import math
import mmap
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scaledmm import subprocesses
from scaledmm.simulator import ptx, tools
from scaledmm.simulator.memory import Array, KernelFaultError, Memory, Shape

_DRIVERS = Path(__file__).with_name("drivers")
_ARENA = _ARENA_SIZE = 1 << 37  # as in stub.h
_HOST = 254
# From NVIDIA's table of compute capabilities, and AMD's of its accelerators. Others have 64.
_SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx950": 160}
_SHARED_KIB |= {"sm_103": 227, "sm_121": 99}


@dataclass(frozen=True)
class _Vendor:
    source: str
    library: str  # only the versioned name, as in a container
    driver_version: int


VENDORS = {
    "cuda": _Vendor("cuda.c", "libcuda.so.1", 13000),
    "rocm": _Vendor("hip.c", "libamdhip64.so.7", 70000000),
}


@functools.cache
def library(source: str | Path, name: str) -> tempfile.TemporaryDirectory[str]:
    """A folder that holds the stub, and lasts as long as this process."""
    folder, zig = tempfile.TemporaryDirectory(), tools.find("ziglang")
    environment = os.environ | dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), folder.name)
    # If Zig links it too, it first builds a C library of its own, which takes twenty seconds.
    compiling = "cc", "-c", "-fPIC", "-fno-sanitize=all", "-w", f"-I{_DRIVERS}", _DRIVERS / source, "-o", "stub.o"
    linking = "ld.lld", "-shared", f"-soname={name}", "stub.o", "-o", name
    for step in (compiling, linking):
        done = subprocesses.run([zig, *step], cwd=Path(folder.name), env=environment)
        tools.output_of(done, "building the stub driver")
    return folder


class Machine:
    """Has a GPU of each of these targets. With only a vendor's name, such as "cuda", it has a driver and no GPU."""

    seconds = math.inf  # that a command may take

    def __init__(self, *gpus: str, driver_version: int | None = None, shared_kib: int | None = None) -> None:
        self._vendor = VENDORS[gpus[0].partition(":")[0]]
        architectures = [gpu.partition(":")[2] for gpu in gpus]
        folders = library(self._vendor.source, self._vendor.library).name, os.environ.get("LD_LIBRARY_PATH")
        self.environment = {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders)),
            "STUB_GPUS": " ".join(architectures),
            "STUB_DRIVER_VERSION": str(driver_version or self._vendor.driver_version),
            "STUB_SHARED_BYTES": str(1024 * (shared_kib or _SHARED_KIB.get(architectures[-1], 64))),
        }
        self.log: list[list[str]] = []  # what the driver did in the last run: the words of each NOTE in the stubs

    def noted(self, event: str, after: str | None = None) -> list[list[str]]:
        """The rest of each line of the log that starts with `event`, perhaps only after a script's `note(after)`."""
        start = self.log.index([after]) if after else 0
        return [rest for first, *rest in self.log[start:] if first == event]

    def run(self, command: Sequence[str | Path], cwd: Path | None = None) -> subprocesses.Finished:
        """Runs a command, and the kernels that it launches. A faulty kernel or a broken rule of the driver raises."""
        with _folder() as folder, socket.socket(socket.AF_UNIX) as server, _arena() as (path, arena):
            files = {f"STUB_{kind}": folder / kind for kind in ("SOCKET", "LOG", "OUTPUT")}
            files["STUB_LOG"].touch()
            server.bind(str(files["STUB_SOCKET"]))
            server.listen()
            paths = {name: str(file) for name, file in files.items()} | {"STUB_ARENA": path}
            environment = os.environ | self.environment | paths
            with files["STUB_OUTPUT"].open("w") as output:
                child = subprocess.Popen(
                    command, cwd=cwd, env=environment, stdout=output, stderr=output, start_new_session=True
                )
            try:
                self._serve(server, child, arena)
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            self.log = [line.split() for line in files["STUB_LOG"].read_text().splitlines()]
            assert not (broken := self.noted("broken")), " ".join(broken[0])
            return subprocess.CompletedProcess(command, child.returncode, files["STUB_OUTPUT"].read_text())

    def launch(
        self, image: bytes, name: str, grid: Shape, block: Shape, shared_bytes: int, values: list[int], memory: Memory
    ) -> bool:
        """Returns whether the driver should report success."""
        if self._vendor is VENDORS["cuda"]:
            ptx.launch(image, name, grid, block, shared_bytes, values, memory)
        else:
            from scaledmm.simulator import amd  # it needs more packages

            amd.launch(image, name, grid, block, shared_bytes, values, memory)
        return True

    def _serve(self, server: socket.socket, child: subprocess.Popen[bytes], arena: Array) -> None:
        memory, deadline = Memory(arena[:_ARENA_SIZE], arena[_ARENA_SIZE:], _ARENA), time.monotonic() + self.seconds
        while child.poll() is None:
            assert time.monotonic() < deadline, f"{child.args!r} hangs"
            if select.select([server], [], [], 0.05)[0]:
                with server.accept()[0] as connection, connection.makefile() as lines:
                    name, *words = lines.readline().split()
                    device, start, size, shared_bytes, *numbers = map(int, words)
                    grid, block, values = tuple(numbers[:3]), tuple(numbers[3:6]), numbers[6:]
                    _check_owners(name, device, values, arena[_ARENA_SIZE:])
                    image = arena[start : start + size].tobytes()
                    if self.launch(image, name, grid, block, shared_bytes, values, memory):
                        connection.send(b".")


@contextlib.contextmanager
def _folder() -> Iterator[Path]:
    """A temporary one, under a name that is short enough for a socket wherever TMPDIR is."""
    with tempfile.TemporaryDirectory() as name:
        descriptor = os.open(name, os.O_DIRECTORY)
        try:
            yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _arena() -> Iterator[tuple[str, Array]]:
    """The path by which a stub opens it, and its bytes. Only the pages in use take memory."""
    with os.fdopen(os.memfd_create("arena"), "r+b") as file:
        file.truncate(2 * _ARENA_SIZE)
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}", np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


def _check_owners(name: str, device: int, values: list[int], live: Array) -> None:
    owners = {int(live[value - _ARENA]) - 1 for value in values if 0 <= value - _ARENA < _ARENA_SIZE}
    if others := owners - {-1, device, _HOST}:
        raise KernelFaultError(f"{name} runs on device {device}, and is given memory of device {others.pop()}")

"""IREE's devices: opening the one that a model needs, and moving memory to it and back."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import threading
from collections.abc import Iterator, Sequence
from typing import TypeVar

import iree.runtime as iree
import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import DeviceError
from scaledmm.runtime import host, workers
from scaledmm.runtime.artifact.manifest import Requirements
from scaledmm.targets import cpu, gpu

_T = TypeVar("_T")
IREE_ERRORS = (RuntimeError, ValueError, IndexError)
_DRIVERS = {"cuda": "cuda", "rocm": "hip", "vulkan": "vulkan"}
_BYTES = np.dtype(np.uint8)
_DEVICE_LOCAL = int(iree.MemoryType.DEVICE_LOCAL)
_HOST_LOCAL = int(iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE)
_DEFAULT = int(iree.BufferUsage.DEFAULT)
_MAPPING = int(iree.BufferUsage.MAPPING)
_SHARED = int(iree.BufferUsage.SHARING_IMMUTABLE)  # IREE marks constants with it, and `take` marks inputs
_EVERY_ADDRESS = memoryview((ctypes.c_char * 2**57).from_address(0)).cast("B")  # slicing it is the fastest view

_open: dict[tuple[int, str, int], Device] = {}
_opening = threading.Lock()


@contextlib.contextmanager
def _moving(size: int) -> Iterator[None]:
    try:
        yield
    except IREE_ERRORS as error:
        raise DeviceError(f"the device cannot hold or copy {size:,} bytes: {reason(error)}") from None


class Device:
    """A device with memory of its own."""

    def __init__(self, handle: iree.HalDevice) -> None:
        self.handle = handle
        self.allocator = handle.allocator

    def allocate(self, size: int) -> iree.HalBuffer:
        with _moving(size):
            return self.allocator.allocate_buffer(_DEVICE_LOCAL, _DEFAULT, max(size, 4))  # some drivers refuse 0

    def take(self, address: int, size: int) -> iree.HalBuffer:
        """A buffer of the host memory at `address`, which must outlive it."""
        if not size:
            return self.allocate(0)
        memory = _EVERY_ADDRESS[address : address + size]
        with _moving(size):
            return self.allocator.allocate_buffer_copy(_DEVICE_LOCAL, _DEFAULT, self.handle, memory)

    def fetch(self, view: iree.HalBufferView, size: int, copy: bool = False) -> Array:
        """The bytes of a result, which belong to the caller. With `copy`, the module may still write to `view`."""
        if not size:
            return np.empty(0, np.uint8)
        with _moving(size):
            staging = self.allocator.allocate_buffer(_HOST_LOCAL, _DEFAULT | _MAPPING, size)
        self.copy(view.get_buffer(), staging, size)
        return host.aligned_copy(staging.map().asarray((size,), _BYTES))

    def copy(self, source: iree.HalBuffer, target: iree.HalBuffer, size: int) -> None:
        if not size:
            return
        with _moving(size):
            commands = iree.HalCommandBuffer(self.handle)
            commands.copy(source, target, length=size, end=True)
            done = self.handle.create_semaphore(0)
            self.handle.queue_execute(commands, [], [(done, 1)])
            done.wait(1)


class Cpu(Device):
    """Uses the caller's memory in place, and hands over its own."""

    def take(self, address: int, size: int) -> iree.HalBuffer:
        if not size:
            return self.allocate(0)
        # IREE imports only memory that claims to be writable, though it never writes to an input.
        memory = _EVERY_ADDRESS[address : address + size]
        return self.allocator.import_host_allocation(memory, _DEVICE_LOCAL | _HOST_LOCAL, _DEFAULT | _MAPPING | _SHARED)

    def fetch(self, view: iree.HalBufferView, size: int, copy: bool = False) -> Array:
        if not size:
            return np.empty(0, np.uint8)
        buffer = view.get_buffer()
        data = buffer.map().asarray((size,), _BYTES)  # flat, because only then do its views keep the buffer alive
        return host.aligned_copy(data) if copy or buffer.allowed_usage() & _SHARED else data


def immortal(value: _T) -> _T:
    """Never frees `value`. IREE crashes if a buffer outlives its device, and Python exits in no set order."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def driver_name(needs: Requirements, threads: int = 0) -> str:
    return _DRIVERS.get(needs.backend) or ("local-sync" if threads == 1 else "local-task")


def open_device(needs: Requirements, threads: int) -> Device:
    """Raises DeviceError if this machine cannot run the model. Models share a device, and so its threads."""
    _check(needs)
    driver = driver_name(needs, threads)
    key = (os.getpid(), driver, threads if needs.backend == "cpu" else 0)  # a forked child has none of our threads
    with _opening:
        if key not in _open:
            iree._binding.disable_leak_checker()
            try:
                with workers.configured(threads):
                    handle = iree._binding.create_hal_driver(driver).create_default_device()
            except IREE_ERRORS as error:
                raise DeviceError(
                    f"the model needs {needs.name}, but no such device was found ({reason(error)}); "
                    "install its driver, or compile for another target"
                ) from None
            _open[key] = immortal((Cpu if needs.backend == "cpu" else Device)(handle))
        return _open[key]


def _check(needs: Requirements) -> None:
    if needs.backend != "cpu":
        gpu.check_device(needs.name)
    elif missing := sorted(set(needs.features) - cpu.host_features()):
        raise DeviceError(
            f"the model needs {needs.name}, but this {os.uname().machine} CPU lacks {_some(missing)}; "
            "compile it on this machine, or for a target that both machines have, such as cpu:x86-64-v3"
        )


def _some(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def status(error: Exception) -> tuple[str, str]:
    """The code and the words of an IREE error, without its places in IREE's source and its backtrace."""
    text = str(error)
    match = re.search(r"\b([A-Z]{3,}(?:_[A-Z]+)*); (.*?)(?:; (?:while invoking|\n)|\n|$)", text)
    return (match[1], match[2].rstrip("; ")) if match else ("", text.partition("\n")[0])


def reason(error: Exception) -> str:
    return status(error)[1]

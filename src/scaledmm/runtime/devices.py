"""IREE's devices, and moving memory to them and back."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import iree.runtime as iree
import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import DeviceError
from scaledmm.runtime import host
from scaledmm.targets.drivers import Driver

_T = TypeVar("_T")
IREE_ERRORS = (RuntimeError, ValueError, IndexError)
_STAGING_BYTES = 16 << 20
_BYTES = np.dtype(np.uint8)
_DEVICE_LOCAL = int(iree.MemoryType.DEVICE_LOCAL)
_HOST_LOCAL = int(iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE)
_HOST_CACHED = int(iree.MemoryType.HOST_CACHED | iree.MemoryType.HOST_COHERENT)
_DEFAULT = int(iree.BufferUsage.DEFAULT)
_MAPPING = int(iree.BufferUsage.MAPPING)
_SHARED = int(iree.BufferUsage.SHARING_IMMUTABLE)  # IREE marks constants with it, and `take` marks inputs
_EVERY_ADDRESS = memoryview((ctypes.c_char * 2**57).from_address(0)).cast("B")  # slicing it is the fastest view


@contextlib.contextmanager
def _moving(size: int) -> Iterator[None]:
    try:
        yield
    except IREE_ERRORS as error:
        raise DeviceError(f"the device cannot hold or copy {size:,} bytes: {reason(error)}") from None


@contextlib.contextmanager
def _bound(vendor: Driver) -> Iterator[None]:
    """IREE binds no thread to the GPU but its own, and the driver frees nothing for a thread that is not bound."""
    with vendor.current():
        try:
            yield
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the call's buffers
            raise


class Device:
    """A device with memory of its own. Use it, and let go of its buffers, only inside `current()`."""

    def __init__(self, handle: iree.HalDevice, vendor: Driver | None = None) -> None:
        self.handle, self.allocator, self.vendor = handle, handle.allocator, vendor
        self.current: Callable[[], contextlib.AbstractContextManager[None]]
        self.current = functools.partial(_bound, vendor) if vendor else contextlib.nullcontext
        self._staging_turn = threading.Lock()

    def allocate(self, size: int) -> iree.HalBuffer:
        with _moving(size):
            return self.allocator.allocate_buffer(_DEVICE_LOCAL, _DEFAULT, max(size, 4))  # some drivers refuse 0

    def drop(self, holders: list[Any]) -> None:
        """Empties a list of what holds the device's memory. The garbage collector may call this on any thread."""
        with contextlib.suppress(DeviceError), self.current():  # a forked child cannot reach its parent's GPU
            holders.clear()

    def take(self, address: int, size: int, copy: bool = False) -> iree.HalBuffer:
        """A buffer of the host memory at `address`, which must outlive it unless you ask for a `copy`."""
        buffer, memory = self.allocate(size), _EVERY_ADDRESS[address : address + size]
        with self._staging_turn:
            for start in range(0, size, _STAGING_BYTES):
                (staging, staged), part = self._staging, memory[start : start + _STAGING_BYTES]
                staged[: len(part)] = part
                self.copy(staging, buffer, len(part), target_offset=start)
        return buffer

    def fill(self, parts: Sequence[tuple[iree.HalBuffer, int, int]]) -> None:
        """Copies a few bytes to each buffer, given their address on the host and their number, and waits once."""
        with self._staging_turn, _moving(sum(size for _, _, size in parts)):
            (staging, staged), commands, start = self._staging, iree.HalCommandBuffer(self.handle), 0
            for buffer, address, size in parts:
                staged[start : start + size] = _EVERY_ADDRESS[address : address + size]
                commands.copy(staging, buffer, source_offset=start, length=size)
                start += size
            self._execute(commands)

    def fetch(self, view: iree.HalBufferView, size: int, copy: bool = False) -> Array:
        """The bytes of a result, which belong to the caller. With `copy`, the module may still write to `view`."""
        data = host.aligned_empty((size,), _BYTES)
        with self._staging_turn:
            for start in range(0, size, _STAGING_BYTES):
                (staging, staged), part = self._staging, data[start : start + _STAGING_BYTES]
                self.copy(view.get_buffer(), staging, len(part), source_offset=start)
                part[:] = staged[: len(part)]
        return data

    def copy(self, source: iree.HalBuffer, target: iree.HalBuffer, size: int, **offsets: int) -> None:
        if not size:
            return
        with _moving(size):
            commands = iree.HalCommandBuffer(self.handle)
            commands.copy(source, target, length=size, **offsets)
            self._execute(commands)

    def _execute(self, commands: iree.HalCommandBuffer) -> None:
        commands.end()
        done = self.handle.create_semaphore(0)
        self.handle.queue_execute(commands, [], [(done, 1)])
        done.wait(1)

    @functools.cached_property
    def _staging(self) -> tuple[iree.HalBuffer, Array]:
        """Pinned once, as pinning is slow. Without HOST_CACHED it would be write-combined, and very slow to read."""
        with _moving(_STAGING_BYTES):
            buffer = self.allocator.allocate_buffer(_HOST_LOCAL | _HOST_CACHED, _DEFAULT | _MAPPING, _STAGING_BYTES)
            return buffer, buffer.map().asarray((_STAGING_BYTES,), _BYTES)


class Cpu(Device):
    """Uses the caller's memory in place, and hands over its own."""

    def take(self, address: int, size: int, copy: bool = False) -> iree.HalBuffer:
        if not size:
            return self.allocate(0)
        memory = _EVERY_ADDRESS[address : address + size]
        if copy:
            with _moving(size):
                buffer = self.allocator.allocate_buffer(_DEVICE_LOCAL | _HOST_LOCAL, _DEFAULT | _MAPPING, size)
            buffer.map().asarray((size,), _BYTES)[:] = memory
            return buffer
        # IREE imports only memory that claims to be writable, though it never writes to an input.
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


@functools.cache
def instance() -> iree.VmInstance:
    return immortal(iree.VmInstance())


def status(error: Exception) -> tuple[str, str]:
    """The code and the words of an IREE error, without its places in IREE's source and its backtrace."""
    text = str(error)
    match = re.search(r"\b([A-Z]{3,}(?:_[A-Z]+)*); (.*?)(?:; (?:while invoking|\n)|\n|$)", text)
    return (match[1], match[2].rstrip("; ")) if match else ("", text.partition("\n")[0])


def reason(error: Exception) -> str:
    return status(error)[1]

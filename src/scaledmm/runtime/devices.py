"""IREE's devices, and moving memory to them and back."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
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
from scaledmm.runtime.artifact.safetensors import ALIGNMENT
from scaledmm.targets.drivers import Driver

_T = TypeVar("_T")
IREE_ERRORS = (RuntimeError, ValueError, IndexError)
_STAGING_BYTES = 16 << 20
_ANYWHERE = contextlib.nullcontext()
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
        if is_out_of_memory(error):
            raise DeviceError(f"the device has too little free memory for {size:,} more bytes; free some") from None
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

    vendor: Driver | None = None

    kept_shapes = 16  # how many shapes of calls its spare memory serves, so that ever new ones do not pile up

    def __init__(self, handle: iree.HalDevice) -> None:
        self.handle, self.allocator = handle, handle.allocator
        self._staging_turn = threading.Lock()

    def current(self) -> contextlib.AbstractContextManager[None]:
        return _ANYWHERE

    def release_spare_memory(self) -> None:
        """Frees what is kept for later calls of the same shapes."""
        self._free(self.allocator.trim)

    def allocate(self, size: int) -> iree.HalBuffer:
        with _moving(size):
            return self.allocator.allocate_buffer(_DEVICE_LOCAL, _DEFAULT, max(size, 4))  # some drivers refuse 0

    def drop(self, holders: list[Any]) -> None:
        """Empties a list of what holds the device's memory. The garbage collector may call this on any thread."""
        self._free(holders.clear)

    def _free(self, action: Callable[[], None]) -> None:
        if contextlib is not None:  # as Python ends, it may clear this module before it collects a model
            with contextlib.suppress(DeviceError), self.current():  # a forked child cannot reach its parent's GPU
                action()

    def take(self, address: int, size: int, copy: bool = False) -> iree.HalBuffer:
        """A buffer of the host memory at `address`, which must outlive it unless you ask for a `copy`."""
        buffer, memory = self.allocate(size), _EVERY_ADDRESS[address : address + size]
        with self._staging_turn:
            for start in range(0, size, _STAGING_BYTES):
                (staging, staged), part = self._staging, memory[start : start + _STAGING_BYTES]
                staged[: len(part)] = part
                self.copy(staging, buffer, len(part), target_offset=start)
        return buffer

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
            commands.copy(source, target, length=size, end=True, **offsets)
            self._execute(commands)

    def _execute(self, commands: iree.HalCommandBuffer) -> None:
        done = self.handle.create_semaphore(0)
        self.handle.queue_execute(commands, [], [(done, 1)])
        done.wait(1)

    @functools.cached_property
    def _staging(self) -> tuple[iree.HalBuffer, Array]:
        """Pinned once, as pinning is slow. Without HOST_CACHED it would be write-combined, and very slow to read."""
        with _moving(_STAGING_BYTES):
            buffer = self.allocator.allocate_buffer(_HOST_LOCAL | _HOST_CACHED, _DEFAULT | _MAPPING, _STAGING_BYTES)
            return buffer, buffer.map().asarray((_STAGING_BYTES,), _BYTES)


class Gpu(Device):
    """Of CUDA or ROCm. `open_for_graphs` opens it a second time, in the mode whose command buffers are graphs."""

    vendor: Driver
    kept_shapes = 1

    def __init__(self, handle: iree.HalDevice, vendor: Driver, open_for_graphs: Callable[[], iree.HalDevice]) -> None:
        super().__init__(handle)
        self.vendor, self._for_graphs = vendor, functools.cache(open_for_graphs)

    def current(self) -> contextlib.AbstractContextManager[None]:
        return _bound(self.vendor)

    def graph_commands(self) -> iree.HalCommandBuffer:
        """Unlike any other, it can run more than once."""
        return iree.HalCommandBuffer(self._for_graphs())

    def stage(
        self, commands: iree.HalCommandBuffer, buffers: Sequence[iree.HalBuffer], sizes: Sequence[int], upload: bool
    ) -> None:
        """Adds the copies by which `run_staged` fills these buffers, or reads them."""
        staging, _ = self._staging
        for buffer, start, size in zip(buffers, _starts(sizes), sizes, strict=False):
            if upload:
                commands.copy(staging, buffer, source_offset=start, length=size)
            else:
                commands.copy(buffer, staging, target_offset=start, length=size)

    def run_staged(
        self, commands: iree.HalCommandBuffer, inputs: Sequence[tuple[int, int]], result_sizes: Sequence[int]
    ) -> list[Array]:
        """Each input is an address on the host and a size. It waits once, and returns the bytes of each result."""
        _, staged = self._staging
        with self._staging_turn:
            for (address, size), start in zip(inputs, _starts([size for _, size in inputs]), strict=False):
                staged[start : start + size] = _EVERY_ADDRESS[address : address + size]
            self._execute(commands)
            places = zip(_starts(result_sizes), result_sizes, strict=False)
            return [host.aligned_copy(staged[start : start + size]) for start, size in places]


def _starts(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))


def can_stage(sizes: Sequence[int]) -> bool:
    return _starts(sizes)[-1] <= _STAGING_BYTES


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


def is_out_of_memory(error: Exception) -> bool:
    return re.search("CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory", str(error)) is not None


def reason(error: Exception) -> str:
    return status(error)[1]

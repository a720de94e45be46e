"""The vendors' driver libraries: which GPUs they have, and which one a thread works on."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from scaledmm.errors import DeviceError

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
_POOL_OF_POINTER, _RELEASE_THRESHOLD = 17, 4


@dataclass(frozen=True)
class Device:
    arch: str
    name: str

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})"


class Driver(abc.ABC):
    """One GPU of a vendor's driver. `needed` starts the message of each DeviceError."""

    title: ClassVar[str]
    libraries: ClassVar[tuple[str, ...]]  # the last is the name that IREE opens
    starter: ClassVar[str]  # the function that starts it
    counter: ClassVar[str]  # the one that counts its GPUs
    waiter: ClassVar[str]  # the one that waits for all work

    def __init__(self, index: int, needed: str) -> None:
        self.index, self._needed = index, needed
        found = _load(self.libraries)
        if found is None:
            raise DeviceError(f"{needed}, but {self.title} ({self.libraries[0]}) was not found on this machine")
        self.library_name, self._library = found
        self._call(self.starter, 0)
        if index >= (count := self._integer(self.counter)):
            raise DeviceError(f"{needed} as device {index}, but {self.title} shows {count} GPU(s), numbered from 0")

    @abc.abstractmethod
    def device(self) -> Device: ...

    @abc.abstractmethod
    def current(self) -> contextlib.AbstractContextManager[None]:
        """Makes this the calling thread's GPU. Afterwards the thread has its own again, which PyTorch also reads."""

    def fault(self) -> int:
        """The error that a kernel's fault has left on the thread's GPU, or 0."""
        return int(getattr(self._library, self.waiter)())

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise DeviceError(f"{self._needed}, but {self.title} found no usable GPU ({name} gave error {status})")

    def _integer(self, name: str, *arguments: Any) -> int:
        found = ctypes.c_int()
        self._call(name, ctypes.byref(found), *arguments)
        return found.value


class Cuda(Driver):
    title, libraries = "NVIDIA's driver", ("libcuda.so.1", "libcuda.so")
    starter, counter, waiter = "cuInit", "cuDeviceGetCount", "cuCtxSynchronize"
    _context: ctypes.c_void_p | None = None

    def device(self) -> Device:
        device, name = self._integer("cuDeviceGet", self.index), ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), device)
        attributes = (_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR)
        major, minor = (self._integer("cuDeviceGetAttribute", attribute, device) for attribute in attributes)
        return Device(f"sm_{major}{minor}", name.value.decode(errors="replace"))

    def version(self) -> tuple[int, int]:
        """The newest release of CUDA that the driver serves."""
        return divmod(self._integer("cuDriverGetVersion") // 10, 100)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        if self._context is None:
            context = ctypes.c_void_p()
            self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._integer("cuDeviceGet", self.index))
            self._context = context
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def keep_pool_mapped(self, address: int) -> None:
        """The pool that `address` came from no longer unmaps its free memory at each synchronisation."""
        pool, threshold = ctypes.c_void_p(), ctypes.c_uint64(2**64 - 1)
        self._library.cuPointerGetAttribute(ctypes.byref(pool), _POOL_OF_POINTER, ctypes.c_uint64(address))
        if pool:  # a virtual GPU may have no pools
            self._call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, ctypes.byref(threshold))


class Hip(Driver):
    title, libraries = "ROCm's HIP runtime", ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so")
    starter, counter, waiter = "hipInit", "hipGetDeviceCount", "hipDeviceSynchronize"

    def device(self) -> Device:
        properties = ctypes.create_string_buffer(8192)
        self._call("hipGetDeviceProperties", properties, self.index)
        # The structure starts with the name. Where the architecture lies differs between ROCm releases.
        arch = re.search(rb"gfx[0-9a-f]+", properties.raw)
        return Device(arch[0].decode() if arch else "unknown", properties.value.decode(errors="replace"))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        before = self._integer("hipGetDevice")
        self._call("hipSetDevice", self.index)
        try:
            yield
        finally:
            self._library.hipSetDevice(before)


BACKENDS: dict[str, type[Cuda | Hip]] = {"cuda": Cuda, "rocm": Hip}


def _load(names: tuple[str, ...]) -> tuple[str, ctypes.CDLL] | None:
    """One that PyTorch has loaded comes first, as two runtimes in a process would not know each other's memory."""
    for mode in os.RTLD_NOLOAD, ctypes.DEFAULT_MODE:
        for name in names:
            with contextlib.suppress(OSError):
                return name, ctypes.CDLL(name, mode)
    return None

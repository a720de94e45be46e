"""Asks the vendors' drivers which GPU comes first, which is the one that IREE opens."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scaledmm.errors import DeviceError

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
Call = Callable[..., None]


@dataclass(frozen=True)
class Device:
    arch: str
    name: str

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})"


def _cuda_device(call: Call) -> Device:
    device, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceGetAttribute", ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
    call("cuDeviceGetAttribute", ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
    return Device(f"sm_{major.value}{minor.value}", name.value.decode(errors="replace"))


def _hip_device(call: Call) -> Device:
    properties = ctypes.create_string_buffer(8192)
    call("hipInit", 0)
    call("hipGetDeviceProperties", properties, 0)
    # The structure starts with the name. Where the architecture lies differs between ROCm releases.
    arch = re.search(rb"gfx[0-9a-f]+", properties.raw)
    return Device(arch[0].decode() if arch else "unknown", properties.value.decode(errors="replace"))


@dataclass(frozen=True)
class _Driver:
    title: str
    libraries: tuple[str, ...]
    query: Callable[[Call], Device]


BACKENDS = {
    "cuda": _Driver("NVIDIA's driver", ("libcuda.so.1", "libcuda.so"), _cuda_device),
    "rocm": _Driver("ROCm's HIP runtime", ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"), _hip_device),
}


def first_device(backend: str, needed: str) -> Device:
    """`needed` starts the message of the DeviceError that is raised when there is none."""
    driver = BACKENDS[backend]
    library = _load(driver.libraries)
    if library is None:
        raise DeviceError(f"{needed}, but {driver.title} ({driver.libraries[0]}) was not found on this machine")

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(library, name)(*arguments):
            raise DeviceError(f"{needed}, but {driver.title} found no usable GPU ({name} gave error {status})")

    return driver.query(call)


def _load(names: tuple[str, ...]) -> ctypes.CDLL | None:
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return None

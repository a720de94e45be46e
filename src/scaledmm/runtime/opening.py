"""Opens the device that a model needs. Models share a device, and so its threads and its pool of memory."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Sequence

import iree.runtime as iree

from scaledmm.errors import DeviceError, InputError
from scaledmm.runtime import devices, library_alias, workers
from scaledmm.runtime.artifact import manifest
from scaledmm.runtime.artifact.folder import Folder
from scaledmm.runtime.artifact.manifest import Requirements
from scaledmm.targets import cpu, drivers, gpu, ptx_versions

_DRIVERS = {"cuda": "cuda", "rocm": "hip", "vulkan": "vulkan"}
_DEVICE_POINTER_OFFSET = 136  # in IREE's iree_hal_cuda_buffer_t
# With its own allocator, IREE's HIP driver allocates on a thread that ends for good at the first failure, and keeps
# every size for ever. With this one the caller allocates, and gets the error.
_HIP_ALLOCATOR = "caching:device_local=*;*;64"
# IREE zeroes each new buffer, on the calling thread. This keeps freed ones: of up to 128 MiB each, and 256 MiB in all.
_CPU_POOL = "caching:*=128mib;256mib;1024"

_open: dict[tuple[int, str, int | None], devices.Device] = {}
_opening = threading.Lock()


def driver_name(needs: Requirements, threads: int = 0) -> str:
    return _DRIVERS.get(needs.backend) or ("local-sync" if threads == 1 else "local-task")


def check_index(backend: str, index: int | None) -> None:
    if backend == "cpu" and index is not None:
        raise InputError(f"device {index} is a GPU, but the target is a CPU; leave it out, or compile for that GPU")


def open_device(folder: Folder, threads: int, index: int | None = None) -> devices.Device:
    """Raises DeviceError if this machine cannot run the model."""
    needs = folder.manifest.target
    vendor = gpu.check_device(needs.name, index or 0)
    if isinstance(vendor, drivers.Cuda):
        ptx_versions.check_driver(vendor, folder.contents[manifest.MODULE])
    if needs.backend == "cpu":
        _check_cpu(needs)
    name, index = driver_name(needs, threads), vendor.index if vendor else index
    key = (os.getpid(), name, threads if needs.backend == "cpu" else index)  # a forked child has none of our threads
    with _opening:
        if key not in _open:
            iree._binding.disable_leak_checker()
            kind = devices.Cpu if needs.backend == "cpu" else devices.Device
            try:
                with workers.configured(threads):
                    _open[key] = devices.immortal(_open_gpu(name, vendor) if vendor else kind(_create(name, index)))
            except devices.IREE_ERRORS as error:
                raise DeviceError(
                    f"the model needs {needs.name}, but no such device was found ({devices.reason(error)}); "
                    "install its driver, or compile for another target"
                ) from None
        return _open[key]


def _create(name: str, index: int | None, allocators: list[str] | None = None) -> iree.HalDevice:
    driver = iree._binding.create_hal_driver(name)
    if index is None:
        return driver.create_default_device(None if name in _DRIVERS.values() else [_CPU_POOL])
    return driver.create_device_by_uri(f"{name}://{index}", allocators)


def _open_gpu(name: str, vendor: drivers.Driver) -> devices.Device:
    """Always by its index, because under MPI IREE's default is the GPU of the process's rank."""
    library_alias.add(vendor.libraries[-1], vendor.library_name)
    with vendor.current():
        handle = _create(name, vendor.index, None if isinstance(vendor, drivers.Cuda) else [_HIP_ALLOCATOR])
        if isinstance(vendor, drivers.Cuda):
            vendor.keep_pool_mapped(_address_in_pool(handle))
    return devices.Gpu(handle, vendor, functools.partial(_open_for_graphs, name, vendor.index))


def _open_for_graphs(name: str, index: int) -> iree.HalDevice:
    """In this mode IREE makes a graph even of commands that run once, so the device serves only to make ours."""
    with _opening:
        iree.flags.parse_flags(f"--{name}_use_streams=false")
        try:
            return devices.immortal(_create(name, index))
        finally:
            iree.flags.parse_flags(f"--{name}_use_streams=true")


def _address_in_pool(handle: iree.HalDevice) -> int:
    """IREE gives out neither its pool nor an address in it. The driver refuses a wrong one, which only costs speed."""
    devices.instance()  # registers the type of the reference
    buffer = devices.immortal(handle.queue_alloca(4, [], [(handle.create_semaphore(0), 1)]))
    structure = int(repr(buffer.ref).rpartition(" ")[2].rstrip(">"), 16)
    return ctypes.c_uint64.from_address(structure + _DEVICE_POINTER_OFFSET).value


def _check_cpu(needs: Requirements) -> None:
    if missing := sorted(set(needs.features) - cpu.host_features()):
        raise DeviceError(
            f"the model needs {needs.name}, but this {os.uname().machine} CPU lacks {_some(missing)}; "
            "compile it on this machine, or for a target that both machines have, such as cpu:x86-64-v3"
        )


def _some(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")

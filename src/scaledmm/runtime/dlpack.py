"""Shows IREE memory that another library has on the device. DLPack is the only way in that its Python API has."""

from __future__ import annotations

import ctypes
import threading

import iree.runtime as iree

from scaledmm.runtime import devices

_UNSIGNED = 1


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


# IREE calls a tensor's deleter on a thread of its own, where PyTorch's would wait for the GIL. This one has none, and
# IREE reads nothing else of it after the import, so it serves every import.
_BYTES = _ManagedTensor(ndim=1, type_code=_UNSIGNED, bits=8, lanes=1, shape=ctypes.pointer(ctypes.c_int64()))
devices.immortal(_BYTES)
_turn = threading.Lock()
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def buffer_at(device: devices.Device, address: int, size: int) -> iree.HalBuffer:
    """The caller keeps the memory alive for as long as work on the buffer runs."""
    if not size:
        return device.allocate(0)
    with _turn:
        _BYTES.data, _BYTES.shape[0] = address, size
        capsule = _new_capsule(ctypes.addressof(_BYTES), b"dltensor", None)
        return device.handle.from_dlpack_capsule(capsule, memory_access=int(iree.MemoryAccess.ALL)).get_buffer()

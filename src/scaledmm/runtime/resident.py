"""Tensors that stay on a device between calls: our own, and torch's CUDA or ROCm tensors."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, field
from typing import Any

import iree.runtime as iree

from scaledmm.dtypes import DType
from scaledmm.runtime import devices, host


@dataclass(frozen=True, eq=False)
class DeviceTensor:
    """A tensor in the memory of a model's device. A model that is given one returns its results as such."""

    _dtype: DType
    shape: tuple[int, ...]
    _view: iree.HalBufferView = field(repr=False)
    _device: devices.Device = field(repr=False)
    _from_torch: bool = field(repr=False)

    def to_host(self) -> Any:
        """A copy: a torch tensor if the inputs were, and otherwise a NumPy array."""
        data = self._device.fetch(self._view, byte_count(self._dtype, self.shape), copy=True)
        if self._from_torch:
            return host.as_torch(data, host.torch_dtype(self._dtype), self.shape)
        return host.as_numpy(data, self._dtype, self.shape)


def byte_count(dtype: DType, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * host.numpy_dtype(dtype.name).itemsize


def duplicate(device: devices.Device, source: iree.HalBuffer, size: int) -> iree.HalBuffer:
    copy = device.allocate(size)
    if size:
        device.copy(source, copy, size)
    return copy


def shares_memory(tensor: Any, backend: str) -> bool:
    """Whether a torch tensor is on the GPU that IREE opens, the first. torch calls ROCm's GPUs `cuda` too."""
    if not tensor.is_cuda or tensor.device.index != 0:
        return False
    return backend == ("rocm" if sys.modules["torch"].version.hip else "cuda")


def borrow(device: devices.Device, tensor: Any) -> iree.HalBuffer | None:
    """The memory of a dense torch tensor, through DLPack. None if IREE's driver does not import it."""
    torch = sys.modules["torch"]
    if not tensor.numel():
        return device.allocate(0)
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()  # IREE works on a stream of its own
    try:
        capsule = torch.utils.dlpack.to_dlpack(tensor.reshape(-1).view(torch.uint8))
        return device.handle.from_dlpack_capsule(capsule).get_buffer()
    except devices.IREE_ERRORS:
        return None


def to_torch(device: devices.Device, view: iree.HalBufferView, dtype: DType, place: Any) -> Any:
    """A result as a tensor that torch owns on its device `place`, which IREE's device is."""
    shape = tuple(view.shape)
    size = byte_count(dtype, shape)
    tensor = sys.modules["torch"].empty(shape, dtype=host.torch_dtype(dtype), device=place)
    if (target := borrow(device, tensor)) is None:
        return host.as_torch(device.fetch(view, size), tensor.dtype, shape).to(place)
    if size:
        device.copy(view.get_buffer(), target, size)
    return tensor

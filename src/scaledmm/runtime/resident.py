"""Tensors that stay on a device between calls: our own, and torch's CUDA or ROCm tensors."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import iree.runtime as iree

from scaledmm.runtime import devices
from scaledmm.runtime.host import TensorTypes


@dataclass(frozen=True, eq=False, repr=False)
class DeviceTensor:
    """A tensor in the memory of a model's device. A model that is given one returns its results as such."""

    shape: tuple[int, ...]
    _types: TensorTypes
    _view: iree.HalBufferView
    _device: devices.Device
    _from_torch: bool

    def to_host(self) -> Any:
        """A copy: a torch tensor if the inputs were, and otherwise a NumPy array."""
        data = self._device.fetch(self._view, self._types.byte_count(self.shape), copy=True)
        return (self._types.as_torch if self._from_torch else self._types.as_numpy)(data, self.shape)

    def __repr__(self) -> str:
        return f"<{self._types.dtype.name}{list(self.shape)} on the device>"


def copy_of(device: devices.Device, view: iree.HalBufferView, types: TensorTypes, from_torch: bool) -> DeviceTensor:
    """A copy, because `view` may be the caller's memory or the model's state."""
    buffer = device.allocate(view.byte_length)
    device.copy(view.get_buffer(), buffer, view.byte_length)
    return DeviceTensor(
        tuple(view.shape), types, iree.HalBufferView(buffer, view.shape, types.element), device, from_torch
    )


def shares_memory(place: Any, backend: str) -> bool:
    """Whether torch's device `place` is the GPU that IREE opens, the first. torch calls ROCm's GPUs `cuda` too."""
    return (place.type, place.index) == ("cuda", 0) and backend == (
        "rocm" if sys.modules["torch"].version.hip else "cuda"
    )


def borrow(device: devices.Device, tensor: Any) -> iree.HalBuffer | None:
    """The memory of a dense torch tensor, through DLPack. None if IREE's driver does not import it."""
    torch = sys.modules["torch"]
    if not tensor.numel():
        return device.allocate(0)
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()  # IREE works on a stream of its own
    try:
        capsule = torch.utils.dlpack.to_dlpack(tensor.reshape(-1).view(torch.uint8))
        return device.handle.from_dlpack_capsule(capsule, memory_access=int(iree.MemoryAccess.ALL)).get_buffer()
    except devices.IREE_ERRORS:
        return None


def to_torch(device: devices.Device, view: iree.HalBufferView, types: TensorTypes, place: Any) -> Any:
    """A result as a tensor that torch owns, copied within the device. None if IREE's driver cannot do that."""
    tensor = sys.modules["torch"].empty(view.shape, dtype=types.torch_dtype, device=place)
    if (target := borrow(device, tensor)) is None:
        return None
    device.copy(view.get_buffer(), target, view.byte_length)
    return tensor

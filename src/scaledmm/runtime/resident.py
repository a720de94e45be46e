"""Tensors that stay on a device between calls: our own, and torch's CUDA or ROCm tensors."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import iree.runtime as iree

from scaledmm.runtime import devices, dlpack
from scaledmm.runtime.host import TensorTypes
from scaledmm.targets import drivers


@dataclass(frozen=True, eq=False, repr=False)
class DeviceTensor:
    """A tensor in the memory of a model's device. A model that is given one returns its results as such."""

    shape: tuple[int, ...]
    _types: TensorTypes
    _holder: list[iree.HalBufferView]
    _device: devices.Device
    _from_torch: bool

    @property
    def _view(self) -> iree.HalBufferView:
        return self._holder[0]

    def __del__(self) -> None:
        self._device.drop(self._holder)

    def to_host(self) -> Any:
        """A copy: a torch tensor if the inputs were, and otherwise a NumPy array."""
        with self._device.current():
            data = self._device.fetch(self._view, self._types.byte_count(self.shape), copy=True)
        return (self._types.as_torch if self._from_torch else self._types.as_numpy)(data, self.shape)

    def __repr__(self) -> str:
        return f"<{self._types.dtype.name}{list(self.shape)} on the device>"


def copy_of(device: devices.Device, view: iree.HalBufferView, types: TensorTypes, from_torch: bool) -> DeviceTensor:
    """A copy, because `view` may be the caller's memory or the model's state."""
    buffer = device.allocate(view.byte_length)
    device.copy(view.get_buffer(), buffer, view.byte_length)
    return DeviceTensor(
        tuple(view.shape), types, [iree.HalBufferView(buffer, view.shape, types.element)], device, from_torch
    )


def torch_backend() -> str:
    """torch calls ROCm's GPUs `cuda` too."""
    return "rocm" if sys.modules["torch"].version.hip else "cuda"


def shares_memory(device: devices.Device, place: Any) -> bool:
    """Whether torch's device `place` is this one."""
    vendor = device.vendor
    return isinstance(vendor, drivers.BACKENDS[torch_backend()]) and (place.type, place.index) == ("cuda", vendor.index)


def wait_for_torch(device: devices.Device) -> None:
    """IREE works on a stream of its own, and has ended that work when it returns."""
    if device.vendor and isinstance(device.vendor, drivers.BACKENDS[torch_backend()]):
        sys.modules["torch"].cuda.current_stream(device.vendor.index).synchronize()


def borrow(device: devices.Device, tensor: Any) -> iree.HalBuffer:
    """The memory of a dense torch tensor."""
    return dlpack.buffer_at(device, tensor.data_ptr(), tensor.nbytes)


def to_torch(device: devices.Device, view: iree.HalBufferView, types: TensorTypes, place: Any) -> Any:
    """A result as a tensor that torch owns, so that it is freed in the order of torch's stream."""
    tensor = sys.modules["torch"].empty(view.shape, dtype=types.torch_dtype, device=place)
    wait_for_torch(device)  # its stream may still be using that memory for an earlier tensor
    device.copy(view.get_buffer(), borrow(device, tensor), view.byte_length)
    return tensor

"""Where a call meets the device: takes each input from where it is, and returns results to the same place."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import iree.runtime as iree

from scaledmm.errors import DeviceError, InputError
from scaledmm.runtime import devices, host, resident
from scaledmm.runtime.artifact.safetensors import ALIGNMENT
from scaledmm.runtime.host import TensorTypes
from scaledmm.runtime.resident import DeviceTensor

# Where an input is. Results go to the last of these that any input is in.
NUMPY, TORCH, TORCH_GPU, DEVICE = range(4)

# An input's place; what keeps its memory alive; its address on the host, or its buffer on the device; its shape.
Taken = tuple[int, Any, int | iree.HalBuffer, tuple[int, ...]]


class Boundary:
    def __init__(self, device: devices.Device, stateful: bool) -> None:
        self._device = device
        self._stateful = stateful  # then a result may be a buffer that the next call changes

    def take(self, value: Any, types: TensorTypes) -> Taken:
        """Checks the type. The usual case comes first, as this runs for every input of every call."""
        torch = sys.modules.get("torch")
        if torch is not None and type(value) is torch.Tensor and value.dtype is types.torch_dtype and value.is_cpu:
            try:
                address = value.data_ptr()
                if address and not address % ALIGNMENT and value.is_contiguous() and not value.is_neg():
                    return TORCH, value, address, value.shape
            except RuntimeError:  # it has no plain memory, which the general case explains
                pass
        if type(value) is DeviceTensor:
            if value._device is not self._device or value._types.dtype is not types.dtype:
                raise InputError(f"input {types.spec.name!r} is not a {types.dtype.name} tensor on this model's device")
            return DEVICE, value, value._view.get_buffer(), value.shape
        if not host.is_torch(value):
            array = host.dense_array(value, types)
            return NUMPY, array, host.address(array), array.shape
        tensor = host.dense_tensor(value, types)
        if resident.shares_memory(self._device, tensor.device):
            return TORCH_GPU, tensor, resident.borrow(self._device, tensor), tensor.shape
        tensor = tensor.cpu()
        return TORCH if value.is_cpu else TORCH_GPU, tensor, tensor.data_ptr(), tensor.shape

    def view(self, taken: Taken, types: TensorTypes, size: int) -> iree.HalBufferView:
        """IREE may return before it has updated the state from an input, so a model with state gets a copy."""
        place, _, where, shape = taken
        if isinstance(where, int):
            buffer = self._device.take(where, size, self._stateful)
        elif self._stateful and place == TORCH_GPU:
            self._device.copy(where, buffer := self._device.allocate(size), size)
        else:
            buffer = where
        return iree.HalBufferView(buffer, shape, types.element)

    def to_device(self, value: Any, types: TensorTypes) -> DeviceTensor:
        def copied(taken: Taken) -> DeviceTensor:
            if taken[0] == TORCH_GPU:
                resident.wait_for_torch(self._device)
            view = self.view(taken, types, types.byte_count(taken[-1]))
            return resident.copy_of(self._device, view, types, host.is_torch(value))

        with self._device.current():
            return copied(self.take(value, types))

    def deliver(
        self, views: Sequence[iree.HalBufferView], all_types: Sequence[TensorTypes], place: int, inputs: Sequence[Any]
    ) -> list[Any]:
        """Results that share no memory with the inputs, the weights, the model's state or each other."""
        results = []
        addresses = set()
        for view, types in zip(views, all_types, strict=True):
            shape = view.shape
            size = types.byte_count(shape)
            if size != view.byte_length:
                raise DeviceError(f"the module does not return {types.spec.name} as {types.spec}")
            if place > TORCH:
                results.append(self._deliver_away(view, types, place, inputs))
                continue
            data = self._device.fetch(view, size, self._stateful)
            if len(all_types) > 1:  # IREE returns equal results in one buffer
                data = host.aligned_copy(data) if host.address(data) in addresses else data
                addresses.add(host.address(data))
            results.append(types.as_torch(data, shape) if place == TORCH else types.as_numpy(data, shape))
        return results

    def _deliver_away(self, view: iree.HalBufferView, types: TensorTypes, place: int, inputs: Sequence[Any]) -> Any:
        if place == DEVICE:
            from_torch = any(x._from_torch if type(x) is DeviceTensor else host.is_torch(x) for x in inputs)
            return resident.copy_of(self._device, view, types, from_torch)
        gpu = next(x.device for x in inputs if host.is_torch(x) and not x.is_cpu)
        if resident.shares_memory(self._device, gpu):
            return resident.to_torch(self._device, view, types, gpu)
        return types.as_torch(self._device.fetch(view, view.byte_length), view.shape).to(gpu)

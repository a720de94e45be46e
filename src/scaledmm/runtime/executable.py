"""Runs a compiled folder's module on flat lists of tensors, checking each call."""

from __future__ import annotations

import functools
import math
import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import iree.runtime as iree

from scaledmm import expressions
from scaledmm.dtypes import DType
from scaledmm.errors import DeviceError, InputError
from scaledmm.runtime import devices, host, resident, workers
from scaledmm.runtime.contexts import Contexts
from scaledmm.runtime.folder import Folder
from scaledmm.runtime.resident import DeviceTensor
from scaledmm.signature import Signature, TensorSpec

MAX_ELEMENTS = 2**31 - 1  # some of IREE's back ends index with 32 bits
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """All that follows from the shapes of a call, worked out once."""

    symbols: dict[str, int]
    input_bytes: tuple[int, ...]


class Executable:
    def __init__(self, folder: Folder, threads: int | None) -> None:
        self.folder = folder
        self.signature = folder.manifest.signature
        self.threads = workers.count(threads)
        self._plan = functools.lru_cache(maxsize=1024)(functools.partial(_plan, self.signature))
        self._elements = [_element_type(spec.dtype) for spec in self.signature.inputs]
        self._process = 0  # that opened the device
        self._opening = threading.Lock()

    def open(self) -> None:
        """Loads the module on its device. A first call does so too."""
        with self._opening:
            if self._process != os.getpid():
                needs = self.folder.manifest.target
                self.device = devices.open_device(needs, self.threads)
                # With workers, one call already has every thread that the model was given.
                parallel = needs.backend == "cpu" and self.threads == 1 and not self.signature.stateful
                self._contexts = Contexts(self.folder, self.device, parallel)
                self._process = os.getpid()

    def reset(self) -> None:
        """Gives the buffers that calls change their first values again."""
        self.open()
        self._contexts.restart()

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        """With no inputs to go by, the results are NumPy arrays."""
        return self.call(tensors)[0]

    def call(self, tensors: Sequence[Any], prefer_torch: bool = False) -> tuple[list[Any], dict[str, int]]:
        """The results, of the inputs' kind and in their place, and the values of the signature's symbols."""
        if self._process != os.getpid():
            self.open()
        taken = [self._take(tensor, spec) for tensor, spec in zip(tensors, self.signature.inputs, strict=True)]
        plan = self._plan(tuple([shape for _, _, shape in taken]))
        arguments = iree.VmVariantList(len(taken))
        for (_, where, shape), size, element in zip(taken, plan.input_bytes, self._elements, strict=True):
            buffer = self.device.take(where, size) if type(where) is int else where
            arguments.push_ref(iree.HalBufferView(buffer, shape, element))
        outputs = self.signature.outputs
        with self._contexts.turn:
            try:
                results = self._contexts.invoke(arguments, len(outputs))
            except BaseException:
                self._failed_inputs = taken  # work that was queued before the failure may still read them
                raise
            views = [results.get_as_object(index, iree.HalBufferView) for index in range(len(outputs))]
            return self._results(
                views, tensors or ([sys.modules["torch"].empty(0)] if prefer_torch else [])
            ), plan.symbols

    def to_device(self, tensor: Any, spec: TensorSpec) -> DeviceTensor:
        self.open()
        owner, address, shape = host.memory(tensor, spec)
        size = resident.byte_count(spec.dtype, shape)
        view = self._duplicate(self.device.take(address, size), spec.dtype, shape)
        return DeviceTensor(spec.dtype, shape, view, self.device, host.is_torch(owner))

    def _take(self, tensor: Any, spec: TensorSpec) -> tuple[Any, int | iree.HalBuffer, Shape]:
        """The owner of an input's memory, its address on the host or its buffer on the device, and its shape."""
        if type(tensor) is DeviceTensor:
            if tensor._device is not self.device or tensor._dtype is not spec.dtype:
                raise InputError(f"input {spec.name!r} is not a {spec.dtype.name} tensor on this model's device")
            return tensor, tensor._view.get_buffer(), tensor.shape
        if host.is_torch(tensor) and resident.shares_memory(tensor, self.folder.manifest.target.backend):
            dense = host.dense_tensor(tensor, spec)
            if (buffer := resident.borrow(self.device, dense)) is not None:
                return dense, buffer, tuple(dense.shape)
        return host.memory(tensor, spec)

    def _results(self, views: list[iree.HalBufferView], inputs: Sequence[Any]) -> list[Any]:
        results = []
        for view, spec in zip(views, self.signature.outputs, strict=True):
            shape = tuple(view.shape)
            size = resident.byte_count(spec.dtype, shape)
            if size != view.byte_length:
                raise DeviceError(f"the module does not return {spec.name} as {spec}")
            results.append(self._result(view, spec.dtype, shape, size, inputs))
        return results

    def _result(self, view: iree.HalBufferView, dtype: DType, shape: Shape, size: int, inputs: Sequence[Any]) -> Any:
        stateful = self.signature.stateful  # then a result may be a buffer that the next call changes
        tensors = list(filter(host.is_torch, inputs))
        if staying := [tensor for tensor in inputs if type(tensor) is DeviceTensor]:
            view = self._duplicate(view.get_buffer(), dtype, shape)
            return DeviceTensor(dtype, shape, view, self.device, bool(tensors) or staying[0]._from_torch)
        away = [tensor for tensor in tensors if not tensor.is_cpu]
        if away and resident.shares_memory(away[0], self.folder.manifest.target.backend):
            return resident.to_torch(self.device, view, dtype, away[0].device)
        data = self.device.fetch(view, size, stateful)
        if not tensors:
            return host.as_numpy(data, dtype, shape)
        result = host.as_torch(data, host.torch_dtype(dtype), shape)
        return result.to(away[0].device) if away else result

    def _duplicate(self, buffer: iree.HalBuffer, dtype: DType, shape: Shape) -> iree.HalBufferView:
        copy = resident.duplicate(self.device, buffer, resident.byte_count(dtype, shape))
        return iree.HalBufferView(copy, shape, _element_type(dtype))


def _element_type(dtype: DType) -> int:
    """IREE lets an opaque element stand for any type of its width."""
    return int(getattr(iree.HalElementType, f"OPAQUE_{8 * resident.byte_count(dtype, ())}"))


def _plan(signature: Signature, shapes: tuple[Shape, ...]) -> Plan:
    symbols = signature.bind(shapes)
    for spec, shape in zip(signature.inputs, shapes, strict=True):
        _check_limit(spec, shape)
    for spec in signature.outputs:
        known = [size for size in spec.shape if size is not None and expressions.symbols(size) <= symbols.keys()]
        _check_limit(spec, [expressions.evaluate(size, symbols) for size in known])
    sizes = (resident.byte_count(spec.dtype, shape) for spec, shape in zip(signature.inputs, shapes, strict=True))
    return Plan(symbols, tuple(sizes))


def _check_limit(spec: TensorSpec, shape: Sequence[int]) -> None:
    if (count := math.prod(shape) * spec.dtype.per_byte) > MAX_ELEMENTS:
        raise InputError(
            f"{spec.name} would have {count:,} elements, past the limit of {MAX_ELEMENTS:,}; split the call"
        )

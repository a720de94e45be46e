"""A module loaded on a device, with its weights, ready to be invoked from any thread."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterable

import iree.runtime as iree

from scaledmm.core import versions
from scaledmm.core.signature import SETTLE, recorder
from scaledmm.errors import DeviceError, Error, InputError
from scaledmm.runtime import devices, huge_pages
from scaledmm.runtime.artifact import manifest
from scaledmm.runtime.artifact.folder import PARAMETER_SCOPE, Folder

_USUAL_INPUTS = 8


class Contexts:
    """An IREE context serves one call at a time. Callers take turns, or, if `parallel`, each gets its own."""

    def __init__(self, folder: Folder, device: devices.Device, parallel: bool) -> None:
        self._folder, self._device = folder, device
        self._idle: list[iree.VmContext] = []
        self.turn = contextlib.nullcontext() if parallel else threading.Lock()
        if not os.path.exists(folder.weights_path):  # noqa: PTH110 (never raises)
            raise DeviceError(f"the weights are opened as {folder.weights_path}, which is missing here; mount /proc")
        folder.check_not_overwritten()
        huge_pages.ask_for(folder)
        index = iree.ParameterIndex()
        try:
            # IREE maps the file itself. A buffer of Python's it would free without the GIL, at times on a worker.
            index.load(folder.weights_path, format="safetensors")
            module = iree.VmModule.copy_buffer(devices.instance(), folder.contents[manifest.MODULE])
            self._modules = [
                iree.create_hal_module(devices.instance(), device.handle),
                iree.create_io_parameters_module(devices.instance(), index.create_provider(scope=PARAMETER_SCOPE)),
                module,
            ]
        except devices.IREE_ERRORS as error:
            raise self._unloadable(error) from None
        self._functions = {}
        for name, record in folder.manifest.functions.items():  # format 1 may lack the form that it is given
            self._functions[name] = module.lookup_function(name) or module.lookup_function(record.form_of or name)
            if self._functions[name] is None:
                raise InputError(f"{folder.path / manifest.MODULE} has no function {name}; {manifest.SUGGESTION}")
        self.recording = {form for form in self._functions if module.lookup_function(recorder(form))}
        self._functions |= {name: module.lookup_function(name) for name in (SETTLE, *map(recorder, self.recording))}
        self._idle.append(self._new_context())

    def __del__(self) -> None:
        self._device.drop(self._idle)
        self._device.release_spare_memory()

    def invoke(
        self, inputs: Iterable[iree.HalBufferView | iree.HalCommandBuffer], count: int, function: str
    ) -> list[iree.HalBufferView]:
        """Returns the `count` results. Call it with `turn` held."""
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._new_context()
        arguments, results = iree.VmVariantList(_USUAL_INPUTS), iree.VmVariantList(count)
        try:
            for view in inputs:
                arguments.push_ref(view)
            context.invoke(self._functions[function], arguments, results)
            return [results.get_as_object(index, iree.HalBufferView) for index in range(count)]
        except devices.IREE_ERRORS as error:
            raise self.failure(error) from None
        finally:
            self._idle.append(context)

    @property
    def busy(self) -> bool:
        return not isinstance(self.turn, contextlib.nullcontext) and self.turn.locked()

    def restart(self) -> None:
        """Sets the module's mutable globals back to their first values. Call it with `turn` held."""
        self._device.drop(self._idle)

    def _new_context(self) -> iree.VmContext:
        self._folder.check_not_overwritten()
        try:
            return iree.VmContext(devices.instance(), self._modules)
        except devices.IREE_ERRORS as error:
            raise self._unloadable(error) from None

    def _unloadable(self, error: Exception) -> Error:
        record, reason = self._folder.manifest, devices.reason(error)
        built, running = (tools.get("iree-base-runtime") for tools in (record.versions, versions.installed()))
        if devices.is_out_of_memory(error):
            return DeviceError("the device has too little free memory for the model; free some, or quantise it further")
        if built != running:
            return InputError(
                f"{self._folder.path} was compiled for IREE {built}, and the installed runtime, {running}, refuses it "
                f"({reason}); install iree-base-runtime=={built}, or compile the model again"
            )
        return DeviceError(f"the device cannot load the model, which needs {record.target.name}: {reason}")

    def failure(self, error: Exception) -> Error:
        code, reason = devices.status(error)
        if devices.is_out_of_memory(error):
            return DeviceError("the device has too little free memory for this call; split the call, or free some")
        if code in ("FAILED_PRECONDITION", "INVALID_ARGUMENT", "OUT_OF_RANGE"):  # the module's own checks
            return InputError(reason)
        if (vendor := self._device.vendor) and (fault := vendor.fault()):  # IREE's own message has lost the cause
            return DeviceError(
                f"a kernel has faulted (error {fault} of {vendor.title}), and this process cannot use the GPU again; "
                "report it, and try portable kernels"
            )
        return DeviceError(f"the call failed on {self._folder.manifest.target.name}: {code} {reason}")

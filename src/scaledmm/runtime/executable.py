"""Runs a compiled folder's functions on flat lists of tensors, checking each call."""

from __future__ import annotations

import functools
import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import iree.runtime as iree

from scaledmm.core import expressions
from scaledmm.core.signature import FEW_ROWS, Purpose, Signature, TensorSpec
from scaledmm.errors import DeviceError, InputError
from scaledmm.formats import dtypes
from scaledmm.runtime import devices, opening, replays, resident, workers
from scaledmm.runtime.artifact.folder import Folder
from scaledmm.runtime.artifact.manifest import Manifest
from scaledmm.runtime.boundary import NUMPY, TORCH, TORCH_GPU, Boundary, Taken
from scaledmm.runtime.contexts import Contexts
from scaledmm.runtime.devices import Gpu
from scaledmm.runtime.host import TensorTypes
from scaledmm.runtime.replays import Replays

_REMEMBERED_SHAPES = 1024
_TOKENS = TensorTypes(TensorSpec("tokens", dtypes.I32, (None,)))
Shape = Sequence[int]


@dataclass(frozen=True)
class CallShapes:
    """All that follows from the shapes of a call, worked out once."""

    symbols: dict[str, int]
    input_bytes: list[int]
    empty_results: list[Shape] | None  # their shapes, if the call has nothing to compute
    form: str  # of the function, for these shapes
    unchecked_form: str | None  # a faster one, which checks no value
    times: workers.CallTimes = field(default_factory=workers.CallTimes)


class _Callee:
    """What the calls of one function have in common."""

    def __init__(self, manifest: Manifest, name: str | None) -> None:
        name = manifest.function(name)
        self.signature = signature = manifest.functions[name].signature
        self.inputs, self.outputs = (list(map(TensorTypes, specs)) for specs in (signature.inputs, signature.outputs))
        plan = functools.partial(_plan, signature, manifest.forms(name), self.inputs + self.outputs)
        self.plan = functools.lru_cache(_REMEMBERED_SHAPES)(plan)


class Executable:
    """Its functions share their weights and their state. Where none is named, it is `main`, or the only one."""

    def __init__(self, folder: Folder, threads: int | None, owner: object = None, *, device: int | None = None) -> None:
        opening.check_index(folder.manifest.target.backend, device)
        self.folder, self._index = folder, device
        self._owner = owner  # of a temporary folder
        self.threads = workers.count(threads)
        self._callee = functools.cache(functools.partial(_Callee, folder.manifest))
        self._process = 0  # that opened the device: a forked child opens its own
        self._opening = threading.Lock()
        self._state_owner = 0  # the process whose calls have changed the model's buffers, if any has

    def signature(self, function: str | None = None) -> Signature:
        return self._callee(function).signature

    @property
    def state_is_lost(self) -> bool:
        """Whether this is a forked child that cannot reach the state of its parent's calls. `reset` mends that."""
        return self._state_owner not in (0, os.getpid()) and not self._survives_fork()

    def _survives_fork(self) -> bool:
        """Workers and GPUs do not, nor does a call that another thread was making."""
        inline = self.folder.manifest.target.backend == "cpu" and self.threads == 1
        return inline and self._state_owner != 0 and not self._contexts.busy

    def open(self) -> None:
        """Loads the module on its device. A first call does so too."""
        with self._opening:
            if self.state_is_lost:
                raise DeviceError(
                    "the model's buffers were changed before this process was forked, and cannot be reached from it; "
                    "use threads=1 on a CPU to keep them, or load the model again to start afresh"
                )
            if self._state_owner:
                self._state_owner = self._process = os.getpid()
            elif self._process != os.getpid():
                needs, signatures = self.folder.manifest.target, self.folder.manifest.signatures()
                stateful = any(signature.stateful for signature in signatures.values())
                self._device = opening.open_device(self.folder, self.threads, self._index)
                self.boundary = Boundary(self._device, stateful)
                # State, and a GPU's weights, live in one context. With workers, one call has every thread anyway.
                movable = needs.backend == "cpu" and not stateful
                with self._device.current():
                    self._contexts = Contexts(self.folder, self._device, parallel=movable and self.threads == 1)
                self._replays = Replays(self._contexts, self._device) if isinstance(self._device, Gpu) else None
                self._kept_shapes: set[int] = set()  # the ids of their plans
                self._compares_times = movable and self.threads > 1
                self._process = os.getpid()

    @functools.cached_property
    def _inline_contexts(self) -> Contexts:
        return Contexts(self.folder, opening.open_device(self.folder, threads=1), parallel=True)

    def reset(self) -> None:
        """Gives the buffers that calls change their first values again."""
        self._state_owner = 0
        self.open()
        with self._contexts.turn:
            self._release_memory()
            self._contexts.restart()

    def _release_memory(self) -> None:
        if self._replays:
            self._replays.forget()
        self._device.release_spare_memory()

    def run(
        self, tensors: Sequence[Any], checked: bool = False, function: str | None = None, greedy: bool = False
    ) -> list[Any]:
        return self.call(tensors, NUMPY, checked, function, greedy)[0]

    def call(
        self,
        tensors: Sequence[Any],
        default_place: int = NUMPY,
        checked: bool = False,
        function: str | None = None,
        greedy: bool = False,
    ) -> tuple[list[Any], dict[str, int]]:
        """The results, and the values of the signature's symbols. `default_place` serves a call with no inputs.

        Only a caller that has `checked` the inputs' values may reach a form for next tokens, which does not. If it is
        `greedy` too, a GPU may answer with each row's likeliest token in place of the logits: -1 if that is not finite.
        """
        if self._process != os.getpid():
            self.open()
        if self.folder.manifest.target.backend == "cpu":  # a GPU has its own copy
            self.folder.check_not_overwritten()
        with self._device.current():
            return self._call(self._callee(function), tensors, default_place, checked, greedy)

    def _call(
        self, callee: _Callee, tensors: Sequence[Any], default_place: int, checked: bool, greedy: bool
    ) -> tuple[list[Any], dict[str, int]]:
        boundary = self.boundary
        taken = [boundary.take(tensor, types) for tensor, types in zip(tensors, callee.inputs, strict=True)]
        places, _, _, shapes = zip(*taken, strict=True) if taken else ((default_place,), (), (), ())
        plan, place = callee.plan(shapes), max(places)
        if TORCH_GPU in places:
            resident.wait_for_torch(self._device)  # until its stream has written the inputs
        contexts = self._inline_contexts if plan.times.inline else self._contexts
        form = (checked and plan.unchecked_form) or plan.form
        with contexts.turn:
            if callee.signature.stateful:
                self._state_owner = self._process
            if id(plan) not in self._kept_shapes:
                if len(self._kept_shapes) >= self._device.kept_shapes:
                    self._device.release_spare_memory()
                    self._kept_shapes.clear()
                self._kept_shapes.add(id(plan))
            try:
                if form in contexts.recording:
                    if place <= TORCH and devices.can_stage(plan.input_bytes):
                        return self._replay(form, callee, taken, plan, place, greedy), plan.symbols
                    form = plan.form
                views = self._invoke(contexts, form, callee, taken, plan)
                return boundary.deliver(views, callee.outputs, place, tensors), plan.symbols
            except DeviceError:
                self._release_memory()  # it may be what the call lacked
                raise

    def _replay(
        self, form: str, callee: _Callee, taken: list[Taken], plan: CallShapes, place: int, greedy: bool
    ) -> list[Any]:
        assert self._replays
        described = zip(taken, plan.input_bytes, callee.inputs, strict=True)
        inputs = [replays.Input(int(at), size, shape, types.element) for (_, _, at, shape), size, types in described]
        count, chooses = len(callee.outputs), greedy and self.folder.manifest.functions[form].chooses
        wanted, all_types = (range(count, count + 1), [_TOKENS]) if chooses else (range(count), callee.outputs)
        results = zip(self._replays.run(form, inputs, wanted), all_types, strict=True)
        return [(types.as_torch if place == TORCH else types.as_numpy)(*result) for result, types in results]

    def _invoke(
        self, contexts: Contexts, form: str, callee: _Callee, taken: list[Taken], plan: CallShapes
    ) -> list[iree.HalBufferView]:
        if plan.empty_results is not None:
            empty = zip(plan.empty_results, callee.outputs, strict=True)
            return [iree.HalBufferView(self._device.allocate(0), shape, types.element) for shape, types in empty]
        views = map(self.boundary.view, taken, callee.inputs, plan.input_bytes)
        start = time.perf_counter()
        try:
            results = contexts.invoke(views, len(callee.outputs), form)
        except BaseException:
            self._failed_inputs = taken  # work that was queued before the failure may still read them
            raise
        if self._compares_times:
            plan.times.record(contexts is not self._contexts, time.perf_counter() - start)
        return results


def _plan(
    signature: Signature, forms: Mapping[Purpose, str], all_types: list[TensorTypes], shapes: Sequence[Shape]
) -> CallShapes:
    symbols = signature.bind(shapes)
    results = [_known_sizes(spec, symbols) for spec in signature.outputs]
    for types, shape in zip(all_types, [*shapes, *results], strict=True):
        types.check_size(shape)
    # GPU drivers refuse to launch work on an empty buffer.
    empty = all(0 in shape and len(shape) == len(s.shape) for shape, s in zip(results, signature.outputs, strict=True))
    sizes = [types.byte_count(shape) for types, shape in zip(all_types, shapes, strict=False)]
    axes = (
        pair
        for spec, shape in zip(signature.inputs, shapes, strict=True)
        for pair in zip(spec.shape, shape, strict=True)
    )
    one_token = all(isinstance(size, int) or given == 1 for size, given in axes)
    idle = empty and not signature.stateful
    few_rows = max(map(_rows, signature.inputs, shapes), default=0) <= FEW_ROWS
    if not (idle or signature.is_traced(symbols)):
        raise InputError(
            f"{signature.given(symbols, symbols)}, which torch.export did not trace and nothing has checked: the "
            "module may take another branch there. Pass the module to scaledmm.compile, or to scaledmm.save_program "
            "as module=. If you did, export it again with an example of this size"
        )
    form = (few_rows and forms.get("few rows")) or forms["any call"]
    unchecked = (one_token and forms.get("one token")) or (few_rows and forms.get("few tokens")) or None
    return CallShapes(symbols, sizes, results if idle else None, form, unchecked)


def _rows(spec: TensorSpec, shape: Shape) -> int:
    """How many rows an input is likely to give the matmuls: one for each integer, or for each last axis of floats."""
    if all(isinstance(size, int) for size in spec.shape):
        return 0
    if not spec.dtype.encoding:
        return math.prod(shape)
    return math.prod(shape[:-1]) if isinstance(spec.shape[-1], int) else 0


def _known_sizes(spec: TensorSpec, symbols: dict[str, int]) -> Shape:
    """The sizes of a result that follow from the inputs' shapes, rather than from their values."""
    known = [size for size in spec.shape if size is not None and expressions.symbols(size) <= symbols.keys()]
    try:
        sizes = [expressions.evaluate(size, symbols) for size in known]
        if any(type(size) is not int or size < 0 for size in sizes):
            raise ValueError(f"its sizes would be {sizes}")
    except ValueError as error:
        raise InputError(f"inputs of these shapes give no {spec.name}: {error}") from None
    return sizes

"""A language model's steps on a GPU. The commands for each shape are recorded once, and then launched as one graph."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import iree.runtime as iree

from scaledmm.core.signature import SETTLE, recorder
from scaledmm.core.weights import Array
from scaledmm.runtime import devices
from scaledmm.runtime.contexts import Contexts

_KEPT = 16  # shapes, each of which holds the memory of its intermediate tensors


@dataclass(frozen=True)
class Input:
    address: int  # on the host
    size: int
    shape: Sequence[int]
    element: int


@dataclass(frozen=True)
class _Recording:
    commands: iree.HalCommandBuffer  # uploads the inputs from the staging memory, computes, and downloads to there
    results: list[iree.HalBufferView]
    downloads: bool  # whether the results fit there


class Replays:
    """Call it with the contexts' turn held."""

    def __init__(self, contexts: Contexts, device: devices.Gpu) -> None:
        self._contexts, self._device = contexts, device
        self._graphs: collections.OrderedDict[Hashable, list[_Recording]] = collections.OrderedDict()
        self._seen: collections.deque[Hashable] = collections.deque(maxlen=4 * _KEPT)

    def __del__(self) -> None:
        self.forget()

    def forget(self) -> None:
        while self._graphs:
            self._device.drop(self._graphs.popitem()[1])

    def run(self, form: str, inputs: Sequence[Input], wanted: range) -> list[tuple[Array, Sequence[int]]]:
        """The bytes and the shape of each of these results. Making a graph is slow, so a shape's second call does."""
        try:
            return self._run(form, inputs, wanted)
        except devices.IREE_ERRORS as error:
            raise self._contexts.failure(error) from None

    def _run(self, form: str, inputs: Sequence[Input], wanted: range) -> list[tuple[Array, Sequence[int]]]:
        key = form, wanted, *(tuple(each.shape) for each in inputs)
        if key in self._graphs:
            self._graphs.move_to_end(key)
            (recording,) = self._graphs[key]
        elif key in self._seen:
            if len(self._graphs) == _KEPT:
                self._graphs.popitem(last=False)
            recording = self._record(self._device.graph_commands(), form, inputs, wanted)
            self._graphs[key] = [recording]
        else:
            self._seen.append(key)
            recording = self._record(iree.HalCommandBuffer(self._device.handle), form, inputs, wanted)
        self._contexts.invoke([], 0, SETTLE)
        parts, sizes = [(each.address, each.size) for each in inputs], [each.byte_length for each in recording.results]
        found = self._device.run_staged(recording.commands, parts, sizes if recording.downloads else [])
        found = found or list(map(self._device.fetch, recording.results, sizes))
        return [(data, view.shape) for data, view in zip(found, recording.results, strict=True)]

    def _record(self, commands: iree.HalCommandBuffer, form: str, inputs: Sequence[Input], wanted: range) -> _Recording:
        buffers = [self._device.allocate(each.size) for each in inputs]
        self._device.stage(commands, buffers, [each.size for each in inputs], upload=True)
        self._contexts.invoke([commands], 0, recorder(form))
        views = [iree.HalBufferView(x, each.shape, each.element) for x, each in zip(buffers, inputs, strict=True)]
        results = self._contexts.invoke(views, wanted.stop, form)[wanted.start :]
        sizes = [view.byte_length for view in results]
        if downloads := devices.can_stage(sizes):
            self._device.stage(commands, [view.get_buffer() for view in results], sizes, upload=False)
        commands.end()
        return _Recording(commands, results, downloads)

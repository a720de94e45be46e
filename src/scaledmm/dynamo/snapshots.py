"""Notices when a weight has changed, so that its repacked copy is used only while it is right."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary


class Snapshot:
    """Stands for one tensor's contents at one version. It keeps nothing alive."""

    def __init__(self, tensor: Tensor, owner: Tensor, on_freed: Callable[[Snapshot], None]) -> None:
        self.version: int | None = tensor._version
        self.storage_address = tensor.untyped_storage().data_ptr()
        _optimiser_watchers().add(weakref.ref(self, _optimiser_watchers().discard))
        # Once either is gone, another tensor can have its address and its version.
        self._watches = [weakref.ref(each, lambda _: on_freed(self)) for each in (owner, tensor.untyped_storage())]


@functools.cache
def _optimiser_watchers() -> set[weakref.ref[Snapshot]]:
    """A fused optimiser, or one that writes through `.data`, moves no version counter. So each step is watched."""
    watchers: set[weakref.ref[Snapshot]] = set()

    def outdate(optimiser: torch.optim.Optimizer, *_: object) -> None:
        parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        trained = [parameter for parameter in parameters if parameter.requires_grad or parameter.grad is not None]
        written = {part.untyped_storage().data_ptr() for parameter in trained for part in _plain_parts(parameter)}
        for watcher in watchers.copy():
            if (snapshot := watcher()) and snapshot.storage_address in written:
                snapshot.version = None

    register_optimizer_step_post_hook(outdate)
    return watchers


class Watch:
    """The tensors that one input of a graph has been given. Layers of one class share a graph, so there are many."""

    def __init__(self, on_stale: Callable[[Snapshot], None]) -> None:
        self._on_stale = on_stale
        self._known: dict[tuple[object, ...], Snapshot] = {}
        self._repeats = True  # whether the last tensor was one seen before

    def look(self, tensor: Tensor) -> Snapshot | None:
        """None if the tensor should be passed as an argument: it has no version counter, or changes at each call."""
        if tensor.is_inference():
            return None
        owner = tensor if tensor._base is None else tensor._base  # a view may be made anew for each call
        place = id(owner), tensor.data_ptr(), tensor.stride()
        known = self._known.get(place)
        if known is not None and known.version == tensor._version:
            self._repeats = True
            return known
        if known is not None:
            self._forget(place, known)
        new = self._known[place] = Snapshot(tensor, owner, lambda freed: self._forget(place, freed))
        worth_packing, self._repeats = self._repeats, False
        return new if worth_packing else None

    def _forget(self, place: tuple[object, ...], snapshot: Snapshot) -> None:
        if self._known.get(place) is snapshot:
            self._known.pop(place, None)
        self._on_stale(snapshot)


_SUBCLASS_VERSIONS = WeakIdKeyDictionary()


def watching_subclasses(function: Callable[..., Any], example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Writing to one of torchao's tensors moves its own version counter, but not those of the tensors inside it."""
    indices = [index for index, example in enumerate(example_inputs) if is_traceable_wrapper_subclass(example)]

    def call(*args: Any) -> Any:
        for index in indices:
            tensor = args[index]
            version = object() if tensor.is_inference() else tensor._version
            if _SUBCLASS_VERSIONS.setdefault(tensor, version) != version:
                torch.autograd.graph.increment_version(part for part in _plain_parts(tensor) if not part.is_inference())
                _SUBCLASS_VERSIONS[tensor] = version
        return function(*args)

    return call if indices else function


def _plain_parts(tensor: Any) -> Iterator[Tensor]:
    """The dense tensors that hold the data of `tensor`."""
    if is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(tensor, name))
    elif type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
        yield tensor

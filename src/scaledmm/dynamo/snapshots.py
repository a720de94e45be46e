"""Notices when a weight has changed, so that its repacked copy is used only while it is right.

Only its bytes tell. A version counter misses writes through `.data`, NumPy, a pointer or another process.
"""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable

from torch import Tensor, UntypedStorage

_Memory = ctypes.c_char * sys.maxsize


def memory_of(tensor: Tensor) -> memoryview:
    """From a CPU tensor's first byte to its last. `numpy()` would forbid its storage ever to be resized."""
    if tensor.is_contiguous():
        count = tensor.numel()
    else:
        count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    address = tensor.data_ptr()
    return memoryview(_Memory.from_address(address))[: count * tensor.itemsize] if address else memoryview(b"")


class Snapshot:
    """Stands for one tensor's contents at one time. It keeps nothing alive."""

    def __init__(self, digest: bytes, storage: UntypedStorage, on_freed: Callable[[Snapshot], None]) -> None:
        self.digest = digest
        self._watch = weakref.ref(storage, lambda _: on_freed(self))


class Watch:
    """The tensors that one input of a graph has been given. Layers of one class share a graph, so there are many."""

    def __init__(self, on_stale: Callable[[Snapshot], None]) -> None:
        self._on_stale = on_stale
        self._known: dict[tuple[object, ...], Snapshot] = {}
        self._repeats = True  # whether the last tensor was one seen before

    def look(self, tensor: Tensor, digest: bytes) -> Snapshot | None:
        """None if the tensor should be passed as an argument, because it changes at each call."""
        storage = tensor.untyped_storage()  # a view may be made anew for each call
        place = id(storage), tensor.storage_offset(), tensor.stride()
        known = self._known.get(place)
        if known is not None and known.digest == digest:
            self._repeats = True
            return known
        if known is not None:
            self._forget(place, known)
        new = self._known[place] = Snapshot(digest, storage, lambda freed: self._forget(place, freed))
        worth_packing, self._repeats = self._repeats, False
        return new if worth_packing else None

    def _forget(self, place: tuple[object, ...], snapshot: Snapshot) -> None:
        if self._known.get(place) is snapshot:
            self._known.pop(place, None)
        self._on_stale(snapshot)

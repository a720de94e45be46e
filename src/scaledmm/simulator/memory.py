"""Memory that a simulated kernel reads and writes, for all its threads at once. A stray access is a fault."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
Mask = Array | bool
Functions = dict[str, Callable[..., Any]]  # of arrays, by the names of instructions
Shape = tuple[int, ...]
_THREADS_AT_ONCE, _SHARED_BYTES_AT_ONCE = 1 << 15, 1 << 21


class KernelFaultError(Exception):
    """What would crash a kernel on a GPU, or what an interpreter does not know how to run."""


def batches(grid: Shape, block_size: int, shared_bytes: int) -> Iterator[Array]:
    """The numbers of a grid's blocks, as many at a time as keep an interpreter's own memory small."""
    at_once = min(_THREADS_AT_ONCE // block_size, _SHARED_BYTES_AT_ONCE // max(shared_bytes, 1))
    for first in range(0, math.prod(grid), at_once):
        yield np.arange(first, min(first + at_once, math.prod(grid)))


def windows(array: Array, size: int) -> Array:
    """A view with a row for each run of `size` elements."""
    return np.ndarray((len(array) - size + 1, size), array.dtype, array, strides=2 * (array.itemsize,))


class Memory:
    """Bytes that start at the address `base`. `live`, if given, is 0 for each byte that no allocation holds.

    Only the ends of an access are checked, so allocations must lie further apart than the widest access.
    """

    def __init__(self, data: Array, live: Array | None = None, base: int = 0, name: str = "device memory") -> None:
        self.data, self.live, self.base, self.name = data, live, base, name

    def load(self, addresses: Array, size: int, active: Mask = True) -> Array:
        """The `size` bytes at each address, along a new last axis. They are 0 where `active` is false."""
        offsets, chosen = self._offsets(addresses, size, active)
        if chosen is None:
            return windows(self.data, size)[offsets]
        found = np.zeros((*chosen.shape, size), np.uint8)
        if offsets.size:
            found[chosen] = windows(self.data, size)[offsets]
        return found

    def store(self, addresses: Array, data: Array, active: Mask = True) -> None:
        """`data` is shaped as `load` returns it."""
        offsets, chosen = self._offsets(addresses, data.shape[-1], active)
        if offsets.size:
            windows(self.data, data.shape[-1])[offsets] = data if chosen is None else data[chosen]

    def update(
        self, addresses: Array, function: Callable[..., Any], operands: list[Array], active: Mask = True
    ) -> Array:
        """An atomic operation: each thread in turn stores `function(old, *its operands)`. Returns the old values."""
        dtype, old = operands[0].dtype, np.zeros_like(operands[0])
        for thread in map(tuple, np.argwhere(np.broadcast_to(active, addresses.shape))):
            address = addresses[thread][None]
            found = self.load(address, dtype.itemsize).view(dtype)[0]
            new = function(found, *(operand[thread][None] for operand in operands))
            self.store(address, np.asarray(new, dtype).view(np.uint8)[None])
            old[thread] = found[0]
        return old

    def _offsets(self, addresses: Array, size: int, active: Mask) -> tuple[Array, Array | None]:
        """Of the active threads, with the mask that chose them, or None if they are all active."""
        offsets = np.asarray(addresses).astype(np.int64) - self.base
        chosen = None if np.all(active) else np.broadcast_to(active, offsets.shape)
        offsets = offsets if chosen is None else offsets[chosen]
        stray = (offsets < 0) | (offsets > len(self.data) - size)
        if self.live is not None and not stray.any():
            stray = (self.live[offsets] == 0) | (self.live[offsets + size - 1] == 0)
        if stray.any():
            address = int(offsets[stray].flat[0]) + self.base
            raise KernelFaultError(f"a stray access of {size} bytes at {address:#x} in {self.name}")
        return offsets, chosen


class PrivateMemories:
    """`count` memories of `size` bytes, each starting at address 0: the blocks' shared memory, or the threads' stacks.

    `owners` says whose memory each address is in, and broadcasts against the addresses. Unwritten bytes read as NaNs.
    """

    def __init__(self, count: int, size: int, name: str) -> None:
        self.size, self.name, self._all = size, name, Memory(np.full(count * size, 0xFF, np.uint8), name=name)

    def load(self, owners: Array, addresses: Array, size: int, active: Mask = True) -> Array:
        return self._all.load(self._placed(owners, addresses, size, active), size, active)

    def store(self, owners: Array, addresses: Array, data: Array, active: Mask = True) -> None:
        self._all.store(self._placed(owners, addresses, data.shape[-1], active), data, active)

    def update(
        self, owners: Array, addresses: Array, function: Callable[..., Any], operands: list[Array], active: Mask = True
    ) -> Array:
        placed = self._placed(owners, addresses, operands[0].itemsize, active)
        return self._all.update(placed, function, operands, active)

    def _placed(self, owners: Array, addresses: Array, size: int, active: Mask) -> Array:
        addresses = np.asarray(addresses).astype(np.int64)
        stray = ((addresses < 0) | (addresses > self.size - size)) & active
        if stray.any():
            address = int(np.broadcast_to(addresses, stray.shape)[stray].flat[0])
            raise KernelFaultError(f"a stray access of {size} bytes at {address} in {self.size} bytes of {self.name}")
        return addresses + np.asarray(owners, np.int64) * self.size

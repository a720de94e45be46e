"""A barrier of each block. Warps arrive at it, and on leaving know all that those who arrived knew."""

import numpy as np

from scaledmm.simulator.memory import Array, KernelFaultError
from scaledmm.simulator.races.order import Order


class Barrier:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._arrived = np.zeros(order.count, bool)  # in this round
        self.expected = np.zeros(order.count, bool)  # have arrived, and have yet to leave
        self._brought = self._taken = np.zeros_like(order.known)

    def arrive(self, warps: Array, will_wait: bool = True) -> None:
        if (warps & (self._arrived | self.expected)).any():
            raise KernelFaultError("a warp arrives twice at a barrier, with no wait in between")
        self._brought = np.where(warps[:, None, None, None], self._order.released(), self._order.widened(self._brought))
        self._arrived |= warps
        self.expected |= warps & will_wait

    def open(self, needed: Array | int) -> None:
        """Ends the round in each block where this many warps have arrived."""
        order = self._order
        counts = self._arrived.reshape(order.blocks, -1).sum(1)
        if (counts > needed).any():
            raise KernelFaultError("more warps arrive at a barrier than it counts")
        through = self._arrived & (counts == needed)[order.block]
        if through.any():
            brought = order.widened(self._brought) * through[:, None, None, None]
            joined = brought.reshape(order.blocks, -1, *brought.shape[1:]).max(1)
            self._taken = np.where(through[:, None, None, None], joined[order.block], order.widened(self._taken))
            self._arrived &= ~through

    def leave(self, warps: Array) -> Array:
        """Those of the warps whose round has ended."""
        leaving = warps & self.expected & ~self._arrived
        self._order.acquire(leaving, self._taken)
        self.expected &= ~leaving
        return leaving

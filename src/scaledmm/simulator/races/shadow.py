"""Who last wrote each byte of the blocks' shared memory, and when each warp last read it."""

import math

import numpy as np

from scaledmm.simulator.memory import Array, PrivateMemories, windows
from scaledmm.simulator.races.order import FENCED, PLAIN, Order, Queue, RaceError

WHOLE_WARP = 32  # as a lane: an access that is no one thread's, and so is not in program order with any
_WIDEST_CELL = 16
# A read's stamp is its time and lane. A write's is its time, queue, warp and lane.
_LANE_BITS, _RANK_BITS, _QUEUE_BITS = 6, 6, 12


class Shadow:
    """For `size` places in each block. `warps` (here numbers), `lanes` and `addresses` have one entry for each access.

    A cell stands for as many places as no access has yet told apart.
    """

    def __init__(self, order: Order, size: int, name: str) -> None:
        self._order, self._name, self._size, self._cell = order, name, size + -size % _WIDEST_CELL, _WIDEST_CELL
        self._writes = np.zeros(order.blocks * self._size // self._cell, np.int64)
        self._reads: dict[Queue, Array] = {}  # [warp of the block, cell]
        self._latest_reads: dict[Queue, Array] = {}  # of each warp

    def read(self, queue: Queue, warps: Array, lanes: Array, addresses: Array, size: int) -> None:
        order, (cells, width) = self._order, self._cells(warps, addresses, size)
        self._check_writes(queue, warps, lanes, cells, width)
        if queue not in self._reads:
            self._reads[queue] = np.zeros((order.warps_per_block, len(self._writes)), np.int32)
            self._latest_reads[queue] = np.zeros(order.count, np.int32)
        time, at = order.tick(), order.rank[warps] * len(self._writes) + cells
        windows(self._reads[queue].ravel(), width)[at] = (time << _LANE_BITS | lanes)[:, None]
        self._latest_reads[queue][warps] = time

    def write(self, queue: Queue, warps: Array, lanes: Array, addresses: Array, size: int) -> None:
        order, (cells, width) = self._order, self._cells(warps, addresses, size)
        self._check_writes(queue, warps, lanes, cells, width)
        self._check_reads(queue, warps, lanes, cells, width)
        stamp = (order.tick() << _QUEUE_BITS | order.index(queue)) << _RANK_BITS
        windows(self._writes, width)[cells] = ((stamp | order.rank[warps]) << _LANE_BITS | lanes)[:, None]

    def _cells(self, warps: Array, addresses: Array, size: int) -> tuple[Array, int]:
        """The first of each access, and how many it has."""
        bits = int(np.bitwise_or.reduce(addresses))
        if (cell := math.gcd(self._cell, size, bits & -bits)) < self._cell:
            parts, self._cell = self._cell // cell, cell
            self._writes = self._writes.repeat(parts)
            self._reads = {queue: reads.repeat(parts, 1) for queue, reads in self._reads.items()}
        return (self._order.block[warps] * self._size + addresses) // cell, size // cell

    def _check_writes(self, queue: Queue, warps: Array, lanes: Array, cells: Array, width: int) -> None:
        order, stamps = self._order, windows(self._writes, width)[cells]
        if width > 1 and (stamps[:, 1:] == stamps[:, :1]).all():
            stamps = stamps[:, :1]
        ranks, rest = stamps >> _LANE_BITS & 2**_RANK_BITS - 1, stamps >> _LANE_BITS + _RANK_BITS
        queues, times = rest & 2**_QUEUE_BITS - 1, rest >> _QUEUE_BITS
        views = PLAIN
        if queue.async_proxy:
            views = np.array([PLAIN if each.async_proxy else FENCED for each in order.queues])[queues]
        unknown = times > order.known[warps[:, None], views, queues, ranks]
        if unknown.any():
            earlier = (np.broadcast_to(x, unknown.shape)[unknown] for x in (times, queues, ranks, stamps, views))
            self._judge(queue, warps, lanes, cells, np.nonzero(unknown)[0], *earlier)

    def _check_reads(self, queue: Queue, warps: Array, lanes: Array, cells: Array, width: int) -> None:
        order = self._order
        for other, reads in self._reads.items():
            index, latest = order.index(other), self._latest_reads[other].reshape(order.blocks, -1)
            known = order.known[:, PLAIN, index]
            for rank in np.flatnonzero((known < latest[order.block])[warps].any(0)):
                stamps = windows(reads[rank], width)[cells]
                unknown = stamps >> _LANE_BITS > known[warps, rank, None]
                if unknown.any():
                    stamps, same = stamps[unknown], np.ones(np.count_nonzero(unknown), int)
                    earlier = stamps >> _LANE_BITS, index * same, rank * same, stamps, PLAIN * same
                    self._judge(queue, warps, lanes, cells, np.nonzero(unknown)[0], *earlier)

    def _judge(self, queue: Queue, warps: Array, lanes: Array, cells: Array, chosen: Array, *earlier: Array) -> None:
        """No barrier orders the `chosen` accesses after the `earlier` ones. A thread's own program order still may."""
        order, (times, queues, ranks, stamps, views) = self._order, earlier
        warps, lanes = warps[chosen], lanes[chosen]
        same_warp = order.rank[warps] == ranks
        same_thread = same_warp & (stamps % 2**_LANE_BITS == lanes) & (lanes != WHOLE_WARP)
        ordered = same_thread & (times <= order.done[warps, queues]) & (views == PLAIN)
        if queue.in_order:
            ordered |= same_warp & (queues == order.index(queue))
        if ordered.all():
            return
        at = ordered.argmin()
        time, other, warp, rank = int(times[at]), int(queues[at]), warps[at], ranks[at]
        issuer = warp - order.rank[warp] + rank
        if views[at] == FENCED and time <= order.known[warp, PLAIN, other, rank]:
            missing = "fence.proxy.async"
        elif time > order.done[issuer, other]:
            missing = order.queues[other].wait
        else:
            missing = "a barrier"
        place = f"{self._name} at {int(cells[chosen[at]]) * self._cell % self._size}"
        raise order.race(f"{place}, between warp {order.rank[warp]} and warp {rank},", time, missing)


class SharedMemory(PrivateMemories):
    """Each block's. `read` and `write` are `load` and `store` with the check. Their arrays broadcast together."""

    def __init__(self, order: Order, size: int, name: str) -> None:
        super().__init__(order.blocks, size, name)
        self._order, self._shadow = order, Shadow(order, size, name)

    def read(self, queue: Queue, warps: Array, lanes: Array, addresses: Array, size: int, active: Array) -> Array:
        data = self.load(self._order.block[warps], addresses, size, active)
        if active.any():
            self._shadow.read(queue, *_chosen(warps, lanes, addresses, active), size)
        return data

    def write(self, queue: Queue, warps: Array, lanes: Array, addresses: Array, data: Array, active: Array) -> None:
        blocks, size = self._order.block[warps], data.shape[-1]
        self.store(blocks, addresses, data, active)
        if active.any():
            self._shadow.write(queue, *_chosen(warps, lanes, addresses, active), size)
            if ((self.load(blocks, addresses, size, active) != data) & active[..., None]).any():
                raise RaceError(f"a race: threads store different values at one address of {self.name}")


def _chosen(warps: Array, lanes: Array, addresses: Array, active: Array) -> tuple[Array, Array, Array]:
    """Flat, for the active accesses."""
    if not warps.shape == lanes.shape == addresses.shape == active.shape:
        warps, lanes, addresses, active = np.broadcast_arrays(warps, lanes, addresses, active)
    return warps[active], lanes[active], addresses[active].astype(np.int64, copy=False)

"""What happens before what, among the warps of each block. AMD calls a warp a wave.

A time counts the operations of a launch. Arguments named `warps` are masks over all its warps, block after block.
"""

from dataclasses import dataclass

import numpy as np

from scaledmm.simulator.memory import Array, KernelFaultError

_MOST_GROUPS = 64  # that a wait can leave in flight
_FOR_EVER = np.iinfo(np.int32).max
# A clock is [view, queue, warp of the block]: the time up to which those operations are known to be complete.
# Its second view holds only what has also passed a proxy fence.
PLAIN, FENCED = 0, 1


class RaceError(KernelFaultError):
    """Two operations touch the same place, and nothing orders them."""


@dataclass(frozen=True)
class Queue:
    """A kind of operation that a warp starts, and that completes later."""

    wait: str  # what completes it, for messages
    in_order: bool = False  # whether one warp's operations in it cannot overtake each other
    async_proxy: bool = False  # whether it sees ordinary writes to shared memory only after a proxy fence


AT_ONCE = Queue("")


class Order:
    def __init__(self, blocks: int, warps_per_block: int) -> None:
        self.blocks, self.warps_per_block, self.count = blocks, warps_per_block, blocks * warps_per_block
        self.warp = np.arange(self.count)
        self.block, self.rank = np.divmod(self.warp, warps_per_block)
        self.queues = [AT_ONCE]
        self.known = np.zeros((self.count, 2, 1, warps_per_block), np.int32)  # each warp's clock
        self.done = np.full((self.count, 1), _FOR_EVER, np.int32)  # how far each warp has waited for its own queues
        self.instruction: object = None  # the interpreter keeps this up to date
        self.instructions: list[object] = [None]  # by time
        self._groups: dict[Queue, tuple[Array, Array]] = {}  # each warp's number of groups, and when the last ones end

    @property
    def now(self) -> int:
        return len(self.instructions) - 1

    def tick(self) -> int:
        """The time of a new operation."""
        self.instructions.append(self.instruction)
        return self.now

    def index(self, queue: Queue) -> int:
        if queue not in self.queues:
            self.queues.append(queue)
            self.known, self.done = self.widened(self.known), np.hstack([self.done, 0 * self.done[:, :1]])
        return self.queues.index(queue)

    def widened(self, clocks: Array) -> Array:
        """Clocks from before the latest queues were first used."""
        if missing := len(self.queues) - clocks.shape[-2]:
            return np.concatenate([clocks, np.zeros((*clocks.shape[:-2], missing, clocks.shape[-1]), np.int32)], -2)
        return clocks

    def commit(self, queue: Queue, warps: Array) -> None:
        """Ends a group of operations."""
        if queue not in self._groups:
            self._groups[queue] = np.zeros(self.count, int), np.zeros((self.count, _MOST_GROUPS), np.int32)
        (counts, ends), chosen = self._groups[queue], self.warp[warps]
        ends[chosen, counts[chosen] % _MOST_GROUPS] = self.now
        counts += warps

    def wait(self, queue: Queue, warps: Array, left: int = 0) -> None:
        """Completes all but the last `left` groups. Only the thread that started an operation knows so yet."""
        if queue in self._groups:
            (counts, ends), index = self._groups[queue], self.index(queue)
            done = self.done[:, index]
            np.maximum(done, ends[self.warp, (counts - left - 1) % _MOST_GROUPS], out=done, where=warps)

    def share(self, queue: Queue, warps: Array, ranks: Array) -> None:
        """Each of the warps learns how far the warp of that rank in its block has waited."""
        index, chosen = self.index(queue), self.warp[warps]
        self.known[chosen, PLAIN, index, ranks[chosen]] = self.done[(self.warp - self.rank + ranks)[chosen], index]

    def released(self, in_flight: Queue | None = None) -> Array:
        """The clock that each warp would hand on now. `in_flight` counts as complete, for one who waits for that."""
        index = in_flight and self.index(in_flight)
        clocks, own = self.known.copy(), np.minimum(self.done, self.now)
        if index:
            own[:, index] = self.now
        clocks[self.warp, PLAIN, :, self.rank] = np.maximum(own, clocks[self.warp, PLAIN, :, self.rank])
        return clocks

    def acquire(self, warps: Array, clocks: Array) -> None:
        """`clocks` has one for each warp."""
        np.maximum(self.known, self.widened(clocks), out=self.known, where=warps[:, None, None, None])

    def fence_proxy(self, warps: Array) -> None:
        self.known[warps, FENCED] = self.released()[warps, PLAIN]

    def race(self, place: str, time: int, missing: str) -> RaceError:
        return RaceError(f"a race on {place} with the earlier `{self.instructions[time]}`, for want of {missing}")

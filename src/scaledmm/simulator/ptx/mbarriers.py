"""Barriers in shared memory. A phase ends when its arrivals and its expected bytes have all come ("mbarrier").

Whoever then waits for it knows all that the arrivals knew, and that the operations which signalled it are complete.
A wait names only a parity, so it must be ordered before the end of the next phase, or it could miss its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from scaledmm.simulator.memory import Array, KernelFaultError
from scaledmm.simulator.ptx.rules import flag, rule
from scaledmm.simulator.ptx.source import Address
from scaledmm.simulator.ptx.threads import Threads
from scaledmm.simulator.ptx.transfers import COPIES
from scaledmm.simulator.races.order import AT_ONCE, PLAIN, Queue

_WHERE = r"(?:\.(?:release|acquire|cta|cluster))*\.shared(?:::cta|::cluster)?\.b64"


@dataclass
class _Mbarrier:
    needed: int  # arrivals, in each phase
    gathered: Array  # the clock of this phase
    completed: Array  # the clock of the last one
    phase: int = 0
    arrivals: int = 0
    missing_bytes: int = 0
    waits: dict[int, int] = field(default_factory=dict)  # when each warp of the block last waited in this phase


class _Mbarriers(dict[tuple[int, int], _Mbarrier]):
    """By block and address."""

    def __init__(self, threads: Threads) -> None:
        pass

    def __missing__(self, key: tuple[int, int]) -> _Mbarrier:
        raise KernelFaultError("the mbarrier is not initialised")


def _users(threads: Threads, address: Address, writes: bool = False) -> Iterator[tuple[tuple[int, int], int, int]]:
    """For each warp and each mbarrier that it names: the key, the first of its threads that do, and their number."""
    addresses, chosen = threads.address(address, "shared"), threads.index[threads.active]
    if writes:
        threads.store("shared", addresses, np.full((threads.count, 8), 0xFF, np.uint8), threads.active)
    else:
        threads.shared.read(AT_ONCE, threads.grid_warp, threads.lane, addresses, 8, threads.active)
    _, firsts, counts = np.unique(threads.grid_warp[chosen] << 32 | addresses[chosen], True, return_counts=True)
    for thread, count in zip(chosen[firsts].tolist(), counts.tolist(), strict=True):
        yield (int(threads.block[thread]), int(addresses[thread])), thread, count


def _signal(
    threads: Threads, address: Address, arrivals: Array | int, missing_bytes: Array | int, queue: Queue | None = None
) -> None:
    """By each active thread, or by its operations in `queue` when they are complete."""
    order, mbarriers, touched = threads.order, threads.state(_Mbarriers), {}
    arrivals, missing_bytes = np.broadcast_to(arrivals, threads.count), np.broadcast_to(missing_bytes, threads.count)
    users, clocks = list(_users(threads, address)), order.released(queue)
    for key, thread, count in users:
        mbarrier = touched[key] = mbarriers[key]
        mbarrier.arrivals += count * int(arrivals[thread])
        mbarrier.missing_bytes += count * int(missing_bytes[thread])
        mbarrier.gathered = np.maximum(order.widened(mbarrier.gathered), clocks[threads.grid_warp[thread]])
    for mbarrier in touched.values():
        if mbarrier.arrivals > mbarrier.needed:
            raise KernelFaultError("more arrive at the mbarrier than its phase counts")
        if mbarrier.arrivals == mbarrier.needed and not mbarrier.missing_bytes:
            for rank, time in mbarrier.waits.items():
                if time > mbarrier.gathered[PLAIN, order.index(AT_ONCE), rank]:
                    raise order.race(f"the end of an mbarrier's phase, in warp {rank},", time, "a barrier")
            mbarrier.waits.clear()
            mbarrier.phase, mbarrier.arrivals, mbarrier.completed = mbarrier.phase + 1, 0, mbarrier.gathered


def arrive(threads: Threads, address: Address, after: Queue) -> None:
    """One arrival for each active thread, once its operations in the queue are complete."""
    _signal(threads, address, 1, 0, after)


def queue_of(threads: Threads, address: Address) -> Queue:
    """For a bulk copy that signals this mbarrier. Set `threads.queue` to it, store, and call `complete_bytes`."""
    first, *others = np.unique(threads.address(address, "shared")[threads.active])
    if others:
        raise KernelFaultError("the interpreter does not know copies that signal several mbarriers at once")
    return Queue(f"a wait for the mbarrier at {first}", async_proxy=True)


def complete_bytes(threads: Threads, address: Address, count: Array | int) -> None:
    """The bulk copy of each active thread has brought this many."""
    _signal(threads, address, 0, -np.asarray(count, np.int64), queue_of(threads, address))


@rule(rf"mbarrier\.init{_WHERE}")
def _initialise(threads: Threads, address: Address, count: str) -> None:
    nothing, counts = np.zeros_like(threads.order.known[0]), threads.read(count, "u32")
    for key, thread, _ in _users(threads, address, writes=True):
        threads.state(_Mbarriers)[key] = _Mbarrier(int(counts[thread]), nothing, nothing)


@rule(rf"mbarrier\.inval{_WHERE}")
def _invalidate(threads: Threads, address: Address) -> None:
    for key, _, _ in _users(threads, address, writes=True):
        threads.state(_Mbarriers).pop(key, None)


@rule(rf"mbarrier\.arrive{flag('expect_tx')}{_WHERE}")
def _arrive(threads: Threads, state: str, address: Address, count: str = "1", *, expect_tx: str | None) -> None:
    if state != "_":
        raise KernelFaultError("the interpreter does not know an mbarrier's state")
    counts = threads.read(count, "u32")
    _signal(threads, address, 1 if expect_tx else counts, counts if expect_tx else 0)


@rule(rf"mbarrier\.expect_tx(?:\.relaxed)?{_WHERE}")
def _expect(threads: Threads, address: Address, count: str) -> None:
    _signal(threads, address, 0, threads.read(count, "u32"))


@rule(rf"cp\.async\.mbarrier\.arrive{flag('noinc')}{_WHERE}")
def _arrive_after_copies(threads: Threads, address: Address, *, noinc: str | None) -> None:
    """Without `noinc`, it adds the arrival that it then makes."""
    _signal(threads, address, int(bool(noinc)), 0, COPIES)


@rule(rf"mbarrier\.try_wait\.parity{_WHERE}", waits=True)
def _wait(threads: Threads, result: str, address: Address, parity: str, *timeout: str) -> Array:
    """It never times out."""
    order, mbarriers, parities = threads.order, threads.state(_Mbarriers), threads.read(parity, "u32")
    passing, clocks = np.zeros(order.count, bool), np.zeros_like(order.known)
    for key, thread, _ in _users(threads, address):
        if (mbarrier := mbarriers[key]).phase % 2 != parities[thread] % 2:
            passing[threads.grid_warp[thread]], mbarrier.waits[int(threads.warp[thread])] = True, order.now
            clocks[threads.grid_warp[thread]] = order.widened(mbarrier.completed)
    order.acquire(passing, clocks)
    threads.write(result, np.ones(threads.count, bool))
    return threads.active & ~passing[threads.grid_warp]


@rule(r"fence\.mbarrier_init\.release\.cluster")
def _publish(threads: Threads) -> None:
    """Within one block, a barrier does that."""

"""Barriers, and instructions by which the threads of a warp exchange values."""

import numpy as np

from scaledmm.simulator.memory import Array
from scaledmm.simulator.ptx.integers import LOGIC
from scaledmm.simulator.ptx.rules import WARP, one_of, rule
from scaledmm.simulator.ptx.threads import Threads
from scaledmm.simulator.races.barriers import Barrier


class _Barriers(dict):
    """A block's sixteen, by number."""

    def __init__(self, threads: Threads) -> None:
        self._order = threads.order

    def __missing__(self, number: int) -> Barrier:
        return self.setdefault(number, Barrier(self._order))


@rule(r"(?:bar|barrier)(?:\.cta)?\.(?P<action>sync|arrive)(?:\.aligned)?", WARP, waits=True)
def _barrier(threads: Threads, number: str, count: str | None = None, *, action: str) -> Array | None:
    """With no count of threads, it waits for all that have not ended."""
    barrier, warps = threads.state(_Barriers)[int(number, 0)], threads.active_warps
    barrier.arrive(warps & ~barrier.expected, will_wait=action == "sync")
    live = threads.warps_of(~threads.ended).reshape(threads.blocks, -1).sum(1)
    here = warps.reshape(threads.blocks, -1).any(1)  # another block may be in a round that counts otherwise
    barrier.open(np.where(here, int(count, 0) // WARP if count else live, threads.order.warps_per_block + 1))
    return threads.active & (warps & ~barrier.leave(warps))[threads.grid_warp] if action == "sync" else None


@rule(r"bar\.warp\.sync", WARP)
def _warp_barrier(threads: Threads, members: str) -> None:
    threads.order.acquire(threads.active_warps, threads.order.released())


@rule(r"shfl\.sync\.(?P<mode>bfly|idx|down|up)\.b32", WARP)
def _shuffle(threads: Threads, results: str, value: str, lanes: str, limits: str, members: str, *, mode: str) -> None:
    lane, lanes, limits = threads.lane, threads.read(lanes, "s32") & 31, threads.read(limits, "s32")
    segment = limits >> 8 & 31
    source = {"bfly": lane ^ lanes, "idx": lane & segment | lanes & ~segment, "down": lane + lanes, "up": lane - lanes}
    bound = lane & segment | limits & 31 & ~segment
    valid = source[mode] >= bound if mode == "up" else source[mode] <= bound
    result, _, flag = results.partition("|")
    threads.write(result, threads.read(value, "b32")[threads.index - lane + np.where(valid, source[mode], lane)])
    threads.write(flag or "_", valid)


def _over_members(threads: Threads, function: np.ufunc, values: Array, members: str) -> Array:
    """Each thread's reduction over the active lanes that its mask names."""
    named = threads.read(members, "u32")[:, None] >> np.arange(WARP) & 1 != 0
    sources = (threads.index - threads.lane)[:, None] + np.arange(WARP)
    chosen = named & threads.active[sources]
    if function in (np.minimum, np.maximum):
        return function.reduce(np.where(chosen, values[sources], values[:, None]), 1)
    return function.reduce(values[sources], 1, where=chosen)


_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}
_REDUCTIONS |= {name: getattr(np, f"bitwise_{name}") for name in LOGIC if name != "not"}


@rule(rf"redux\.sync\.{one_of('name', _REDUCTIONS)}\.(?P<type>[bus]32)", WARP)
def _reduce(threads: Threads, result: str, value: str, members: str, *, name: str, type: str) -> None:
    threads.write(result, _over_members(threads, _REDUCTIONS[name], threads.read(value, type), members))


@rule(r"vote\.sync\.(?P<mode>all\.pred|any\.pred|ballot\.b32)", WARP)
def _vote(threads: Threads, result: str, predicate: str, members: str, *, mode: str) -> None:
    votes = threads.read(predicate, "pred")
    votes = votes.astype(int) << threads.lane if mode == "ballot.b32" else votes
    threads.write(
        result, _over_members(threads, np.bitwise_and if mode == "all.pred" else np.bitwise_or, votes, members)
    )


@rule(r"elect\.sync", WARP)
def _elect(threads: Threads, results: str, members: str) -> None:
    leader = _over_members(threads, np.minimum, threads.lane, members)
    for result, value in zip(results.split("|"), (leader, leader == threads.lane), strict=True):
        threads.write(result, value)

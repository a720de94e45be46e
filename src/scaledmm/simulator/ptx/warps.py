"""Barriers, and instructions by which the threads of a warp exchange values."""

import numpy as np

from scaledmm.simulator.memory import KernelFaultError
from scaledmm.simulator.ptx.integers import LOGIC
from scaledmm.simulator.ptx.rules import BLOCK, SHARED, WARP, one_of, rule


@rule(r"(?:bar|barrier)(?:\.cta)?\.sync(?:\.aligned)?", BLOCK)
@rule(r"bar\.warp\.sync", WARP)
def _barrier(threads, name):
    """The schedule has already waited for the others."""


@rule(r"shfl\.sync\.(?P<mode>bfly|idx|down|up)\.b32", WARP)
def _shuffle(threads, results, value, lanes, limits, members, *, mode):
    lane, lanes, limits = threads.lane, threads.read(lanes, "s32") & 31, threads.read(limits, "s32")
    segment = limits >> 8 & 31
    source = {"bfly": lane ^ lanes, "idx": lane & segment | lanes & ~segment, "down": lane + lanes, "up": lane - lanes}
    bound = lane & segment | limits & 31 & ~segment
    valid = source[mode] >= bound if mode == "up" else source[mode] <= bound
    result, _, flag = results.partition("|")
    threads.write(result, threads.read(value, "b32")[threads.index - lane + np.where(valid, source[mode], lane)])
    threads.write(flag or "_", valid)


def _over_members(threads, function, values, members):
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
def _reduce(threads, result, value, members, *, name, type):
    threads.write(result, _over_members(threads, _REDUCTIONS[name], threads.read(value, type), members))


@rule(r"vote\.sync\.(?P<mode>all\.pred|any\.pred|ballot\.b32)", WARP)
def _vote(threads, result, predicate, members, *, mode):
    votes = threads.read(predicate, "pred")
    votes = votes.astype(int) << threads.lane if mode == "ballot.b32" else votes
    threads.write(
        result, _over_members(threads, np.bitwise_and if mode == "all.pred" else np.bitwise_or, votes, members)
    )


@rule(r"elect\.sync", WARP)
def _elect(threads, results, members):
    leader = _over_members(threads, np.minimum, threads.lane, members)
    for result, value in zip(results.split("|"), (leader, leader == threads.lane), strict=True):
        threads.write(result, value)


class Barriers(dict):
    """The mbarrier objects, by block and address: the arrivals that a phase needs, and all arrivals so far."""

    def __init__(self, threads):
        self._threads = threads

    def keys_of(self, address):
        """Of each active thread."""
        threads, addresses = self._threads, self._threads.address(address, "shared")
        threads.load("shared", addresses, 8, threads.active)
        return list(zip(threads.block[threads.active].tolist(), addresses[threads.active].tolist(), strict=True))

    def __missing__(self, key):
        raise KernelFaultError("the mbarrier is not initialised")


@rule(rf"mbarrier\.init\.{SHARED}\.b64")
def _initialise(threads, address, count):
    barriers = threads.state(Barriers)
    barriers.update({key: [int(count, 0), 0] for key in barriers.keys_of(address)})


@rule(rf"mbarrier\.inval\.{SHARED}\.b64")
def _invalidate(threads, address):
    barriers = threads.state(Barriers)
    for key in barriers.keys_of(address):
        barriers.pop(key, None)


def arrive(threads, address):
    barriers = threads.state(Barriers)
    for key in barriers.keys_of(address):
        barriers[key][1] += 1


@rule(rf"mbarrier\.try_wait\.parity\.{SHARED}\.b64", BLOCK)
def _wait(threads, result, address, parity):
    """Every thread that can do other work has done it by now, so a phase that is not complete never will be."""
    barriers = threads.state(Barriers)
    phases = np.array([arrived // needed for needed, arrived in map(barriers.__getitem__, barriers.keys_of(address))])
    if (phases % 2 == threads.read(parity, "u32")[threads.active] % 2).any():
        raise KernelFaultError("it waits for a phase that nothing completes")
    threads.write(result, np.ones(threads.count, bool))

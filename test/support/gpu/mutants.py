"""Deletes barriers and waits from a recorded launch's code, as the interpreter has read it, and runs it again."""

import contextlib
import re
from dataclasses import dataclass
from unittest import mock

import numpy as np

from scaledmm.simulator.amd import code_objects, dispatch
from scaledmm.simulator.amd.assembly import Instruction
from scaledmm.simulator.memory import KernelFaultError
from scaledmm.simulator.ptx import source
from scaledmm.simulator.ptx.schedule import Schedule
from scaledmm.simulator.races.shadow import Shadow

_KINDS = re.compile(
    r"bar(?:rier)?(?:\.cta|\.warp)?\.(?:sync|arrive)|cp\.async(?:\.bulk)?\.(?:wait|commit)_\w+|wgmma\.(?:fence|\w+_group)"
    r"|tcgen05\.(?:wait::\w+|commit)|mbarrier\.(?:try_wait|arrive)|fence\.proxy\.\w+"
    r"|s_barrier\w*|s_waitcnt(?= )|s_wait_(?:load|ds|km|storecnt_ds)\w*"
)
# Triton puts these after it makes a descriptor, even in a kernel that has no bulk store to wait for.
MAY_ALL_BE_SPARE = {"cp.async.bulk.commit_group", "cp.async.bulk.wait_group"}


@dataclass(frozen=True)
class Site:
    place: int  # of the statement, or the address of the instruction
    kind: str
    text: str


@dataclass(frozen=True)
class Account:
    """Of the sites that a launch reaches."""

    needed: list  # deleting any one is reported
    doubled: list  # deleting one is reported once the spare ones have gone, which did the same work
    spare: list  # all can go together, on this input


def _code(launch):
    """What the interpreter runs, by place."""
    if launch.is_ptx:
        return source.parse(launch.image.decode(), launch.name).statements
    return code_objects.load(launch.image).instructions


def sites(launch):
    """Those that the launch reaches."""
    code = _code(launch)
    if launch.is_ptx:
        reached = set()

        def take(schedule, take=Schedule.take):
            position, here = take(schedule)
            reached.add(position)
            return position, here

        with mock.patch.object(Schedule, "take", take):
            launch.run()
    else:
        code.clear()
        launch.run()
        reached = set(code)
    texts = {place: str(code[place]) for place in sorted(reached)}
    return [Site(place, kind[0], text) for place, text in texts.items() if (kind := _KINDS.match(text))]


def _nothing(old):
    if isinstance(old, Instruction):
        return Instruction("s_nop 0", old.words)
    if "try_wait" in old.opcode:
        return source.Statement(old.guard, "mov.pred", [old.operands[0], "1"])
    return source.Statement(None, "membar.cta", [])


@contextlib.contextmanager
def without(launch, deleted):
    code = _code(launch)
    originals = {site.place: code[site.place] for site in deleted}
    try:
        for place, old in originals.items():
            code[place] = _nothing(old)
        yield
    finally:
        for place, old in originals.items():
            code[place] = old


def is_reported(launch, deleted):
    with without(launch, deleted):
        try:
            launch.run()
        except KernelFaultError:
            return True
    return False


def account(launch):
    found = Account([], [], [])
    survivors = []
    for site in sites(launch):
        (found.needed if is_reported(launch, [site]) else survivors).append(site)
    if survivors and not is_reported(launch, survivors):
        return Account(found.needed, [], survivors)
    for site in survivors:
        (found.doubled if found.spare and is_reported(launch, [*found.spare, site]) else found.spare).append(site)
    return found


def assert_each_kind_is_needed(launch):
    """A quick part of `account`: of each kind of barrier or wait that the launch reaches, some one cannot go."""
    found = sites(launch)
    kinds = {site.kind for site in found} - MAY_ALL_BE_SPARE
    assert len(kinds) > 1
    for kind in kinds:
        alike = [site for site in reversed(found) if site.kind == kind]
        assert any(is_reported(launch, [site]) for site in alike) or is_reported(launch, alike), kind


def run_skewed(launch, first):
    """The memory that it leaves if races go unchecked, and a block's first (or last) warp runs as far as it can.

    This shows by the result alone whether a barrier matters.
    """
    pick = np.min if first else np.max

    def take(schedule):
        warp, ready, rules = schedule.threads.warp, schedule.ready, schedule.rules
        rank = pick(warp[np.logical_or.reduce(list(ready.values()))])
        position = min((at for at in ready if ready[at][warp == rank].any()), key=lambda at: (rules[at].priority, at))
        size = max(rules[position].together // 32, 1)
        group, here = warp // size == rank // size, False
        for places in (ready, schedule.held):  # the rest of its warpgroup may be waiting there
            there = places.pop(position, group & False)
            here = here | there & group
            if (there & ~group).any():
                places[position] = there & ~group
        return position, here

    def choose(waves, ready, choose=dispatch.choose):
        rank = waves.order.rank[:, None]
        return choose(waves, ready & (rank == pick(rank[ready])))

    with (
        mock.patch.object(Schedule, "take", take),
        mock.patch.object(dispatch, "choose", choose),
        mock.patch.object(Shadow, "_judge", lambda *_: None),
    ):
        return launch.run()

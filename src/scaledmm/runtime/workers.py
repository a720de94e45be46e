"""The threads that run a model on a CPU: how many, and which calls are worth waking them for."""

from __future__ import annotations

import contextlib
import math
import operator
import os
from collections.abc import Iterator
from pathlib import Path

import iree.runtime as iree

from scaledmm.errors import InputError

MAX_THREADS = 256  # IREE's limit
_STACK_BYTES = 8 * 2**20  # as a calling thread has, so that a module that runs there runs on a worker too
_SHORT_SECONDS = 300e-6
_TRIALS = 3
_CPUS, _QUOTA = Path("/sys/devices/system/cpu"), Path("/sys/fs/cgroup/cpu.max")


def count(threads: int | None) -> int:
    """The number that `threads=` asks for."""
    if threads is None:
        return min(_cores(), _quota(), MAX_THREADS)
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads is {threads!r}; it must be from 1 to {MAX_THREADS}, or None for all cores")
    return operator.index(threads)


def _cores() -> int:
    """The physical cores that this process may use. A second thread on a core would only share its vector units."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    try:
        return len({(_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in allowed})
    except OSError:
        return len(allowed)


def _quota() -> int:
    """The CPUs that a container is given. With more threads than that, all of them would be throttled."""
    try:
        allowance, period = _QUOTA.read_text().split()
        return math.ceil(int(allowance) / int(period))
    except (OSError, ValueError):
        return MAX_THREADS


@contextlib.contextmanager
def configured(threads: int) -> Iterator[None]:
    """IREE reads these process-wide flags when it makes a driver.

    The workers are not pinned, so that two processes do not pile onto the same cores. Nor do they spin between calls:
    that takes a core from the caller, who has to run to make the next call.
    """
    iree.flags.parse_flags(f"--task_topology_group_count={threads}", f"--task_worker_stack_size={_STACK_BYTES}")
    try:
        yield
    finally:
        iree.flags.parse_flags("--task_topology_group_count=0")


class CallTimes:
    """Finds whether calls of one shape end sooner on the caller's thread. Both ways give the same bits.

    Waking the workers costs tens of microseconds, which is more than they save on a small model.
    """

    def __init__(self) -> None:
        self.inline = False
        self._best = {False: math.inf, True: math.inf}
        self._trials = 0

    def record(self, inline: bool, seconds: float) -> None:
        self._best[inline] = min(self._best[inline], seconds)
        self._trials += inline
        trying = self._best[False] < _SHORT_SECONDS and self._trials < _TRIALS
        self.inline = trying or self._best[True] <= self._best[False]

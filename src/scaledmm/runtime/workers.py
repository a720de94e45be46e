"""The threads that run a model on a CPU."""

from __future__ import annotations

import operator
import os

from scaledmm.errors import InputError

MAX_THREADS = 64  # IREE's limit for one executor


def count(threads: int | None) -> int:
    """The number that `threads=` asks for."""
    if threads is None:
        return min(len(os.sched_getaffinity(0)), MAX_THREADS)
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads is {threads!r}; it must be from 1 to {MAX_THREADS}, or None for all cores")
    return operator.index(threads)


def flags(threads: int) -> list[str]:
    return [f"--task_topology_group_count={threads}", f"--task_worker_stack_size={8 * 2**20}"]

"""Timing a call."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

_SECONDS, _LEAST_CALLS = 0.25, 3


def median_seconds(call: Callable[[], object]) -> float:
    """After one call to warm up, over a quarter of a second of calls."""
    call()
    times: list[float] = []
    end = time.perf_counter() + _SECONDS
    while len(times) < _LEAST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)

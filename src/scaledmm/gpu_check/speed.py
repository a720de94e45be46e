"""The checks of speed. Each yields our row first, so that nothing in PyTorch can lose it, and then its peers'."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scaledmm.gpu_check.calls import Call
from scaledmm.gpu_check.correctness import attention_error
from scaledmm.gpu_check.matmuls import Matmuls
from scaledmm.gpu_check.report import NOT_RUN
from scaledmm.gpu_check.results import Built, Expected, Rows, attempted, judged, moved, on_gpu
from scaledmm.gpu_check.workloads import Attention, Llama, Matmul, random_matrix

_COPIES = 4  # of the operands, used in turn, so that none is in the GPU's cache
_SECONDS, _MOST_CALLS = 0.1, 200  # for each measurement
_BATCH, _UNTIMED_TOKENS = 8, 3
Functions = Sequence[Callable[[], Any]]


class Times(NamedTuple):
    """Of one call, in microseconds."""

    kernels: float | None
    whole: float | None

    def cells(self, ours: Times | None = None) -> list[str]:
        """With how many times as fast ours is, by the first measure that both have."""
        ratios = (f"{theirs / own:.2f}" for theirs, own in zip(self, ours or (), strict=False) if theirs and own)
        return [*(f"{time:.1f}" if time else NOT_RUN for time in self), next(ratios, "")]


def _times(functions: Functions) -> Times:
    for function in functions:
        function()
    count = min(max(int(1e6 * _SECONDS / _whole_call(functions[:1])), len(functions)), _MOST_CALLS)
    calls = list(itertools.islice(itertools.cycle(functions), count))
    whole = _whole_call(calls)  # before the profiler, which slows launches
    return Times(attempted("the profiler", lambda: _kernels(calls)), whole)


def _kernels(calls: Functions) -> float | None:
    """From the events that the device records around each kernel. None if it records none."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            call()
        torch.cuda.synchronize()
    events = [event for event in profile.events() or () if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.time_range.elapsed_us() for event in events if "Memcpy" not in event.name) / len(calls) or None


def _whole_call(calls: Functions) -> float:
    """Between two events on PyTorch's stream, so with the time that the device waits for the host."""
    times = []
    for call in calls:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return float(statistics.median(times))


def _ours(built: Built, inputs: Sequence[Tensor], error: Callable[[Any], float]) -> tuple[list[str], Times]:
    if built.shares_the_gpu_with_torch:
        calls = [functools.partial(built.model, *map(moved, inputs)) for _ in range(_COPIES)]
        found, times = error(calls[0]()), _times(calls)
    else:
        found, times = error(built.model(*inputs)), Times(None, None)
    return [built.kernels, judged(found), *times.cells()], times


def _peer(name: str, make: Callable[[], Callable[[], Tensor]], ours: Times, error: Any = None) -> list[str]:
    def measured() -> list[str]:
        calls = [make() for _ in range(_COPIES)]
        return [f"{error(calls[0]()):.2g}" if error else NOT_RUN, *_times(calls).cells(ours)]

    return [f"PyTorch's {name}", *((ours.whole and attempted(name, measured)) or [NOT_RUN])]


@functools.lru_cache(1)
def _drawn(workload: Matmul, sum_error: float) -> tuple[Call, Expected]:
    call = workload.draw()
    return call, Expected(call, sum_error)


def matmul(built: Built, workload: Matmul, with_peers: bool = True) -> Rows:
    call, expected = _drawn(workload, built.sum_errors[0])
    row, ours = _ours(built, Matmuls([call], constant="").inputs(), lambda results: expected.error(results[0]))
    yield row
    if with_peers:
        yield _peer("`F.scaled_mm`", lambda: on_gpu(call).run, ours, expected.error)
        yield _peer("bfloat16 `torch.mm`", lambda: _mm(workload.m, workload.size, workload.size), ours)


def _mm(m: int, n: int, k: int) -> Callable[[], Tensor]:
    a, b = (moved(random_matrix(rows, k)) for rows in (m, n))
    return functools.partial(torch.mm, a, b.t())


def attention(built: Built, workload: Attention) -> Rows:
    inputs = workload.draw()
    error = attention_error(workload, inputs)
    row, ours = _ours(built, inputs, error)
    yield row
    yield _peer("SDPA", lambda: functools.partial(workload.run, *map(moved, inputs)), ours, error)


def tokens(built: Built, workload: Llama, prompt: int, count: int) -> Rows:
    """On the host's clock, as a user sees it. No engine that leaves its matmuls to PyTorch can beat the peer."""
    for batch in 1, _BATCH:
        prompts = torch.randint(workload.vocabulary, (batch, prompt), generator=torch.Generator().manual_seed(0))
        built.model.generate(prompts, max_new_tokens=_UNTIMED_TOKENS, eos_token_id=[])  # the cache keeps the prompts
        start = time.perf_counter()
        built.model.generate(prompts, max_new_tokens=count, eos_token_id=[])
        ours = Times(None, 1e6 * (time.perf_counter() - start) / count)
        yield f"a greedy step of {batch}, after {prompt} tokens", NOT_RUN, *ours.cells()
        if built.shares_the_gpu_with_torch:
            whole = attempted("a graph of torch.mm", functools.partial(_matmuls_alone, workload, batch))
            yield "PyTorch's `torch.mm` alone, as one graph", NOT_RUN, *Times(None, whole).cells(ours)


def _matmuls_alone(workload: Llama, batch: int) -> float:
    calls, graph = [_mm(batch, n, k) for n, k in workload.linears()], torch.cuda.CUDAGraph()
    for call in calls:
        call()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # IREE's threads go on calling the driver
        for call in calls:
            call()
    return _whole_call([graph.replay] * 20)

"""The checks of speed. Times are the device's own, so they hold no Python and no allocation."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from common import NOT_RUN, Expected, eager_on_gpu, judged, load, torch_shares_the_gpu
from correctness import Rows
from support.calls import Call, Matmuls
from support.gpu.transfers import moved
from workloads import Workload

_COPIES = 4  # of the operands, used in turn, so that none is in the GPU's cache
_CALLS = 8
_PROMPT, _NEW_TOKENS = 8, 32
Functions = Sequence[Callable[[], object]]


def _in_turn(functions: Functions) -> Functions:
    return list(itertools.islice(itertools.cycle(functions), _CALLS))


def kernel_microseconds(functions: Functions) -> float | None:
    """For each call, from the events that the device records around each kernel. None if it records none."""
    for function in functions:
        function()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for function in _in_turn(functions):
            function()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.time_range.elapsed_us() for event in events if "Memcpy" not in event.name) / _CALLS or None


def call_microseconds(functions: Functions) -> float:
    """Between two events on PyTorch's stream, so with the time that the device waits for the host."""
    times = []
    for function in _in_turn(functions):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        function()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return statistics.median(times)


@functools.lru_cache(1)
def _drawn(workload: Workload, sum_error: float) -> tuple[Call, Expected]:
    call = workload.draw()
    return call, Expected(call, sum_error)


def _times(functions: Functions) -> tuple[float | None, float]:
    return kernel_microseconds(functions), call_microseconds(functions)


def _shown(*microseconds: float | None) -> list[str]:
    return [f"{value:.1f}" if value else NOT_RUN for value in microseconds]


def _ours(model: dict, call: Call, expected: Expected) -> tuple[str, float | None, float | None]:
    """The error, and the two times."""
    function, inputs = load(model), Matmuls([call], constant="").inputs()
    if not torch_shares_the_gpu(model):
        return judged(expected.error(function(*inputs)[0])), None, None
    calls = [functools.partial(function, *map(moved, inputs)) for _ in range(_COPIES)]
    return judged(expected.error(calls[0]()[0])), *_times(calls)


def matmul(model: dict, workload: dict) -> Rows:
    call, expected = _drawn(Workload(**workload), model["sum_errors"][0])
    error, *times = _ours(model, call, expected)
    yield model["kernels"][0], error, *_shown(*times)


def peers(model: dict, workload: dict) -> Rows:
    if not torch_shares_the_gpu(model):
        return
    call, expected = _drawn(Workload(**workload), model["sum_errors"][0])
    if eager := eager_on_gpu(call):
        copies = [eager, *(eager_on_gpu(call) for _ in range(_COPIES - 1))]
        yield "PyTorch's `F.scaled_mm`", expected.error_of_eager(eager), *_shown(*_times(copies))
    a, b = (moved(torch.randn(len(x), call.k).bfloat16()) for x in (call.a, call.b))
    copies = [functools.partial(torch.mm, a.clone(), b.clone().t()) for _ in range(_COPIES)]
    yield "PyTorch's bfloat16 `torch.mm`", NOT_RUN, *_shown(*_times(copies))


def tokens(model: dict) -> Rows:
    """The checkpoint is so small that this is the cost of launching a token's kernels."""
    llm, prompt = load(model), torch.arange(_PROMPT)[None]
    llm.generate(prompt + 1, max_new_tokens=2, eos_token_id=[])
    times = [time.perf_counter() for _ in llm.stream(prompt, max_new_tokens=_NEW_TOKENS, eos_token_id=[])]
    yield (f"{(len(times) - 1) / (times[-1] - times[0]):.0f}",)

"""The checks of results. Each takes what was compiled for it, and yields rows of the report."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from scaledmm.gpu_check import cases
from scaledmm.gpu_check.calls import Call
from scaledmm.gpu_check.report import NOT_RUN
from scaledmm.gpu_check.results import Built, Expected, Rows, attempted, distance, judged, moved, on_gpu
from scaledmm.gpu_check.workloads import Attention

_DYNAMIC_ROWS = (1, 17, 64, 65, 131)  # on both sides of the switch between the kernels for few rows and for many
_THREADS = 4
_ATTENTION_ERROR = 2.0**-7  # of the norm; rounding the weights and the result to bfloat16 takes about a third of it
_STEPS = 3  # the last replays a graph


def recipe(built: Built, index: int) -> Rows:
    module = cases.one_recipe(index)
    yield built.kernels, judged(_worst(built, module.calls, built.model(*module.inputs())))


def _with_rows(m: int) -> list[Call]:
    return [call.with_rows(m) for call in cases.dynamic_rows().calls]


def _worst(built: Built, calls: Sequence[Call], results: Sequence[Tensor]) -> float:
    each = zip(calls, built.sum_errors, results, strict=True)
    return max(Expected(call, sum_error).error(got) for call, sum_error, got in each)


def dynamic_rows(built: Built) -> Rows:
    for m in _DYNAMIC_ROWS:
        calls = _with_rows(m)
        yield f"M = {m}", judged(_worst(built, calls, built.model(*cases.dynamic_rows().inputs(calls))))


def threads(built: Built) -> Rows:
    function, batches = built.model, [_with_rows(m) for m in _DYNAMIC_ROWS]
    with ThreadPoolExecutor(_THREADS) as pool:
        results = pool.map(lambda calls: function(*cases.dynamic_rows().inputs(calls)), batches)
        errors = [_worst(built, calls, got) for calls, got in zip(batches, results, strict=True)]
    yield f"{_THREADS} at once", judged(max(errors))


def device_tensors(built: Built) -> Rows:
    function, calls = built.model, _with_rows(17)
    inputs = cases.dynamic_rows().inputs(calls)
    results = function(*map(function.to_device, inputs))
    yield "from `to_device`", judged(_worst(built, calls, [result.to_host() for result in results]))
    if not built.shares_the_gpu_with_torch:
        yield "PyTorch's", NOT_RUN
        return
    sources = [moved(tensor) for tensor in inputs]
    targets = [moved(tensor) for tensor in cases.dynamic_rows().inputs([call.with_rows(17, 2) for call in calls])]
    ballast = torch.empty(2, 1 << 28, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(8):
            ballast[0].copy_(ballast[1])  # so that the inputs are written only after the call has begun
        for target, source in zip(targets, sources, strict=True):
            target.view(torch.uint8).copy_(source.view(torch.uint8))
        yield "PyTorch's, on a busy stream", judged(_worst(built, calls, function(*targets)))


def layer(built: Built) -> Rows:
    for x, expected, limit in built.expected():
        yield f"M = {len(x)}", judged(distance(built.model(x), expected) / limit)


def attention(built: Built, case: Attention) -> Rows:
    inputs = case.draw()
    yield built.kernels, judged(attention_error(case, inputs)(built.model(*inputs)))


def attention_error(case: Attention, inputs: Sequence[Tensor]) -> Callable[[Tensor], float]:
    """Of a result's first and last head, against float64, as a share of the limit."""
    expected = case.run(*(tensor[:, [0, -1]].double() for tensor in inputs))
    return lambda got: distance(got.cpu()[:, [0, -1]], expected) / _ATTENTION_ERROR


def checkpoint(built: Built) -> Rows:
    """The scheduler computes only what its cache lacks, so each longer text is one decoded token."""
    llm, (ids, columns, expected, limit) = built.model, built.expected()
    yield "a prompt's logits", judged(distance(llm(ids[:1])[0][:, columns], expected[0]) / limit)
    for count in 1, 2:
        ends = range(ids.shape[1] - _STEPS, ids.shape[1] + 1)
        steps = [torch.from_numpy(llm._decoder.next_logits(list(ids[:count, :end].numpy()))) for end in ends]
        error = distance(torch.stack(steps, 1)[..., columns], expected[:count, -len(ends) :])
        yield f"decoded logits, {count} at once", judged(error / limit)
    texts = llm.generate(ids[:, :1], max_new_tokens=_STEPS, eos_token_id=[])
    logits = llm(texts[:, :-1])
    shortfall = logits.amax(-1) - logits.gather(-1, texts[:, 1:, None])[..., 0]
    yield "greedy tokens", judged(float(shortfall.max() / logits.std()) / limit / 4)  # a near tie may go either way


def accumulator(built: Built, lengths: Sequence[int]) -> Rows:
    """Terms of one sign are the worst case, as the accumulator truncates. They may exceed the stated figure."""
    module = cases.long_sums(lengths)
    positive = [replace(call, a=_magnitudes(call.a), b=_magnitudes(call.b)) for call in module.calls]
    for signs, calls in ("mixed", module.calls), ("positive", positive):
        for call, stated, got in zip(calls, built.sum_errors, built.model(*module.inputs(calls)), strict=True):
            exact = call.product().exact(1.0)  # its slack is then the terms' magnitudes
            eager = attempted("F.scaled_mm", on_gpu(call).run) if built.shares_the_gpu_with_torch else None
            ours, theirs = (
                NOT_RUN if result is None else _power(((result.cpu() - exact.value).abs() / exact.slack).max().item())
                for result in (got, eager)
            )
            yield call.k, "yes" if call.fast_accum else "no", signs, _power(stated) if stated else NOT_RUN, ours, theirs


def _magnitudes(elements: Tensor) -> Tensor:
    return (elements.view(torch.uint8) & 0x7F).view(elements.dtype)


def _power(share: float) -> str:
    return f"2^{math.log2(share):.1f}" if share else "0"

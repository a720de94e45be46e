"""The checks of results. Each takes a compiled model of the bundle, and yields rows of the report."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from common import NOT_RUN, Expected, eager_on_gpu, judged, load, shape, torch_shares_the_gpu
from support.calls import Call, Matmuls
from support.gpu import cases
from support.gpu.transfers import moved
from workloads import DYNAMIC_ROWS, long_sums

Rows = Iterator[Sequence[object]]
_THREADS = 4
_LOGITS_ERROR = 1e-3  # of their norm, as on a CPU


def recipe(model: dict, index: int) -> Rows:
    module = one_recipe(index)
    (call,), (got,) = module.calls, load(model)(*module.inputs())
    expected = Expected(call, model["sum_errors"][0])
    yield shape(call), model["kernels"][0], judged(expected.error(got))


def one_recipe(index: int) -> Matmuls:
    every = cases.every_recipe()
    return Matmuls([every.calls[index]], every.layers[index].constant)


def _with_rows(m: int) -> list[Call]:
    return [call.with_rows(m) for call in cases.dynamic_rows().calls]


def _worst(model: dict, calls: Sequence[Call], results: Sequence[torch.Tensor]) -> float:
    each = zip(calls, model["sum_errors"], results, strict=True)
    return max(Expected(call, sum_error).error(got) for call, sum_error, got in each)


def dynamic_rows(model: dict) -> Rows:
    function = load(model)
    for m in DYNAMIC_ROWS:
        calls = _with_rows(m)
        yield f"M = {m}", judged(_worst(model, calls, function(*cases.dynamic_rows().inputs(calls))))


def threads(model: dict) -> Rows:
    function, batches = load(model), [_with_rows(m) for m in DYNAMIC_ROWS]
    with ThreadPoolExecutor(_THREADS) as pool:
        results = pool.map(lambda calls: function(*cases.dynamic_rows().inputs(calls)), batches)
        errors = [_worst(model, calls, got) for calls, got in zip(batches, results, strict=True)]
    yield f"{_THREADS} at once", judged(max(errors))


def device_tensors(model: dict) -> Rows:
    function, calls = load(model), _with_rows(17)
    inputs = cases.dynamic_rows().inputs(calls)
    results = function(*map(function.to_device, inputs))
    yield "from `to_device`", judged(_worst(model, calls, [result.to_host() for result in results]))
    if not torch_shares_the_gpu(model):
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
        yield "PyTorch's, on a busy stream", judged(_worst(model, calls, function(*targets)))


def checkpoint(model: dict) -> Rows:
    stored = torch.load(Path(__file__).with_name("logits.pt"))
    logits, wanted = load(model)(stored["input_ids"]).double(), stored["logits"].double()
    error = ((logits - wanted).norm() / wanted.norm()).item()
    yield "logits, against the quantising tool's", judged(error / _LOGITS_ERROR)


def accumulator(model: dict, lengths: list[int]) -> Rows:
    """Terms of one sign are the worst case, as the accumulator truncates. They may exceed the stated figure."""
    module, function = long_sums(lengths), load(model)
    positive = [replace(call, a=_magnitudes(call.a), b=_magnitudes(call.b)) for call in module.calls]
    for signs, calls in ("mixed", module.calls), ("positive", positive):
        for call, stated, got in zip(calls, model["sum_errors"], function(*module.inputs(calls)), strict=True):
            exact, eager = call.product().exact(1.0), eager_on_gpu(call)  # its slack is then the terms' magnitudes
            ours, theirs = (
                NOT_RUN if result is None else _power(((result.cpu() - exact.value).abs() / exact.slack).max().item())
                for result in (got, eager and eager())
            )
            yield call.k, "yes" if call.fast_accum else "no", signs, _power(stated) if stated else NOT_RUN, ours, theirs


def _magnitudes(elements: torch.Tensor) -> torch.Tensor:
    return (elements.view(torch.uint8) & 0x7F).view(elements.dtype)


def _power(share: float) -> str:
    return f"2^{math.log2(share):.1f}" if share else "0"

"""Runs an unpacked bundle's models on the GPU, and writes the report. The exit status is 1 if a result is wrong."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from support.calls import Call
from support.gpu.cases import every_recipe
from workloads import REPEATS, Repeated, Workload

import scaledmm
from scaledmm import runtime
from scaledmm.reference.product import Exact
from scaledmm.targets import drivers

HERE = Path(__file__).parent
CHECKED_ROWS = 64  # of a large result, evenly spaced
NOT_RUN = "-"
METHOD = f"""
Errors are shares of the documented bound, so above 1 is wrong. A time is the difference between the best times for
{REPEATS[1]} calls and for {REPEATS[0]}, per call, each call on its own copy of the operands. A speed is the peer's
time over ours. `{NOT_RUN}` marks what PyTorch does not run here. Compiled models use each kernel's first tile."""


def load(model: dict) -> Callable:
    return runtime.Model(runtime.open_executable(HERE / model["folder"]))


def sampled(call: Call, sum_error: float) -> tuple[slice, Exact]:
    """Some rows of the exact result, with the wider bound of a kernel that states one."""
    rows, product = slice(None, None, len(call.a) // CHECKED_ROWS | 1), call.product()
    scales = product.a.scales
    return rows, replace(product, a=replace(product.a, elements=call.a[rows], scales=scales[rows])).exact(sum_error)


def eager_on_gpu(call: Call) -> Callable[[], torch.Tensor] | None:
    """The call on new copies of its tensors. None if PyTorch has no kernel for it here."""
    if not torch.cuda.is_available():
        return None

    def scales(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [x.t().contiguous().t().cuda() if "128" in call.recipe else x.cuda() for x in tensors]

    try:
        moved = replace(call, a=call.a.cuda(), b=call.b.cuda(), scale_a=scales(call.scale_a))
        moved = replace(moved, scale_b=scales(call.scale_b), bias=None if call.bias is None else call.bias.cuda())
        moved.run()
    except (RuntimeError, ValueError, TypeError) as error:
        print(f"eager does not run {call}: {str(error).splitlines()[0]}", file=sys.stderr)
        return None
    return moved.run


def best_seconds(function: Callable[[], object], wait: Callable[[], None] = lambda: None) -> float:
    times, deadline = [], time.perf_counter() + 0.3
    while len(times) < 4 or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        wait()
        times.append(time.perf_counter() - start)
    return min(times)


def per_repeat(seconds: Sequence[float]) -> float:
    return (seconds[1] - seconds[0]) / (REPEATS[1] - REPEATS[0])


def torch_seconds(functions: Sequence[Callable[[], object]]) -> float:
    wait = torch.cuda.synchronize
    return per_repeat([best_seconds(lambda n=count: [run() for run in functions[:n]], wait) for count in REPEATS])


def unquantised_seconds(workload: Workload) -> float | None:
    if not torch.cuda.is_available():
        return None
    a = torch.randn(workload.m, workload.size, dtype=torch.bfloat16, device="cuda")
    weights = [torch.randn(workload.size, workload.size, dtype=a.dtype, device="cuda") for _ in range(REPEATS[1])]
    return torch_seconds([lambda b=b: torch.mm(a, b.t()) for b in weights])


class Report:
    def __init__(self, path: Path) -> None:
        self.file, self.wrong = path.open("w"), 0

    def write(self, text: str) -> None:
        """At once, so that a crash loses nothing."""
        for file in sys.stdout, self.file:
            print(text, file=file, flush=True)

    def table(self, title: str, header: Sequence[str], rows: Iterator[Sequence[object]]) -> None:
        self.write(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
        for row in rows:
            self.write(f"| {' | '.join(map(str, row))} |")

    def errors(self, got: torch.Tensor, eager: torch.Tensor | None, rows: slice, exact: Exact) -> tuple[str, str]:
        """From the reference and from eager, in bounds. Eager has an error of its own, so only the first counts."""
        got = got.cpu()[rows]
        error = exact.errors(got).max().item()
        self.wrong += error > 1
        apart = None if eager is None else (got.double() - eager.cpu()[rows].double()).abs() / exact.bound
        return f"{error:.2f}{' WRONG' * (error > 1)}", NOT_RUN if apart is None else f"{apart.nan_to_num(0).max():.2f}"

    def recipes(self, models: list[dict]) -> Iterator[Sequence[object]]:
        module = every_recipe()
        inputs = [tensor.cuda() if torch.cuda.is_available() else tensor for tensor in module.inputs()]
        for model in models:
            results = load(model)(*inputs)
            for call, got, kernel, bound in zip(
                module.calls, results, model["kernels"], model["sum_errors"], strict=True
            ):
                eager, shape = eager_on_gpu(call), f"{len(call.a)} x {len(call.b)} x {call.k}"
                yield call.recipe, shape, kernel, *self.errors(got, eager and eager(), *sampled(call, bound))

    def timings(self, workload: Workload, variants: list[dict]) -> Iterator[Sequence[object]]:
        call, first = workload.draw(), variants[0]["models"][0]
        for_eager = workload.draw(None) if torch.version.cuda and torch.cuda.is_available() else call
        eager = eager_on_gpu(for_eager)
        eager_seconds = eager and torch_seconds([eager_on_gpu(for_eager) for _ in range(REPEATS[1])])
        peers, expected = (eager_seconds, unquantised_seconds(workload)), sampled(call, first["sum_errors"][0])
        inputs = list(map(load(first).to_device, Repeated(call, REPEATS[1]).inputs()))
        for variant in variants:
            calls = [
                partial(load(model), *inputs[: len(inputs) * count // REPEATS[1]])
                for model, count in zip(variant["models"], REPEATS, strict=True)
            ]
            errors = self.errors(calls[0]()[0].to_host(), eager and eager(), *expected)
            seconds = per_repeat(list(map(best_seconds, calls)))
            ratios = [f"{peer / seconds:.2f}" if peer else NOT_RUN for peer in peers]
            yield workload, first["kernels"][0], variant["tile"], *errors, f"{seconds * 1e6:.1f}", *ratios


def main(path: str) -> int:
    plan, report = json.loads((HERE / "plan.json").read_text()), Report(Path(path))
    backend = plan["target"].partition(":")[0]
    device = (
        drivers.first_device(backend, "the check needs a GPU") if backend in drivers.BACKENDS else "the first device"
    )
    report.write(f"# scaledmm {scaledmm.__version__} for {plan['target']}, on {device}, with torch {torch.__version__}")
    report.write(METHOD)
    errors = ["error", "from eager"]
    report.table("Every recipe", ["recipe", "M x N x K", "kernel", *errors], report.recipes(plan["recipes"]))
    header = ["call", "kernel", "tile", *errors, "us", "speed to eager", "speed to bfloat16 `torch.mm`"]
    rows = (row for timed in plan["timed"] for row in report.timings(Workload(**timed["workload"]), timed["variants"]))
    report.table("Timings", header, rows)
    report.write(f"\n{report.wrong} results are wrong." if report.wrong else "\nEvery result is within its bound.")
    return int(report.wrong > 0)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1]))
    except scaledmm.DeviceError as error:
        sys.exit(f"error: {error}")

"""What loading and calling a model costs, apart from its arithmetic."""

import functools
import os
import time
from pathlib import Path

import torch
import torch.nn.functional as F

import scaledmm

FP8, ROW = torch.float8_e4m3fn, F.ScalingType.RowWise


class Layers(torch.nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        for index in range(count):
            codes = torch.randint(0, 127, (width, width), dtype=torch.uint8)
            self.register_buffer(f"weight_{index}", codes.view(FP8))

    def forward(self, a: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        ones = torch.ones(1, a.shape[1])
        first, *rest = (F.scaled_mm(a, weight.t(), scale, ROW, ones, ROW) for weight in self.buffers())
        return sum(rest, first)


def inputs(width: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.ones(1, width).to(FP8), torch.ones(1, 1)


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def call_costs(bench, folder, threads):
    model, tensors = scaledmm.load(folder, threads), inputs(16)
    arrays = tensors[0].view(torch.uint8).numpy(), tensors[1].numpy()
    ms = bench.race(dict(enumerate(functools.partial(model, *given) for given in (tensors, arrays))), threads or 2)
    cells = [f"{1e3 * each:.0f} us" for each in ms.values()]
    before = resident_megabytes()
    for _ in range(0 if bench.prepare else 100_000):
        model(*tensors)
    return [*cells, f"{max(0, resident_megabytes() - before):.1f} MB"]


def load_costs(folder, threads):
    before, start = resident_megabytes(), time.perf_counter()
    model = scaledmm.load(folder, threads)
    cells = [f"{(time.perf_counter() - start) * 1e3:.0f} ms", f"{resident_megabytes() - before:.1f} MB"]
    model(*inputs(8192))
    return cells


def costs(bench):
    """A call's fixed cost, and a load's."""
    rows = [
        "A call of a 1 x 16 x 16 FP8 matmul, torch tensors",
        "The same, NumPy arrays",
        "Growth of memory over 100,000 calls",
        "Loading 1.07 GB of weights",
        "Memory that the load takes",
    ]
    small = bench.compiled("small matmul", lambda: scaledmm.compile(Layers(1, 16), inputs(16)))
    large = bench.compiled("large matmuls", lambda: scaledmm.compile(Layers(16, 8192), inputs(8192)))
    columns = [call_costs(bench, small, threads) + load_costs(large, threads) for threads in (1, None)]
    yield ["", "`threads=1`", "all cores"]
    yield from zip(rows, *columns, strict=True)

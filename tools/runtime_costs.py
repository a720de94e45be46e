"""Prints what loading and calling a model costs, apart from its arithmetic: the table of docs/deployment.md."""

import functools
import os
import tempfile
import time
import timeit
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


def call_costs(folder: str, threads: int | None) -> list[str]:
    model, tensors = scaledmm.load(folder, threads), inputs(16)
    arrays = tensors[0].view(torch.uint8).numpy(), tensors[1].numpy()
    cells = []
    for given in tensors, arrays:
        rounds = timeit.repeat(functools.partial(model, *given), number=100, repeat=200)
        cells.append(f"{min(rounds) / 100 * 1e6:.0f} us")
    before = resident_megabytes()
    for _ in range(100_000):
        model(*tensors)
    return [*cells, f"{max(0, resident_megabytes() - before):.1f} MB"]


def load_costs(folder: str, threads: int | None) -> list[str]:
    before, start = resident_megabytes(), time.perf_counter()
    model = scaledmm.load(folder, threads)
    cells = [f"{(time.perf_counter() - start) * 1e3:.0f} ms", f"{resident_megabytes() - before:.1f} MB"]
    model(*inputs(8192))
    return cells


def main() -> None:
    rows = [
        "A call of a 1 x 16 x 16 FP8 matmul, torch tensors (best round of 100)",
        "The same, NumPy arrays",
        "Growth of memory over 100,000 calls",
        "Loading 1.07 GB of weights",
        "Memory that the load takes",
    ]
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        scaledmm.compile(Layers(1, 16), inputs(16)).save(small)
        scaledmm.compile(Layers(16, 8192), inputs(8192)).save(large)
        columns = [call_costs(small, threads) + load_costs(large, threads) for threads in (1, None)]
    print("| | `threads=1` | all cores |\n|---|---|---|")
    for row in zip(rows, *columns, strict=True):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()

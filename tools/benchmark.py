"""Times the tuned CPU kernels through the public call, and prints the tables of docs/performance.md.

    python tools/benchmark.py [PART...] [--target T] [--chart FILE.svg]

The peers are timed if onnx, onnxruntime and llama-cpp-python are installed. The chart needs matplotlib.
"""

import argparse
import functools
import itertools
import math
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path

import benchmark_peers
import numpy as np
import torch

import scaledmm

sys.path.append(str(Path(__file__).parents[1] / "test"))
from support import torchao_models
from support.calls import Matmuls, draw

Call = Callable[[], object]
NAMES = {
    "mxfp4": "MXFP4",
    "nvfp4_two_level": "NVFP4",
    "tensorwise": "FP8 tensor-wise",
    "rowwise": "FP8 row-wise",
    "mxfp8": "MXFP8",
    "1x128_128x128": "FP8 blocks of 128",
}
LINEARS = {"mxfp4": "mxfp4", "nvfp4_two_level": "nvfp4", "rowwise": "fp8_per_row", "mxfp8": "mxfp8"}
SIDE, SHAPES = 4096, ((576, 1536), (2880, 2880), (4096, 14336))
COLD_BYTES = 128 << 20  # of weights between two uses of one: four times the L3 of a Zen core
ROUNDS = 7


def race(
    entrants: Mapping[Hashable, Sequence[Call]], rounds: int = ROUNDS, clock: Callable[[], float] = time.thread_time
) -> dict[Hashable, float]:
    """Milliseconds: the best round's median call. Entrants take turns, so that a noisy spell hits them all."""
    best = defaultdict(lambda: math.inf)
    for _, (name, calls) in itertools.product(range(rounds), entrants.items()):
        times = []
        for call in calls:
            start = clock()
            call()
            times.append(clock() - start)
        best[name] = min(best[name], 1e3 * statistics.median(times))
    return best


class Subject:
    """A compiled program, in enough copies that their weights push each other out of the cache."""

    def __init__(
        self, program: torch.export.ExportedProgram | Path, inputs: Callable[[int], tuple], target: str
    ) -> None:
        self.inputs, self.folder, start = inputs, tempfile.TemporaryDirectory(), time.perf_counter()
        model = scaledmm.compile(program, target=target, threads=1)
        self.compile_seconds, self.first = time.perf_counter() - start, Path(self.folder.name, "0")
        model.save(self.first)
        self.nbytes = (self.first / "weights.safetensors").stat().st_size
        paths = [Path(self.folder.name, str(index)) for index in range(math.ceil(COLD_BYTES / self.nbytes))]
        for path in paths[1:]:
            model.save(path)
        self.models = [scaledmm.load(path, threads=1) for path in paths]
        words = (self.nbytes // 4,)
        self.reads = [
            np.asarray(np.memmap(path / "weights.safetensors", np.int32, "r", shape=words)).max for path in paths
        ]

    def calls(self, m: int) -> list[Call]:
        """With many rows, where the weight comes from makes no difference."""
        inputs = self.inputs(m)
        return [functools.partial(model, *inputs) for model in self.models[: None if m <= 32 else 1]]


class SharingA(Matmuls):
    """Layers with one input and one result between them, as a call costs more for each tensor."""

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        first, *rest = (layer(*inputs) for layer in self.layers)
        return torch.cat([first, *rest]) if rest else first


def matmuls(recipe: str, n: int, k: int, target: str, layers: int = 1) -> Subject:
    module = SharingA([draw(recipe, 2, n, k, seed=seed) for seed in range(layers)])

    def inputs(m: int) -> tuple[torch.Tensor, ...]:
        return Matmuls([module.calls[0].with_rows(m)]).inputs()

    example = inputs(261)
    rows = tuple({0: torch.export.Dim.DYNAMIC} if tensor.numel() > 1 else None for tensor in example)
    return Subject(torch.export.export(module, example, dynamic_shapes=(rows,)), inputs, target)


def linear(recipe: str, target: str) -> Subject:
    inputs = functools.partial(torchao_models.activations, width=SIDE)
    layer = torch.nn.Sequential(torch.nn.Linear(SIDE, SIDE, bias=False, dtype=torch.bfloat16))
    torchao_models.quantise(layer, LINEARS[recipe], inputs(8))
    program = torch.export.export(layer, (inputs(32),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    with tempfile.TemporaryDirectory() as folder:
        scaledmm.save_program(program, Path(folder, "linear.pt2"), module=layer)
        return Subject(Path(folder, "linear.pt2"), lambda m: (inputs(m),), target)


def torch_mm(m: int, n: int, k: int) -> dict[torch.dtype, list[Call]]:
    def calls(dtype: torch.dtype) -> list[Call]:
        a, b = torch.randn(m, k, dtype=dtype), torch.randn(n, k, dtype=dtype)
        copies = math.ceil(COLD_BYTES / b.nbytes) if m <= 32 else 1
        return [functools.partial(torch.mm, a, b.clone().t()) for _ in range(copies)]

    return {dtype: calls(dtype) for dtype in (torch.float32, torch.bfloat16)}


def fastest_torch(m: int, n: int, k: int) -> list[Call]:
    entrants = torch_mm(m, n, k)
    times = race(entrants, rounds=2)
    return entrants[min(times, key=times.get)]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def cell(value: object) -> str:
        return f"{value:.{2 if value < 10 else 1}f}" if isinstance(value, float) else str(value)

    print()
    for row in itertools.chain([header, ["---", *["---:"] * (len(header) - 1)]], rows):
        print("|", " | ".join(map(cell, row)), "|", flush=True)


def recipes(options: argparse.Namespace) -> None:
    wide = fastest_torch(256, SIDE, SIDE)

    def row(recipe: str) -> list[object]:
        subject = matmuls(recipe, SIDE, SIDE, options.target)
        ms = race({"read": subject.reads, 1: subject.calls(1), 256: subject.calls(256), "mm": wide}, 15)
        return [NAMES[recipe], ms[1], ms[1] / ms["read"], ms[256], ms["mm"] / ms[256]]

    table(["Recipe", "M = 1, ms", "Time / reading the weight", "M = 256, ms", "Speed / `torch.mm`"], map(row, NAMES))


def threads(options: argparse.Namespace) -> None:
    """By the wall clock, so it needs two idle cores."""

    def row(recipe: str) -> list[object]:
        subject = matmuls(recipe, SIDE, SIDE, options.target)
        both = functools.partial(scaledmm.load(subject.first, threads=2), *subject.inputs(256))
        ms = race({1: subject.calls(256), 2: [both]}, 15, time.perf_counter)
        return [NAMES[recipe], ms[1] / ms[2], subject.compile_seconds]

    table(["Recipe", "Speed of two threads / one, M = 256", "Compile, s"], map(row, LINEARS))


def peers(options: argparse.Namespace) -> None:
    rows, copies = (1, 16, 256), math.ceil(COLD_BYTES / (SIDE * SIDE // 2))
    subjects = {f"scaledmm {NAMES[recipe]} linear": linear(recipe, options.target) for recipe in LINEARS}
    others = {name: [make(SIDE, SIDE) for _ in range(copies)] for name, make in benchmark_peers.installed().items()}
    columns = []
    for m in rows:
        entrants = {name: subject.calls(m) for name, subject in subjects.items()}
        entrants |= {name: [peer(m) for peer in each[: None if m <= 32 else 1]] for name, each in others.items()}
        wide = {
            f"`torch.mm` {str(dtype).removeprefix('torch.')}": calls for dtype, calls in torch_mm(m, SIDE, SIDE).items()
        }
        columns.append(race(entrants | wide))
    table(["ms", *(f"M = {m}" for m in rows)], ([name, *(ms[name] for ms in columns)] for name in columns[0]))
    if options.chart:
        chart(options.chart, dict(zip(rows, columns, strict=True)))


def quantisers(options: argparse.Namespace) -> None:
    def row(recipe: str) -> list[object]:
        pair = linear(recipe, options.target), matmuls(recipe, SIDE, SIDE, options.target)
        times = [race({subject: subject.calls(m) for subject in pair}, 15) for m in (1, 16, 256)]
        return [NAMES[recipe], *(ms[pair[0]] / ms[pair[1]] for ms in times)]

    table(["Time of the linear / its matmul", "M = 1", "M = 16", "M = 256"], map(row, LINEARS))


def batches(options: argparse.Namespace) -> None:
    rows = [2**power for power in range(10)]

    def row(recipe: str) -> list[object]:
        subject = matmuls(recipe, SIDE, SIDE, options.target)
        ms = race({m: subject.calls(m) for m in rows})
        return [NAMES[recipe], *(round(1e3 * ms[m] / m) for m in rows)]

    table(["Microseconds a row at M =", *map(str, rows)], map(row, LINEARS))


def shapes(options: argparse.Namespace) -> None:
    def cell(recipe: str, n: int, k: int) -> str:
        layers = math.ceil(SIDE * SIDE / 2 / (n * k))  # several small layers in one call, to set its overhead aside
        subject = matmuls(recipe, n, k, options.target, layers)
        ms = race({"read": subject.reads, 1: subject.calls(1), 256: subject.calls(256), "mm": wide(256, n, k)})
        return f"{ms[1] / ms['read']:.2f}, {layers * ms['mm'] / ms[256]:.2f}"

    wide = functools.cache(fastest_torch)
    rows = ([NAMES[recipe], *(cell(recipe, n, k) for n, k in SHAPES)] for recipe in LINEARS)
    table(["N x K =", *(f"{n} x {k}" for n, k in SHAPES)], rows)


def chart(path: Path, columns: Mapping[int, Mapping[str, float]]) -> None:
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(10, 3), layout="constrained")
    for axes, (m, ms) in zip(figure.subplots(1, len(columns), sharey=True), columns.items(), strict=True):
        colours = ["#1f6feb" if name.startswith("scaledmm") else "#8b949e" for name in ms]
        bars = axes.barh([name.replace("`", "") for name in ms], list(ms.values()), color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=2)
        axes.set(title=f"M = {m}", xlabel="ms", xlim=(0, 1.2 * max(ms.values())), ylim=(len(ms) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "scaledmm"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parts = {part.__name__: part for part in (recipes, peers, quantisers, batches, shapes, threads)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", metavar="PART", nargs="*", help=f"{', '.join(parts)} (default: all)")
    parser.add_argument("--target", default="cpu", help="a CPU target that this host can run")
    parser.add_argument("--chart", metavar="FILE", type=Path, help="where `peers` draws its table")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    torch.set_num_threads(1)
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()

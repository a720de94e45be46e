"""One matmul's tuned CPU kernels, through the public call, with a dynamic M."""

import functools
import math
import shutil
import tempfile
from pathlib import Path

import torch
from harness import reading
from matmuls import peers
from support import torchao_models
from support.calls import Matmuls, draw

import scaledmm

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


def add_options(parser):
    parser.add_argument("--target", default="cpu", help="a CPU target that this host can run")
    parser.add_argument("--chart", metavar="FILE", type=Path, help="where `linears` draws its table, with matplotlib")


class Subject:
    """A compiled program, in enough copies that their weights push each other out of the cache."""

    def __init__(self, bench, name, compile, inputs):
        self.inputs, self.scratch = inputs, tempfile.TemporaryDirectory()
        self.folder = bench.compiled(f"{name} {bench.target}", compile)
        copies = range(math.ceil(COLD_BYTES / (self.folder / "weights.safetensors").stat().st_size))
        paths = [shutil.copytree(self.folder, Path(self.scratch.name, str(index))) for index in copies]
        self.models = [scaledmm.load(path, threads=1) for path in paths]
        self.reads = [reading(path / "weights.safetensors") for path in paths]

    def calls(self, m):
        """With many rows, where the weight comes from makes no difference."""
        inputs = self.inputs(m)
        return [functools.partial(model, *inputs) for model in self.models[: None if m <= 32 else 1]]


class SharingA(Matmuls):
    """Layers with one input and one result between them, as a call costs more for each tensor."""

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        first, *rest = (layer(*inputs) for layer in self.layers)
        return torch.cat([first, *rest]) if rest else first


def matmuls(bench, recipe, n=SIDE, k=SIDE, layers=1):
    def inputs(m):
        return Matmuls([draw(recipe, 2, 128, k).with_rows(m)]).inputs()

    def compile():
        module, example = SharingA([draw(recipe, 2, n, k, seed=seed) for seed in range(layers)]), inputs(261)
        rows = tuple({0: torch.export.Dim.DYNAMIC} if tensor.numel() > 1 else None for tensor in example)
        return scaledmm.compile(torch.export.export(module, example, dynamic_shapes=(rows,)), target=bench.target)

    return Subject(bench, f"matmul {recipe} {n} {k}", compile, inputs)


def linear(bench, recipe):
    inputs = functools.partial(torchao_models.activations, width=SIDE)

    def compile():
        layer = torch.nn.Sequential(torch.nn.Linear(SIDE, SIDE, bias=False, dtype=torch.bfloat16))
        torchao_models.quantise(layer, LINEARS[recipe], inputs(8))
        program = torch.export.export(layer, (inputs(32),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        with tempfile.TemporaryDirectory() as folder:
            scaledmm.save_program(program, Path(folder, "linear.pt2"), module=layer)
            return scaledmm.compile(Path(folder, "linear.pt2"), target=bench.target)

    return Subject(bench, f"linear {recipe}", compile, lambda m: (inputs(m),))


def torch_mm(m, n=SIDE, k=SIDE):
    def calls(dtype):
        a, b = torch.randn(m, k, dtype=dtype), torch.randn(n, k, dtype=dtype)
        copies = math.ceil(COLD_BYTES / b.nbytes) if m <= 32 else 1
        return [functools.partial(torch.mm, a, b.clone().t()) for _ in range(copies)]

    return {f"`torch.mm` {name}": calls(getattr(torch, name)) for name in ("float32", "bfloat16")}


def fastest_torch(bench, m, n=SIDE, k=SIDE):
    """One small call tells the faster type."""
    times = bench.race(torch_mm(64, 256, 256))
    return torch_mm(m, n, k)[min(times, key=times.get)]


def recipes(bench):
    """The matmul alone, at N = K = 4096, beside reading its weight and beside torch.mm."""
    wide = fastest_torch(bench, 256)
    yield ["Recipe", "M = 1, ms", "Time / reading the weight", "M = 256, ms", "Speed / `torch.mm`"]
    for recipe, name in NAMES.items():
        subject = matmuls(bench, recipe)
        ms = bench.race({"read": subject.reads, 1: subject.calls(1), 256: subject.calls(256), "mm": wide})
        yield [name, ms[1], ms[1] / ms["read"], ms[256], ms["mm"] / ms[256]]


def shapes(bench):
    """The two ratios of `recipes`, for other weights."""

    def ratios(recipe, n, k):
        layers = math.ceil(SIDE * SIDE / 2 / (n * k))  # several small layers in one call, to set its overhead aside
        subject = matmuls(bench, recipe, n, k, layers)
        ms = bench.race({"read": subject.reads, 1: subject.calls(1), 256: subject.calls(256), "mm": wide[n, k]})
        return ms[1] / ms["read"], layers * ms["mm"] / ms[256]

    wide = {(n, k): fastest_torch(bench, 256, n, k) for n, k in SHAPES}
    yield ["N x K =", *(f"{n} x {k}" for n, k in SHAPES)]
    for recipe in LINEARS:
        yield [NAMES[recipe], *(ratios(recipe, n, k) for n, k in SHAPES)]


def threads(bench):
    """The gain of a second thread."""
    yield ["Recipe", "Speed of two threads / one, M = 256"]
    for recipe in LINEARS:
        subject = matmuls(bench, recipe)
        both = functools.partial(scaledmm.load(subject.folder, threads=2), *subject.inputs(256))
        ms = bench.race({1: subject.calls(256), 2: both}, threads=2)
        yield [NAMES[recipe], ms[1] / ms[2]]


def linears(bench):
    """Whole linears, beside onnxruntime and llama-cpp-python if they are installed."""
    rows, copies = (1, 16, 256), math.ceil(COLD_BYTES / (SIDE * SIDE // 2))
    subjects = {f"scaledmm {NAMES[recipe]} linear": linear(bench, recipe) for recipe in LINEARS}
    others = {name: [make(SIDE, SIDE) for _ in range(copies)] for name, make in peers.installed().items()}
    columns = {}
    for m in rows:
        entrants = {name: subject.calls(m) for name, subject in subjects.items()}
        entrants |= {name: [peer(m) for peer in each[: None if m <= 32 else 1]] for name, each in others.items()}
        columns[m] = bench.race(entrants | torch_mm(m))
    yield ["ms", *(f"M = {m}" for m in rows)]
    yield from ([name, *(ms[name] for ms in columns.values())] for name in columns[1])
    if bench.chart and not bench.prepare:
        chart(bench.chart, columns)


def quantisers(bench):
    """What quantising the input costs."""
    yield ["Time of the linear / its matmul", "M = 1", "M = 16", "M = 256"]
    for recipe in LINEARS:
        pair = linear(bench, recipe), matmuls(bench, recipe)
        times = [bench.race({subject: subject.calls(m) for subject in pair}) for m in (1, 16, 256)]
        yield [NAMES[recipe], *(ms[pair[0]] / ms[pair[1]] for ms in times)]


def batches(bench):
    """The time of a row at each M."""
    rows = [2**power for power in range(10)]
    yield ["Microseconds a row at M =", *rows]
    for recipe in LINEARS:
        subject = matmuls(bench, recipe)
        ms = bench.race({m: subject.calls(m) for m in rows})
        yield [NAMES[recipe], *(round(1e3 * ms[m] / m) for m in rows)]


def chart(path, columns):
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

"""Times the CPU's grouped kernel and a step of FP8 training, each beside its peers.

python tools/grouped_benchmark.py [experts] [training]
"""

import copy
import functools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from benchmark import race

import scaledmm
from scaledmm.importer.custom_ops.quantisers import quantise
from scaledmm.runtime import Model

sys.path.append(str(Path(__file__).parents[1] / "test"))
from support.experts import Experts, ends_of

LAYERS = ((32, 2880, 2880, 4), (128, 768, 2048, 8))  # experts, N, K, and how many a token goes to
FORMATS = {
    "MXFP4": ("mxfp4", "torchao.mxfp4_rceil", F.ScalingType.BlockWise1x32),
    "NVFP4": ("nvfp4", "torchao.nvfp4_one_level", F.ScalingType.BlockWise1x16),
    "FP8 row-wise": ("fp8_row", "torchao.fp8_row", F.ScalingType.RowWise),
}
TOKENS, ROUNDS = 512, 3


class OneExpert(torch.nn.Module):
    def __init__(self, experts: Experts, recipe: F.ScalingType) -> None:
        super().__init__()
        self.rule, self.recipe, scales = experts.rule, recipe, experts.scales[0]
        self.register_buffer("weight", experts.weight[0])
        self.register_buffer("scales", scales.T if recipe == F.ScalingType.RowWise else scales)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        elements, scales = quantise(x, self.rule, None)
        return F.scaled_mm(elements, self.weight.t(), scales, self.recipe, self.scales, self.recipe)


def compiled(module: torch.nn.Module, *inputs: torch.Tensor) -> Model:
    shapes = ({0: torch.export.Dim("rows")}, None)[: len(inputs)]
    return scaledmm.compile(torch.export.export(module, inputs, dynamic_shapes=shapes), threads=1)


def each_alone(model: Model, parts: list[torch.Tensor]) -> None:
    for part in parts:
        model(part)


def routed(groups: int, chosen: int) -> list[int]:
    """How many rows each expert gets, if tokens choose at random."""
    return torch.rand(TOKENS, groups).topk(chosen).indices.flatten().bincount(minlength=groups).tolist()


def pytorch_time(x: torch.Tensor, sizes: list[int], n: int) -> float:
    """In its faster type, which one small call tells: bfloat16 is very slow on a CPU that lacks it."""

    def call(dtype: torch.dtype, sizes: list[int]) -> list[functools.partial]:
        weight = torch.ones(len(sizes), n, x.shape[1], dtype=dtype)
        return [functools.partial(F.grouped_mm, x[: sum(sizes)].to(dtype), weight.mT, offs=ends_of(sizes))]

    trial = race({dtype: call(dtype, sizes[:1]) for dtype in (torch.float32, torch.bfloat16)}, 2)
    return race({0: call(min(trial, key=trial.get), sizes)}, ROUNDS)[0]


def one_token(model: Model, folder: Path, groups: int, x: torch.Tensor) -> dict:
    """Each call goes to other experts, so that their weights come from memory."""
    chosen, stored = len(x), np.memmap(folder / "weights.safetensors", np.uint8, "r")
    share = len(stored) // (4 * groups)
    words = np.asarray(stored[: 4 * groups * share]).view(np.int32).reshape(-1, chosen, share)
    routings = [
        ends_of([int(first <= g < first + chosen) for g in range(groups)]) for first in range(0, groups, chosen)
    ]
    return race({"one": [functools.partial(model, x, ends) for ends in routings], "read": [each.max for each in words]})


def experts() -> None:
    print(
        "| Experts | Format | 1 token, ms | Time / reading its experts | 512 tokens, ms | Time / each alone |", end=" "
    )
    print("Speed / PyTorch | Gain of two threads | With a busy expert |")
    print("|---|---|---:|---:|---:|---:|---:|---:|---:|")
    for groups, n, k, chosen in LAYERS:
        x, sizes = torch.randn(TOKENS * chosen, k).bfloat16(), routed(groups, chosen)
        busy = [len(x) - sum(size // 2 for size in sizes[1:]), *(size // 2 for size in sizes[1:])]
        pytorch = pytorch_time(x, sizes, n)
        for name, (format, rule, recipe) in FORMATS.items():
            layer = Experts(format, groups, n, k, rule)
            alone = compiled(OneExpert(layer, recipe), x)
            with tempfile.TemporaryDirectory() as scratch:
                compiled(layer, x, ends_of(sizes)).save(folder := Path(scratch, "model"))
                models = {threads: scaledmm.load(folder, threads=threads) for threads in (1, 2)}
                few = one_token(models[1], folder, groups, x[:chosen])
                calls = {
                    (threads, case): [functools.partial(model, x, ends_of(rows))]
                    for threads, model in models.items()
                    for case, rows in enumerate((sizes, busy))
                }
                many = race(
                    {"ours": calls[1, 0], "alone": [functools.partial(each_alone, alone, x.split(sizes))]}, ROUNDS
                )
                wall = race(calls, ROUNDS, time.perf_counter)
            ours, gains = many["ours"], [wall[1, case] / wall[2, case] for case in (0, 1)]
            figures = few["one"], few["one"] / few["read"], ours, ours / many["alone"], pytorch / ours, *gains
            print(f"| {groups} of {n} x {k} | {name} |", *(f"{figure:.2f} |" for figure in figures), flush=True)


def training() -> None:
    from torchao.float8 import convert_to_float8_training

    eager = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1024))
    ours, x = (
        torch.compile(convert_to_float8_training(copy.deepcopy(eager)), backend="scaledmm"),
        torch.randn(TOKENS, 1024),
    )

    def step(model: torch.nn.Module, optimiser: torch.optim.Optimizer) -> None:
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()

    models = {"eager float32": eager, "FP8": ours}
    times = race(
        {name: [functools.partial(step, m, torch.optim.SGD(m.parameters(), 0.01))] for name, m in models.items()}
    )
    print(", ".join(f"{name}: {time:.0f} ms a step" for name, time in times.items()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for part in (experts, training):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()

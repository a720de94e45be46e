"""The CPU's grouped kernel, and a step of FP8 training."""

import copy
import functools

import numpy as np
import torch
import torch.nn.functional as F
from support.experts import Experts, ends_of

import scaledmm
from scaledmm.importer.custom_ops.quantisers import quantise
from scaledmm.runtime import Model

LAYERS = ((32, 2880, 2880, 4), (128, 768, 2048, 8))  # experts, N, K, and how many a token goes to
FORMATS = {
    "MXFP4": ("mxfp4", "torchao.mxfp4_rceil", F.ScalingType.BlockWise1x32),
    "NVFP4": ("nvfp4", "torchao.nvfp4_one_level", F.ScalingType.BlockWise1x16),
    "FP8 row-wise": ("fp8_row", "torchao.fp8_row", F.ScalingType.RowWise),
}
TOKENS = 512


class OneExpert(torch.nn.Module):
    def __init__(self, experts: Experts, recipe: F.ScalingType) -> None:
        super().__init__()
        self.rule, self.recipe, scales = experts.rule, recipe, experts.scales[0]
        self.register_buffer("weight", experts.weight[0])
        self.register_buffer("scales", scales.T if recipe == F.ScalingType.RowWise else scales)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        elements, scales = quantise(x, self.rule, None)
        return F.scaled_mm(elements, self.weight.t(), scales, self.recipe, self.scales, self.recipe)


def compiled(make, *inputs):
    shapes = ({0: torch.export.Dim("rows")}, None)[: len(inputs)]
    return scaledmm.compile(torch.export.export(make(), inputs, dynamic_shapes=shapes), threads=1)


def each_alone(model: Model, parts: list[torch.Tensor]) -> None:
    for part in parts:
        model(part)


def routed(groups: int, chosen: int) -> list[int]:
    """How many rows each expert gets, if tokens choose at random."""
    return torch.rand(TOKENS, groups).topk(chosen).indices.flatten().bincount(minlength=groups).tolist()


def pytorch_time(bench, x, sizes, n):
    """In its faster type, which one small call tells: bfloat16 is very slow on a CPU that lacks it."""

    def call(dtype: torch.dtype, sizes: list[int]) -> list[functools.partial]:
        weight = torch.ones(len(sizes), n, x.shape[1], dtype=dtype)
        return [functools.partial(F.grouped_mm, x[: sum(sizes)].to(dtype), weight.mT, offs=ends_of(sizes))]

    trial = bench.race({dtype: call(dtype, sizes[:1]) for dtype in (torch.float32, torch.bfloat16)})
    return bench.race({0: call(min(trial, key=trial.get), sizes)})[0]


def one_token(bench, model, folder, groups, x):
    """Each call goes to other experts, so that their weights come from memory."""
    chosen, stored = len(x), np.memmap(folder / "weights.safetensors", np.uint8, "r")
    share = len(stored) // (4 * groups)
    words = np.asarray(stored[: 4 * groups * share]).view(np.int32).reshape(-1, chosen, share)
    routings = [
        ends_of([int(first <= g < first + chosen) for g in range(groups)]) for first in range(0, groups, chosen)
    ]
    return bench.race(
        {"one": [functools.partial(model, x, ends) for ends in routings], "read": [each.max for each in words]}
    )


def experts(bench):
    """One token beside reading its experts, and many beside each expert alone and beside PyTorch."""
    few, many = (
        ["1 token, ms", "Time / reading its experts"],
        ["512 tokens, ms", "Time / each alone", "Speed / PyTorch"],
    )
    yield ["Experts", "Format", *few, *many, "Gain of two threads", "With a busy expert"]
    torch.manual_seed(0)
    for groups, n, k, chosen in LAYERS:
        x, sizes = torch.randn(TOKENS * chosen, k).bfloat16(), routed(groups, chosen)
        pytorch = pytorch_time(bench, x, sizes, n)
        for name in FORMATS:
            yield [f"{groups} of {n} x {k}", name, *_figures(bench, name, n, x, sizes, pytorch)]


def _figures(bench, name, n, x, sizes, pytorch):
    (format, rule, recipe), groups, k = FORMATS[name], len(sizes), x.shape[1]
    busy = [len(x) - sum(size // 2 for size in sizes[1:]), *(size // 2 for size in sizes[1:])]
    layer = functools.cache(lambda: Experts(format, groups, n, k, rule))
    alone = bench.loaded(f"one expert {name} {n}", lambda: compiled(lambda: OneExpert(layer(), recipe), x))
    folder = bench.compiled(f"experts {name} {n}", lambda: compiled(layer, x, ends_of(sizes)))
    models = {threads: scaledmm.load(folder, threads=threads) for threads in (1, 2)}
    few = one_token(bench, models[1], folder, groups, x[: len(x) // TOKENS])
    calls = {
        (threads, case): functools.partial(model, x, ends_of(rows))
        for threads, model in models.items()
        for case, rows in enumerate((sizes, busy))
    }
    many = bench.race({"ours": calls[1, 0], "alone": functools.partial(each_alone, alone, x.split(sizes))})
    wall = bench.race(calls, threads=2)
    ours, gains = many["ours"], [wall[1, case] / wall[2, case] for case in (0, 1)]
    return few["one"], few["one"] / few["read"], ours, ours / many["alone"], pytorch / ours, *gains


def training(bench):
    """A step of torchao's FP8 training through torch.compile, beside eager float32."""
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

    steps = [functools.partial(step, model, torch.optim.SGD(model.parameters(), 0.01)) for model in (eager, ours)]
    torch.set_num_threads(1)
    steps[1]()  # compiles
    ms = bench.race(dict(enumerate(steps)))
    yield ["A step on one thread", "Time / eager float32"]
    yield [f"A 1024-wide MLP in FP8, {TOKENS} tokens", ms[1] / ms[0]]

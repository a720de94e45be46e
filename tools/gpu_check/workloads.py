"""The calls that the GPU check times. Both steps draw them from the same seed, so the bundle holds no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from support.calls import FP4, RECIPES, Call, Matmuls, draw

# A kernel's time is the difference between modules that run it this often, which cancels the cost of a call.
REPEATS = (1, 9)


@dataclass(frozen=True)
class Workload:
    recipe: str
    m: int
    size: int
    fast_accum: bool = False

    def draw(self, swizzle: int | None = 0) -> Call:
        """Plain scales are what a compiled weight has. None gives the same values in the layout of CUDA's eager."""
        return replace(draw(self.recipe, self.m, self.size, self.size, swizzle=swizzle), fast_accum=self.fast_accum)

    def __str__(self) -> str:
        return f"{self.recipe}{', fast accumulation' * self.fast_accum}, {self.m} x {self.size} x {self.size}"


def workloads(recipes: Sequence[str], size: int) -> list[Workload]:
    rows = {recipe: (1, 16, size) if RECIPES[recipe].element == FP4 else (16, size) for recipe in recipes}
    found = [Workload(recipe, m, size) for recipe in recipes for m in rows[recipe]]
    return found + [Workload("rowwise", size, size, fast_accum=True)] * ("rowwise" in recipes)


class Repeated(Matmuls):
    """Makes a call on several copies of its tensors, so that none is in the GPU's cache, and returns one result."""

    def __init__(self, call: Call, count: int) -> None:
        super().__init__([call] * count, constant="")

    def inputs(self) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.view(tensor.shape) for tensor in super().inputs())  # export would merge equal objects

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        results = super().forward(*inputs)
        return results[0], sum(result[:1, :1].float() for result in results)

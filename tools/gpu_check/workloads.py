"""The calls that the GPU check makes. Both steps draw them from the same seed, so the bundle holds no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from support.calls import FP4, RECIPES, Call, Matmuls, draw

DYNAMIC_ROWS = (1, 17, 64, 65, 131)  # on both sides of the switch between the kernels for few rows and for many
SUM_LENGTHS = (128, 1024, 8192)


@dataclass(frozen=True)
class Workload:
    recipe: str
    m: int
    size: int
    fast_accum: bool = False

    def draw(self, values: str = "normal") -> Call:
        """With plain scales, as a compiled weight has."""
        call = draw(self.recipe, self.m, self.size, self.size, swizzle=0, values=values)
        return replace(call, fast_accum=self.fast_accum)

    @property
    def is_tuned(self) -> bool:
        """The table has a row for few rows and one for many. Its tiles must suit a sum with promotion."""
        return self.m > 1 and not self.fast_accum

    def __str__(self) -> str:
        return f"{self.recipe}{', fast accumulation' * self.fast_accum}, {self.m} x {self.size} x {self.size}"


def workloads(recipes: Sequence[str], size: int) -> list[Workload]:
    rows = {recipe: (1, 16, size) if RECIPES[recipe].element == FP4 else (16, size) for recipe in recipes}
    found = [Workload(recipe, m, size) for recipe in recipes for m in rows[recipe]]
    return found + [Workload("rowwise", size, size, fast_accum=True)] * ("rowwise" in recipes)


def long_sums(lengths: Sequence[int]) -> Matmuls:
    """FP8 sums that reach a float32 result unrounded, so that all their error is the accumulator's."""
    calls = [draw("rowwise", 128, 64, k, result=torch.float32) for k in lengths]
    return Matmuls([replace(call, fast_accum=fast) for call in calls for fast in (False, True)], constant="")

"""Seeded scaled matmul calls of any recipe, for the GPU check and for the tests."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from scaledmm.reference.contract import read_v2
from scaledmm.reference.product import Product

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8 = (E4M3, E5M2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
_MOST_ROWS = 1021  # that differ in a huge operand, which would take seconds to draw; no tile divides this number


@dataclass(frozen=True)
class Recipe:
    a: tuple[int, ...]
    b: tuple[int, ...]
    element: torch.dtype = E4M3
    swizzles: tuple[int, ...] = (0,)  # the first is the default


RECIPES = {
    "tensorwise": Recipe((0,), (0,)),
    "rowwise": Recipe((1,), (1,)),
    "1x128_1x128": Recipe((4,), (4,)),
    "1x128_128x128": Recipe((4,), (5,)),
    "128x128_1x128": Recipe((5,), (4,)),
    "mxfp8": Recipe((3,), (3,), E4M3, (1, 0, 2, 3)),
    "mxfp4": Recipe((3,), (3,), FP4, (1, 0, 2, 3)),
    "nvfp4": Recipe((2,), (2,), FP4, (1, 0)),
    "nvfp4_two_level": Recipe((2, 0), (2, 0), FP4, (1, 0)),
}

# For each swizzle: the multiples that rows and columns are padded to, and the offset of (r, c) among R x C entries.
_LAYOUTS: dict[int, tuple[int, int, Callable[..., Tensor]]] = {
    1: (128, 4, lambda r, c, R, C: (r // 128 * (C // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4),
    2: (32, 8, lambda r, c, R, C: (r // 32 * C // 8 + c // 8) * 256 + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2 + r // 16 % 2),  # noqa: E501
    3: (4, 4, lambda r, c, R, C: c // 4 * R * 4 + r * 4 + c % 4),
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Call:
    """The tensors of one call. `dataclasses.replace` plants others."""

    recipe: str
    a: Tensor  # [M, stored K]
    b: Tensor  # [N, stored K], as a layer keeps it; the op gets `b.t()`
    scale_a: list[Tensor]
    scale_b: list[Tensor]
    swizzle: int = 0
    bias: Tensor | None = None
    result: torch.dtype = torch.bfloat16
    fast_accum: bool = False

    @property
    def k(self) -> int:
        return self.a.shape[1] * (2 if self.a.dtype == FP4 else 1)

    def __repr__(self) -> str:
        types = f"{self.a.dtype} x {self.b.dtype} -> {self.result}, bias {getattr(self.bias, 'dtype', None)}"
        return f"<{self.recipe} M={len(self.a)} N={len(self.b)} K={self.k}, swizzle {self.swizzle}, {types}>"

    def with_rows(self, m: int, seed: int = 1, values: str = "normal") -> Call:
        """The same B and bias, with a new A of `m` rows."""
        rng = np.random.default_rng([seed, m])
        a = _elements(rng, m, self.k, self.a.dtype, values)
        return replace(self, a=a, scale_a=_scales(rng, RECIPES[self.recipe].a, m, self.k, self.swizzle, values))

    def aten_arguments(self) -> tuple[Any, ...]:
        """The arguments of `aten._scaled_mm_v2`."""
        recipe = RECIPES[self.recipe]
        swizzles = [self.swizzle, 0][: len(recipe.a)]
        sides = (self.scale_a, list(recipe.a), swizzles, self.scale_b, list(recipe.b), swizzles)
        return self.a, self.b.t(), *sides, self.bias, self.result, [], self.fast_accum

    def functional_arguments(self) -> tuple[Any, ...]:
        """The arguments of `F.scaled_mm` and `scaledmm.reference.scaled_mm`."""
        a, b, scale_a, recipe_a, swizzles, scale_b, recipe_b, _, *rest = self.aten_arguments()
        recipe_a, recipe_b = ([_SCALING_TYPES[number] for number in recipe] for recipe in (recipe_a, recipe_b))
        swizzles = [_SWIZZLE_TYPES[number] for number in swizzles]
        return a, b, scale_a, recipe_a, scale_b, recipe_b, swizzles, swizzles, *rest

    def legacy_arguments(self) -> tuple[Any, ...]:
        """The arguments of `torch._scaled_mm`, which has one level of scales and takes swizzle 1 for granted."""
        (scale_a,), (scale_b,), recipe = self.scale_a, self.scale_b, RECIPES[self.recipe]
        blocks = math.ceil(self.k / 128)
        scale_a = scale_a[:blocks].t() if recipe.a == (5,) else scale_a
        scale_b = scale_b[:blocks] if recipe.b == (5,) else scale_b.t() if recipe.b == (4,) else scale_b
        return self.a, self.b.t(), scale_a, scale_b, self.bias, None, self.result, self.fast_accum

    def run(self, form: str = "functional") -> Any:
        """Makes the call in PyTorch, as `F.scaled_mm` ("functional"), the v2 op ("aten") or the v1 op ("legacy")."""
        if form == "legacy":
            return torch._scaled_mm(*self.legacy_arguments())
        if form == "aten":
            return torch.ops.aten._scaled_mm_v2(*self.aten_arguments())
        return F.scaled_mm(*self.functional_arguments())

    def product(self) -> Product:
        """Has `.result()`, the reference's result, and `.exact()` with `.value`, `.bound` and `.errors(got)`."""
        return read_v2(*self.aten_arguments())


_SCALING_TYPES = [F.ScalingType(number) for number in range(6)]
_SWIZZLE_TYPES = [F.SwizzleType(number) for number in range(4)]


def draw(
    recipe: str,
    m: int,
    n: int,
    k: int,
    *,
    a: torch.dtype | None = None,
    b: torch.dtype | None = None,
    swizzle: int | None = None,
    bias: torch.dtype | None = None,
    result: torch.dtype = torch.bfloat16,
    values: str = "normal",
    seed: int = 0,
) -> Call:
    """A call of one of RECIPES, whose scales all differ and whose padding is NaN. K counts values, not bytes.

    `a`, `b`, `bias` and `result` are dtypes. `values` is "normal" (results of a size that every type holds),
    "finite" (any finite code), "special" (normal, with NaNs and infinities among the elements and scales of a few
    rows, if there are three or more), "spoiled" (with those in every row) or "zero" (quick, if only shapes matter).
    """
    row, rng = RECIPES[recipe], np.random.default_rng([seed, m, n, k])
    swizzle = row.swizzles[0] if swizzle is None else swizzle
    of_a, of_b = _elements(rng, m, k, a or row.element, values), _elements(rng, n, k, b or a or row.element, values)
    scale_a, scale_b = _scales(rng, row.a, m, k, swizzle, values), _scales(rng, row.b, n, k, swizzle, values)
    if recipe == "rowwise":
        scale_b = [scale_b[0].reshape(1, n)]
    added = None if bias is None else torch.from_numpy(rng.normal(0, 4, n)).to(bias)
    return Call(recipe, of_a, of_b, scale_a, scale_b, swizzle, added, result)


def swizzled(scales: Tensor, swizzle: int) -> Tensor:
    """A [rows, columns] matrix of one-byte scales in that layout, padded with NaN."""
    if swizzle == 0:
        return scales
    row_multiple, column_multiple, offset = _LAYOUTS[swizzle]
    rows, columns = scales.shape
    padded = rows + -rows % row_multiple, columns + -columns % column_multiple
    stored = torch.full((math.prod(padded),), 0xFF, dtype=torch.uint8)
    stored[offset(torch.arange(rows)[:, None], torch.arange(columns), *padded)] = scales.view(torch.uint8)
    return stored.view(scales.dtype)


def _elements(rng: Generator, rows: int, k: int, dtype: torch.dtype, values: str) -> Tensor:
    if values == "zero":
        return torch.zeros(rows, k // (2 if dtype == FP4 else 1), dtype=torch.uint8).view(dtype)
    if rows > _MOST_ROWS and k > _MOST_ROWS:
        few = _elements(rng, _MOST_ROWS, k, dtype, values)
        return few.view(torch.uint8)[torch.arange(rows) % _MOST_ROWS].view(dtype)
    if dtype == FP4:
        assert k % 2 == 0, "two FP4 values share a byte"
        return torch.tensor(rng.integers(0, 256, (rows, k // 2)), dtype=torch.uint8).view(FP4)
    if values == "finite":
        return _codes(rng, dtype, (rows, k), finite=True)
    drawn = torch.tensor(rng.normal(size=(rows, k)) * 2.0 ** rng.integers(-3, 3, (rows, k))).to(dtype)
    return _spoiled(rng, drawn, values)


def _codes(rng: Generator, dtype: torch.dtype, shape: int | tuple[int, int], finite: bool) -> Tensor:
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes[codes.view(dtype).float().isfinite() == finite]
    return codes[torch.tensor(rng.integers(0, len(codes), shape))].view(dtype)


def _spoiled(rng: Generator, tensor: Tensor, values: str) -> Tensor:
    """Some rows get a code that is no finite number. Of a few rows, elements and scales spoil the same one."""
    rows, columns = tensor.shape
    if values in ("special", "spoiled") and tensor.numel() and tensor.element_size() == 1:
        few = np.arange(rows)[2:][-1:]
        chosen = np.arange(rows) if values == "spoiled" else rng.choice(rows, rows // 16, False) if rows >= 16 else few
        codes = _codes(rng, tensor.dtype, len(chosen), finite=False)
        tensor.view(torch.uint8)[chosen, rng.integers(0, columns, len(chosen))] = codes.view(torch.uint8)
    return tensor


def _scales(rng: Generator, recipe: tuple[int, ...], rows: int, k: int, swizzle: int, values: str) -> list[Tensor]:
    def drawn(*shape: int) -> Tensor:
        return torch.tensor(2.0 ** rng.uniform(-2, 2, shape) / max(k, 1) ** 0.25, dtype=torch.float32)

    def one_byte(block: int, dtype: torch.dtype) -> Tensor:
        scales = drawn(rows, math.ceil(k / block)).to(dtype)
        return swizzled(_spoiled(rng, scales, values), swizzle)

    blocks = math.ceil(k / 128)
    first = {
        0: lambda: drawn(1),
        1: lambda: drawn(rows, 1),
        2: lambda: one_byte(16, E4M3),
        3: lambda: one_byte(32, E8M0),
        4: lambda: drawn(rows, blocks),
        5: lambda: F.pad(drawn(blocks, math.ceil(rows / 128)), (0, 0, 0, -blocks % 4), value=math.nan),
    }[recipe[0]]()
    return [first, *(torch.tensor([rng.uniform(0.3, 0.9)], dtype=torch.float32) for _ in recipe[1:])]

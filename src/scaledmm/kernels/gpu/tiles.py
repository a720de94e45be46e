"""How Triton's kernel divides a matmul among blocks of threads."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from scaledmm.kernels.gpu.plan import GpuPlan
from scaledmm.targets.gpu import Gpu

_RESERVED_KIB = 16  # shared memory for scales and barriers


@dataclass(frozen=True)
class Tile:
    """X is A, and Y is B. With few rows they swap, so that B fills the unit's long side and A needs little padding."""

    x: int
    y: int
    k_bytes: int
    warps: int
    stages: int  # tiles along K that are in flight at once

    def __str__(self) -> str:
        return f"tiles of {self.x} x {self.y} x {self.k_bytes} bytes, {self.warps} warps, {self.stages} stages"


_FEW_ROWS = {
    "cuda": (Tile(64, 16, 256, 4, 4), Tile(64, 16, 128, 4, 6), Tile(128, 16, 256, 4, 4), Tile(128, 16, 128, 4, 6)),
    "rocm": (Tile(64, 16, 256, 4, 2), Tile(64, 16, 128, 4, 3), Tile(128, 16, 128, 4, 2)),
}
_MANY_ROWS = {
    "cuda": (Tile(128, 256, 128, 8, 4), Tile(128, 128, 128, 8, 4), Tile(128, 128, 128, 8, 3), Tile(64, 128, 128, 4, 4)),
    "rocm": (Tile(128, 128, 128, 8, 2), Tile(128, 128, 128, 8, 3), Tile(128, 64, 128, 4, 2)),
}


def chosen(plan: GpuPlan, gpu: Gpu, few_rows: bool) -> Tile:
    tiles = choices(plan, gpu, few_rows)
    return tiles[min(plan.tile, len(tiles) - 1)]


def choices(plan: GpuPlan, gpu: Gpu, few_rows: bool) -> list[Tile]:
    """The tiles that suit this matmul and GPU. The first is used, and the GPU check in tools/ times the others."""
    assert plan.unit is not None
    tiles = [tile for tile in (_FEW_ROWS if few_rows else _MANY_ROWS)[gpu.backend] if tile.x >= plan.unit.min_rows]
    even = plan.matmul.n is not None and plan.matmul.n % 256 == 0
    if plan.sums_blocks or plan.unit.scale or not plan.matmul.fast_accum or not even:
        # A second accumulator, the scales, or stores of single elements take registers that the widest tile needs.
        tiles = [tile for tile in tiles if tile.y <= 128]
    if plan.sums_blocks:
        # Each thread also holds a scale for each of its columns.
        tiles = [replace(tiles[0], y=min(tiles[0].y, 64)), *tiles]
    return list(dict.fromkeys(_fitted(tile, plan, gpu) for tile in tiles))


def _fitted(tile: Tile, plan: GpuPlan, gpu: Gpu) -> Tile:
    whole = plan.block if plan.sums_blocks and plan.block else plan.padded_k
    k_bytes = math.gcd(tile.k_bytes, whole // plan.matmul.a.element.per_byte)
    room = (gpu.shared_kib - _RESERVED_KIB) * 1024 // ((tile.x + tile.y) * k_bytes)
    return Tile(tile.x, tile.y, k_bytes, tile.warps, min(tile.stages, max(room, 2)))

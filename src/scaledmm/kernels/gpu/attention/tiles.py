"""The tiles of the attention kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from scaledmm.formats.dtypes import F32, DType
from scaledmm.kernels.gpu import triton
from scaledmm.kernels.kernel import NoKernel
from scaledmm.targets.gpu import Gpu


@dataclass(frozen=True)
class AttentionTile:
    queries: int
    keys: int
    warps: int
    stages: int
    specialised: bool = False  # whether some warps only load, while others multiply


# For many queries, by the start of the architecture's name. On AMD, a wave with fewer than 32 queries would pass its
# weights through shared memory.
_LARGE: dict[str, list[tuple[Any, ...]]] = {
    "sm_90": [(128, 128, 4, 2, True), (128, 64, 8, 3)],
    "sm_10": [(128, 128, 4, 2, True), (128, 64, 8, 3, True), (128, 64, 8, 3)],
    "sm_": [(128, 32, 8, 3)],
    "gfx950": [(256, 32, 8, 2)],
    "gfx9": [(128, 32, 4, 2)],
    "gfx": [],
}


def refusal(gpu: Gpu, dtype: DType, head_dim: int) -> NoKernel | None:
    if missing := triton.refusal(gpu):
        return missing
    if dtype != F32 and not any(unit.elements == (dtype,) for unit in gpu.units):
        return NoKernel(f"the matrix units flush the subnormals of {dtype.name}")
    # Waves of 32 lanes on AMD have too few registers for wide heads, and gfx11 holds each operand twice.
    narrow = gpu.arch.startswith("gfx1")
    largest = 64 if narrow and dtype == F32 else 128 if gpu.arch.startswith("gfx11") else 256
    return NoKernel(f"a head has more than {largest} values") if head_dim > largest else None


def takes_tma(gpu: Gpu, dtype: DType, stored: DType, *widths: int) -> bool:
    """TMA needs rows of whole 16 bytes."""
    return gpu.has_tma and dtype != F32 and all(width * stored.value_bits % 128 == 0 for width in widths)


def name(tma: bool) -> str:
    return "running softmax by Triton" + " with TMA" * tma


def choices(gpu: Gpu, dtype: DType, head_dim: int, queries: int | None, may_specialise: bool) -> list[AttentionTile]:
    """Each needs fewer registers than the last. float32 gets no matrix unit."""
    if dtype == F32:
        return [AttentionTile(16, 16, warps, 1) for warps in ((8,) if head_dim > 64 else (4, 8))]
    values = 8192 if gpu.backend == "cuda" else 2048 if gpu.arch.startswith("gfx11") else 4096  # in a tile of keys
    keys, stages = min(values >> (head_dim - 1).bit_length(), 64), 3 if gpu.backend == "cuda" else 2
    rows = 16 if queries == 1 else 64 if head_dim <= 128 else 32
    tiles = [(rows, keys, 4, stages), (rows, max(keys // 2, 16), 4, stages), (rows, 16, 4, 1), (16, 16, 4, 1)]
    if head_dim <= 128 and (queries is None or queries > rows):
        large = next(found for start, found in _LARGE.items() if gpu.arch.startswith(start))
        tiles = [tile for tile in large if may_specialise or len(tile) == 4] + tiles
    return [AttentionTile(*tile) for tile in dict.fromkeys(tiles)]

"""The tiles of the attention kernels."""

from __future__ import annotations

from dataclasses import dataclass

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


def refusal(gpu: Gpu, dtype: DType, head_dim: int) -> NoKernel | None:
    if missing := triton.refusal(gpu):
        return missing
    if dtype != F32 and not any(unit.elements == (dtype,) for unit in gpu.units):
        return NoKernel(f"the matrix units flush the subnormals of {dtype.name}")
    # Waves of 32 lanes on AMD have too few registers for wide heads, and gfx11 holds each operand twice.
    narrow = gpu.arch.startswith("gfx1")
    largest = 64 if narrow and dtype == F32 else 128 if gpu.arch.startswith("gfx11") else 256
    return NoKernel(f"a head has more than {largest} values") if head_dim > largest else None


def choices(gpu: Gpu, dtype: DType, head_dim: int, few_queries: bool) -> list[AttentionTile]:
    """Each needs fewer registers than the last. float32 gets no matrix unit."""
    if dtype == F32:
        return [AttentionTile(16, 16, warps, 1) for warps in ((8,) if head_dim > 64 else (4, 8))]
    values = 8192 if gpu.backend == "cuda" else 2048 if gpu.arch.startswith("gfx11") else 4096  # in a tile of keys
    keys, stages = min(values >> (head_dim - 1).bit_length(), 64), 1 + (gpu.backend == "cuda")
    queries = 16 if few_queries else 64 if head_dim <= 128 else 32
    smaller = (queries, max(keys // 2, 16), 4, stages), (queries, 16, 4, 1), (16, 16, 4, 1)
    return [AttentionTile(*tile) for tile in dict.fromkeys([(queries, keys, 4, stages), *smaller])]

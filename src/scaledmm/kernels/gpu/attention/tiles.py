"""The tiles of the attention kernels."""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.core.dtypes import F32, DType
from scaledmm.kernels.gpu import triton
from scaledmm.kernels.kernel import NoKernel
from scaledmm.targets.gpu import Gpu

LARGEST_HEAD = 256


@dataclass(frozen=True)
class AttentionTile:
    queries: int
    keys: int
    warps: int
    stages: int


def refusal(gpu: Gpu, dtype: DType, head_dim: int) -> NoKernel | None:
    if not triton.is_installed():
        return NoKernel(f"it needs Triton: install scaledmm[{gpu.backend}]")
    if dtype != F32 and not any(unit.elements == (dtype,) for unit in gpu.units):
        return NoKernel(f"the matrix units flush the subnormals of {dtype.name}")
    return NoKernel(f"a head has more than {LARGEST_HEAD} values") if head_dim > LARGEST_HEAD else None


def chosen(gpu: Gpu, dtype: DType, head_dim: int, few_queries: bool) -> AttentionTile:
    """The largest that leave registers and shared memory to spare. float32 gets no matrix unit."""
    stages = 2 if gpu.backend == "cuda" else 1
    if dtype == F32:
        return AttentionTile(16, 16, 8 if head_dim > 64 else 4, 1)
    keys = 64 if head_dim <= 64 or (gpu.backend == "cuda" and head_dim <= 128) else 32 if head_dim <= 128 else 16
    return AttentionTile(16 if few_queries else 64 if head_dim <= 128 else 32, keys, 4, stages)

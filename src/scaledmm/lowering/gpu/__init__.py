"""Kernels for the matrix units of CUDA and ROCm GPUs."""

from __future__ import annotations

from scaledmm.description import Matmul
from scaledmm.lowering.gpu.device import configure
from scaledmm.lowering.kernel import Kernel, NoKernel
from scaledmm.targets import Target

__all__ = ["configure", "select"]


def select(matmul: Matmul, target: Target) -> Kernel | NoKernel:
    return NoKernel(f"{target.name} runs the portable lowering")

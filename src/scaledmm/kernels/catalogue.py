"""The kernels and the TOSA of each op in the registry."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from scaledmm.kernels.cpu import attention as cpu_attention
from scaledmm.kernels.cpu import batched_matmul, convolution, normalisation
from scaledmm.kernels.cpu import cached_attention as cpu_cached_attention
from scaledmm.kernels.cpu import grouped_matmul as cpu_grouped_matmul
from scaledmm.kernels.cpu import matmul as cpu_matmul
from scaledmm.kernels.cpu import recurrences as cpu_recurrences
from scaledmm.kernels.cpu import sparse as cpu_sparse
from scaledmm.kernels.cpu.convolution import channelwise, quantised
from scaledmm.kernels.gpu import attention as gpu_attention
from scaledmm.kernels.gpu import grouped_matmul as gpu_grouped_matmul
from scaledmm.kernels.gpu import matmul as gpu_matmul
from scaledmm.kernels.gpu.attention import cached as gpu_cached_attention
from scaledmm.kernels.kernel import Kernel, NoKernel
from scaledmm.kernels.portable import cached_attention, grouped_matmul, matmul, recurrences, sparse
from scaledmm.kernels.tosa import cached_attention as tosa_cached_attention
from scaledmm.kernels.tosa import grouped, matmuls
from scaledmm.kernels.tosa.functions import CachedTosa, Tosa
from scaledmm.ops import registry

Select = Callable[[Any, Any], Kernel | NoKernel]  # of a description and a target


@dataclass(frozen=True)
class Kernels:
    portable: Callable[[Any], Kernel] | None  # serves every target; None: the table of ops does
    cpu: Select
    gpu: Select | None = None  # for CUDA and ROCm
    tosa: Tosa | None = None  # what the op means; None: it stays a described op in the stage `tosa`
    cached_tosa: CachedTosa | None = None  # what `--emit tosa` writes for an op that keeps a cache

    def tuned(self, backend: str) -> Select | None:
        return {"cpu": self.cpu, "cuda": self.gpu, "rocm": self.gpu}.get(backend)


KERNELS: Mapping[registry.Op, Kernels] = {
    registry.MATMUL: Kernels(matmul.portable_kernel, cpu_matmul.select, gpu_matmul.select, matmuls.TOSA),
    registry.GROUPED_MATMUL: Kernels(
        grouped_matmul.portable_kernel, cpu_grouped_matmul.select, gpu_grouped_matmul.select, grouped.TOSA
    ),
    registry.CACHED_ATTENTION: Kernels(
        cached_attention.portable_kernel,
        cpu_cached_attention.kernel_for,
        gpu_cached_attention.select_kernel,
        cached_tosa=tosa_cached_attention.TOSA,
    ),
    registry.CAUSAL_CONVOLUTION: Kernels(recurrences.convolution_kernel, cpu_recurrences.convolution_kernel),
    registry.DELTA_RULE: Kernels(recurrences.delta_rule_kernel, cpu_recurrences.delta_rule_kernel),
    registry.RECALL: Kernels(sparse.recall_kernel, cpu_sparse.recall_kernel),
    registry.INDEX_SCORES: Kernels(sparse.scores_kernel, cpu_sparse.scores_kernel),
    registry.ATTENTION: Kernels(None, cpu_attention.select, gpu_attention.select),
    registry.CONVOLUTION: Kernels(None, convolution.select),
    registry.QUANTISED_CONVOLUTION: Kernels(None, quantised.select_kernel),
    registry.MAX_POOLING: Kernels(None, channelwise.select_kernel),
    registry.BATCHED_MATMUL: Kernels(None, batched_matmul.select),
    registry.NORMALISATION: Kernels(None, normalisation.kernel_for),
}

"""Which kernel a matmul gets on a target."""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.description import Matmul
from scaledmm.lowering import cpu, gpu, tosa
from scaledmm.lowering.empty import empty_kernel
from scaledmm.lowering.kernel import Kernel, NoKernel
from scaledmm.options import Options


@dataclass(frozen=True)
class Choice:
    kernel: Kernel
    matmul: Matmul  # what the kernel computes: without the quantiser, if that runs on its own
    label: str  # the kernel's name, and why it is not a faster one


def choose(matmul: Matmul, options: Options) -> Choice:
    plain = matmul.without_quantiser()
    if matmul.is_empty:
        return _choice(empty_kernel(plain), plain)
    if options.kernels == "portable":
        return _choice(tosa.portable_kernel(plain), plain)
    select = cpu.select if options.target.backend == "cpu" else gpu.select
    if matmul != plain and isinstance(fused := select(matmul, options.target), Kernel):
        return _choice(fused, matmul)
    kernel = select(plain, options.target)
    if isinstance(kernel, NoKernel):
        return _choice(tosa.portable_kernel(plain), plain, f"no tuned kernel: {kernel.reason}")
    return _choice(kernel, plain, "quantised in a pass of its own" if matmul != plain else "")


def _choice(kernel: Kernel, matmul: Matmul, remark: str = "") -> Choice:
    return Choice(kernel, matmul, f"{kernel.name} ({remark})" if remark else kernel.name)

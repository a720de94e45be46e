"""Which kernel a matmul gets on a target."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from scaledmm.description import Matmul
from scaledmm.ir import dialect
from scaledmm.ir.program import Program, origin
from scaledmm.lowering import cpu, gpu, tosa
from scaledmm.lowering.empty import empty_kernel
from scaledmm.lowering.kernel import Kernel, NoKernel
from scaledmm.options import Options
from scaledmm.recipes import recipe_name


@dataclass(frozen=True)
class Choice:
    kernel: Kernel
    matmul: Matmul  # what the kernel computes: without the quantiser, if that runs on its own
    label: str  # the kernel's name, and why it is not a faster one


def choose(matmul: Matmul, options: Options) -> Choice:
    plain = matmul.without_quantiser()
    if 0 in (matmul.m, matmul.n, matmul.k):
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


def summary(program: Program, options: Options) -> list[dict[str, object]]:
    """A row for each described matmul, which a compiled folder keeps for `inspect`."""
    label = functools.cache(lambda matmul: choose(matmul, options).label)
    rows: list[dict[str, object]] = []
    for operation in program.operations(dialect.MATMUL):
        matmul = dialect.description_of(operation)
        sizes = {"m": matmul.m, "n": matmul.n, "k": matmul.k}
        rows.append({"layer": origin(operation).layer, "recipe": recipe_name(matmul), **sizes, "kernel": label(matmul)})
    return rows


def _choice(kernel: Kernel, matmul: Matmul, remark: str = "") -> Choice:
    return Choice(kernel, matmul, f"{kernel.name} ({remark})" if remark else kernel.name)

"""Which kernel an op gets on a target."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NoReturn

from scaledmm.core.options import Options
from scaledmm.errors import UnsupportedProgramError
from scaledmm.kernels.catalogue import KERNELS
from scaledmm.kernels.kernel import Kernel, NoKernel
from scaledmm.ops import registry
from scaledmm.ops.description import Description

IREES_OWN = "IREE's own"  # the label of an op that the table of ops compiles


@dataclass(frozen=True)
class Choice:
    kernel: Kernel
    computes: Description  # without the quantiser, if that runs on its own
    remark: str = ""  # why the kernel is not a faster one

    @property
    def label(self) -> str:
        return f"{self.kernel.name} ({self.remark})" if self.remark else self.kernel.name

    def summary(self) -> dict[str, Any]:
        return {"kernel": self.label, "sum_error": self.kernel.sum_error}


def choose(description: Description, options: Options) -> Choice:
    if description.piece != description and not description.is_empty:
        choice = choose(description.piece, options)
        return replace(choice, remark="; ".join(filter(None, ["called for each piece of K", choice.remark])))
    kernels, plain = KERNELS[registry.of_description(description)], description.without_quantiser()
    target, portable = options.target, kernels.portable or _left_to_iree
    if description.is_empty or options.kernels == "portable":
        return Choice(portable(plain), plain)
    select = kernels.tuned(target.backend) or (lambda *_: NoKernel(f"{target.name} has only the portable lowering"))
    if description != plain and isinstance(fused := select(description, target), Kernel):
        return Choice(fused, description)
    kernel = select(plain, target)
    if isinstance(kernel, NoKernel):
        return Choice(portable(plain), plain, f"no tuned kernel: {kernel.reason}")
    return Choice(kernel, plain, "quantised in a pass of its own" if description != plain else "")


def as_written(description: Description) -> Choice:
    """For a call of TOSA that no longer means its description. It stays a call, so nothing builds this kernel."""
    return Choice(Kernel("portable", lambda *_: []), description, "its TOSA was edited, and is lowered as written")


def is_tuned(description: Description, options: Options) -> bool:
    """For an op without a portable kernel of its own."""
    return choose(description, options).kernel.name != IREES_OWN


def _left_to_iree(description: Description) -> Kernel:
    def build(*_: object) -> NoReturn:
        name = registry.of_description(description).ir_name
        raise UnsupportedProgramError(
            f"{name} has no kernel for this target; write it as the ATen op that it stands for"
        )

    return Kernel(IREES_OWN, build)

"""The description of many matmuls in one call, such as those of a layer's experts.

Offsets hold the end of each group along one axis. Every group is a matmul of its own, with its own scales: those of
the groups lie end to end in each flat argument. Results past the last offset are zeros.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Final, Literal

from scaledmm.formats.dtypes import I32, DType
from scaledmm.formats.operands import Operand, Quantiser
from scaledmm.ops.description import Argument, Description
from scaledmm.ops.matmul import Matmul, Role

V1, V2, UNSCALED = "aten._scaled_grouped_mm", "aten._scaled_grouped_mm_v2", "aten._grouped_mm"
EXPERTS = "scaledmm.experts"
OFFSETS: Final = "offsets"
GroupedRole = Role | Literal["offsets"]
Cut = Literal["M", "N", "K", "none"]  # the axis of PyTorch's call that its offsets cut


@dataclass(frozen=True)
class GroupedMatmul(Description):
    """A is [M, K], cut along M, and B is [groups, N, K]. A call that is cut along N is that with its operands swapped,
    and a batch is that with equal groups.

    Only a cut along K is another computation. There B is [N, K], and the result is [groups, M, N].
    """

    matmul: Matmul  # with the size of all groups together along the axis that is cut
    groups: int
    cut: Cut = "M"
    checks_offsets: bool = False  # whether bad offsets are an error. Either way, kernels stay within their buffers

    @property
    def a(self) -> Operand:
        return self.matmul.a

    @property
    def result(self) -> DType:
        return self.matmul.result

    @property
    def meaning(self) -> GroupedMatmul:
        return replace(self, matmul=self.matmul.meaning)

    @property
    def each(self) -> Matmul:
        """The matmul of one group."""
        return self.matmul.with_dynamic_k() if self.cut == "K" else replace(self.matmul, m=None)

    @property
    def piece(self) -> Description:
        return self.each.piece if self.cut == "K" else self

    @property
    def arguments(self) -> dict[GroupedRole, Argument]:
        found: dict[GroupedRole, Argument] = {}
        for role, argument in self.each.arguments.items():
            size, *rest = argument.shape
            if role is Role.A or (role is Role.B and self.cut == "K"):
                found[role] = self.matmul.arguments[role]
            elif role is Role.B:
                found[role] = Argument(argument.dtype, (self.groups, size, *rest))
            else:
                found[role] = Argument(argument.dtype, (size and self.groups * size,))
        return found | {OFFSETS: Argument(I32, (self.groups,))}

    def summary(self) -> dict[str, Any]:
        """With the sizes of the call as it was written."""
        m, n = self.matmul.m, self.matmul.n
        sizes = {"N": {"m": n, "n": m}, "none": {"m": m and m // self.groups}}.get(self.cut, {})
        return {"groups": self.groups, "cut": self.cut, **self.matmul.summary(), **sizes}

    @property
    def is_empty(self) -> bool:
        return self.groups == 0 or self.matmul.is_empty

    def with_quantiser(self, quantiser: Quantiser, role: Role = Role.A) -> GroupedMatmul:
        return replace(self, matmul=self.matmul.with_quantiser(quantiser, role))

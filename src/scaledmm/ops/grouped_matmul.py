"""The description of many matmuls in one call, such as those of a layer's experts.

Offsets hold the end of each group along one axis. Every group is a matmul of its own, with its own scales: those of
the groups lie end to end in each flat argument. Results past the last offset are zeros.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Final, Literal

from scaledmm.core.dtypes import I32
from scaledmm.ops.description import Argument, Description
from scaledmm.ops.matmul import Matmul, Role

EXPERTS = "scaledmm.experts"
OFFSETS: Final = "offsets"
GroupedRole = Role | Literal["offsets"]


@dataclass(frozen=True)
class GroupedMatmul(Description):
    """A is [M, K], cut along M, and B is [groups, N, K]."""

    matmul: Matmul  # with the M of all groups together
    groups: int
    checks_offsets: bool = False  # whether bad offsets are an error. Either way, kernels stay within their buffers

    @property
    def each(self) -> Matmul:
        """The matmul of one group."""
        return replace(self.matmul, m=None)

    @property
    def arguments(self) -> dict[GroupedRole, Argument]:
        found: dict[GroupedRole, Argument] = {}
        for role, argument in self.each.arguments.items():
            size, *rest = argument.shape
            if role is Role.A:
                found[role] = self.matmul.arguments[role]
            elif role is Role.B:
                found[role] = Argument(argument.dtype, (self.groups, size, *rest))
            else:
                found[role] = Argument(argument.dtype, (size and self.groups * size,))
        return found | {OFFSETS: Argument(I32, (self.groups,))}

    def summary(self) -> dict[str, Any]:
        return {"groups": self.groups, **self.matmul.summary()}

    @property
    def is_empty(self) -> bool:
        return self.groups == 0 or self.matmul.is_empty

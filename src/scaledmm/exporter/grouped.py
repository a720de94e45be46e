"""The TOSA of a grouped matmul that is cut along M: each group's plain matmul, and a choice between them by row.

TOSA's sizes cannot depend on data, so every group multiplies all the rows. Still no tensor is larger than an operand
or the result. Nor can TOSA slice FP4, so each group's B is an argument of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from scaledmm.exporter import constants
from scaledmm.exporter.notes import argument_note
from scaledmm.ir import tosa
from scaledmm.ir.types import I1, I32, Type, tensor
from scaledmm.ir.values import Value, emit
from scaledmm.kernels.portable.matmul import interface
from scaledmm.ops.grouped_matmul import OFFSETS, GroupedMatmul
from scaledmm.ops.matmul import Role

_ROWS = "rows"


@dataclass(frozen=True)
class OfGroup:
    """An argument that only one group reads."""

    role: Role
    group: int


Key = Role | OfGroup | str


def parameters(grouped: GroupedMatmul, successor: bool) -> dict[Key, Type]:
    plain = interface.parameters(interface.expressible(grouped.matmul), successor)
    found: dict[Key, Type] = {role: type for role, type in plain.items() if role in (Role.A, Role.A_SCALE)}
    own = [role for role in plain if role not in found]
    found |= {OfGroup(role, group): plain[role] for group in range(grouped.groups) for role in own}
    found[OFFSETS] = tensor((1, grouped.groups, 1), I32)
    return found if grouped.matmul.m is not None else found | {_ROWS: tensor((1, None, 1), I32)}


def note(grouped: GroupedMatmul, key: Key, type: Type) -> str:
    if isinstance(key, OfGroup):
        return f"{argument_note(grouped.matmul, key.role, type)}, of group {key.group} alone"
    if isinstance(key, Role):
        text = argument_note(grouped.matmul, key, type)
        return text.replace("unswizzled", "each group's rows unswizzled on their own")
    return "the end of each group" if key == OFFSETS else "the numbers from 0 to M - 1"


def build(grouped: GroupedMatmul, given: Mapping[Key, Value], product: Callable[[dict[Role, Value]], Value]) -> Value:
    """`product` emits the plain matmul."""
    m, result = grouped.matmul.m, None
    rows = given[_ROWS] if m is None else constants.const(np.arange(m, dtype=np.int32), tensor((1, m, 1), I32))
    shared = {role: value for role, value in given.items() if isinstance(role, Role)}
    # From the last group back, so that each row is left with the first group that ends after it.
    for group in reversed(range(grouped.groups)):
        own = {key.role: value for key, value in given.items() if isinstance(key, OfGroup) and key.group == group}
        values = product(shared | own)
        end = emit("tosa.slice", [given[OFFSETS], tosa.shape([0, group, 0]), tosa.shape([1, 1, 1])], _one(I32))
        inside = emit("tosa.greater", [end, rows], rows.type.holding(I1))
        later = tosa.const(0, _one(values.type.element)) if result is None else result
        result = emit("tosa.select", [inside, values, later], values.type)
    assert result is not None
    return result


def _one(element: Type) -> Type:
    return tensor((1, 1, 1), element)

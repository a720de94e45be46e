"""The TOSA of a grouped matmul that is cut along M: each group's plain matmul, and a choice between them by row.

TOSA's sizes cannot depend on data, so every group multiplies all the rows. Still no tensor is larger than an operand
or the result. Nor can TOSA slice FP4, so each group's B is an argument of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from scaledmm.formats.layouts import PLAIN
from scaledmm.ir import tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I1, I32, Type, tensor
from scaledmm.ir.values import Value, as_value, emit, select
from scaledmm.kernels.offsets import sum_over_groups
from scaledmm.kernels.tosa import boundary, interface, matmuls
from scaledmm.kernels.tosa.functions import Tosa
from scaledmm.ops.grouped_matmul import OFFSETS, GroupedMatmul, GroupedRole
from scaledmm.ops.matmul import Role

_ROWS = "rows"
Arguments = Mapping[GroupedRole, Value]


@dataclass(frozen=True)
class OfGroup:
    """An argument that only one group reads."""

    role: Role
    group: int


Key = Role | OfGroup | str


def fault(grouped: GroupedMatmul) -> str | None:
    a = grouped.a
    if (a.scale and not a.scale.block_rows) or (a.quantiser and a.quantiser.calibrated):
        return "each group has a scale or a calibration of its own for all its rows of A, which has no TOSA"
    if grouped.groups == 0:
        return matmuls.EMPTY
    return matmuls.fault(grouped.each if grouped.cut == "K" else grouped.matmul)


def parameters(grouped: GroupedMatmul, successor: bool) -> dict[Key, Type]:
    plain = interface.parameters(grouped.matmul, successor)
    found: dict[Key, Type] = {role: type for role, type in plain.items() if role in (Role.A, Role.A_SCALE)}
    own = [role for role in plain if role not in found]
    found |= {OfGroup(role, group): plain[role] for group in range(grouped.groups) for role in own}
    found[OFFSETS] = tensor((1, grouped.groups, 1), I32)
    return found if grouped.matmul.m is not None else found | {_ROWS: tensor((1, None, 1), I32)}


def build(grouped: GroupedMatmul, given: Mapping[Key, Value], successor: bool) -> Value:
    m, result = grouped.matmul.m, None
    rows = given[_ROWS] if m is None else _numbers(m)
    of_a = {role: value for role, value in given.items() if isinstance(role, Role)}
    plain, shared = matmuls.quantised(grouped.matmul, of_a, successor)
    # From the last group back, so that each row is left with the first group that ends after it.
    for group in reversed(range(grouped.groups)):
        own = {key.role: value for key, value in given.items() if isinstance(key, OfGroup) and key.group == group}
        values = matmuls.build(plain, shared | own, successor)
        end = emit("tosa.slice", [given[OFFSETS], tosa.shape([0, group, 0]), tosa.shape([1, 1, 1])], _one(I32))
        inside = emit("tosa.greater", [end, rows], rows.type.holding(I1))
        later = tosa.const(0, _one(values.type.element)) if result is None else result
        result = emit("tosa.select", [inside, values, later], values.type)
    assert result is not None
    return result


def _one(element: Type) -> Type:
    return tensor((1, 1, 1), element)


def _numbers(count: int) -> Value:
    numbers = np.arange(count, dtype=np.int32).reshape(1, count, 1)
    return emit("tosa.const", [], tensor(numbers.shape, I32), values=mlir.DenseElementsAttr.get(numbers))


def enter(grouped: GroupedMatmul, arguments: Arguments) -> list[Value]:
    """The arguments of the TOSA function, from those of the kernel."""
    matmul, m = grouped.matmul, tensors.dim(arguments[Role.A], 0)
    shared = {Role.A: arguments[Role.A]}
    if Role.A_SCALE in arguments and (scale := matmul.a.scale):
        shared[Role.A_SCALE] = _scales_of_all_rows(grouped, arguments)
        matmul = replace(matmul, a=replace(matmul.a, scale=replace(scale, block_rows=1, layout=PLAIN)))
    found: dict[Key, Value] = {OFFSETS: tensors.reshape(arguments[OFFSETS], [1, grouped.groups, 1])}
    found[_ROWS] = tensors.generate([1, m, 1], I32, lambda _, row, __: row.to(I32))
    for group in range(grouped.groups):
        entered = boundary.enter(matmul, slices(grouped, arguments, as_value(group), {}) | shared)
        for role, value in zip(interface.parameters(matmul), entered, strict=True):
            found.setdefault(role if role in shared else OfGroup(role, group), value)
    return [found[key] for key in parameters(grouped, False)]


def _scales_of_all_rows(grouped: GroupedMatmul, arguments: Arguments) -> Value:
    """A's scales, flat and plain. Each group stores its own in their layout, after those of the groups before it."""
    scale, k, stored = grouped.a.scale, grouped.matmul.k, arguments[Role.A_SCALE]
    assert scale is not None
    m, blocks = tensors.dim(arguments[Role.A], 0), scale.grid(1, k)[1]

    def entry(row: Value, block: Value) -> Value:
        offsets = arguments[OFFSETS]
        first = sum_over_groups(offsets, lambda start, end: select(end <= row, end - start, 0))
        rows = sum_over_groups(offsets, lambda start, end: select((start <= row) & (row < end), end - start, 0))
        used = sum_over_groups(offsets, lambda start, end: select(end <= row, scale.size(end - start, k), 0))
        place = used + scale.offset(row - first, block, rows, k)
        return tensors.extract(stored, place.min(tensors.dim(stored, 0) - 1).max(0))

    return tensors.reshape(tensors.generate([m, blocks], stored.type.element, entry), [m * blocks])


def slices(
    grouped: GroupedMatmul, arguments: Arguments, group: Value, spans: Mapping[Role, tuple[Size, Size]]
) -> dict[Role, Value]:
    """One group's arguments. `spans` has the start and the length of those whose size depends on its rows."""
    found = {}
    for role, argument in grouped.each.arguments.items():
        share = tensors.dim(arguments[role], 0) // grouped.groups
        part = tensors.rows_of(arguments[role], *spans.get(role, (group * share, share)))
        part = tensors.reshape(part, tensors.sizes(part)[1:]) if role is Role.B else part
        found[role] = tensors.cast(part, tensor(argument.shape, argument.dtype))
    return found


TOSA = Tosa(fault, parameters, build, enter)

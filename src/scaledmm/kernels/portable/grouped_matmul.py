"""A grouped matmul on any target: a loop that gives each group's slices to the plain matmul's TOSA function.

The sizes of the slices are the host's to know, so it reads the offsets.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from scaledmm.ir import tensors
from scaledmm.ir.control import loop, when
from scaledmm.ir.types import INDEX, Type
from scaledmm.ir.values import Value, as_value
from scaledmm.kernels.kernel import Kernel
from scaledmm.kernels.portable import matmul
from scaledmm.kernels.quantise.tensors import with_quantised_operands
from scaledmm.kernels.tosa.grouped import slices
from scaledmm.ops.grouped_matmul import OFFSETS, GroupedMatmul, GroupedRole
from scaledmm.ops.matmul import Role

Arguments = Mapping[GroupedRole, Value]


def portable_kernel(grouped: GroupedMatmul) -> Kernel:
    if grouped.is_empty:
        return Kernel("empty", lambda _, arguments: [_zeros(grouped, arguments)])
    return Kernel("portable", functools.partial(_build, grouped))


def _zeros(grouped: GroupedMatmul, arguments: Arguments) -> Value:
    shape = [tensors.dim(arguments[Role.A], 0), tensors.sizes(arguments[Role.B])[-2]]
    shape = [grouped.groups, *shape] if grouped.cut == "K" else shape
    element = Type(grouped.matmul.result.storage)
    return tensors.empty(shape, element) if 0 in shape else tensors.full(shape, 0, element)


def _build(grouped: GroupedMatmul, symbol: str, arguments: Arguments) -> list[Value]:
    each, m, n = grouped.each, tensors.dim(arguments[Role.A], 0), tensors.dim(arguments[Role.B], 1)
    scale = each.a.scale if Role.A_SCALE in arguments else None

    def visit(group: Value, result: Value, start: Value, used: Value) -> list[Value]:
        result = tensors.known_as(result, [m, n])
        end = tensors.extract(arguments[OFFSETS], group).to(INDEX, signed=True).max(start).min(m)
        rows = end - start
        scales = scale.size(rows, each.k) if scale else 0
        fits = used + scales <= (tensors.dim(arguments[Role.A_SCALE], 0) if scale else 0)

        def multiply() -> list[Value]:
            given = slices(grouped, arguments, group, {Role.A: (start, rows), Role.A_SCALE: (used, scales)})
            given = with_quantised_operands(each, given) if each.a.quantiser else given
            return [tensors.with_rows(result, start, matmul.product(each.without_quantiser(), given))]

        (updated,) = when((rows > 0) & fits, multiply, lambda: [result], [result.type])
        return [tensors.known_as(updated, [m, n]), end, used + scales]

    result, *_ = loop(0, grouped.groups, 1, visit, [_zeros(grouped, arguments), as_value(0), as_value(0)])
    return [tensors.known_as(result, [m, n])]

"""Sums over the groups of a grouped matmul, on the device."""

from __future__ import annotations

from collections.abc import Callable

from scaledmm.ir import tensors
from scaledmm.ir.control import loop
from scaledmm.ir.types import INDEX
from scaledmm.ir.values import Value, as_value


def sum_over_groups(offsets: Value, term: Callable[[Value, Value], Value]) -> Value:
    """Inside the body of `tensors.generate`: the sum of `term(start, end)`, as an index."""

    def add(group: Value, start: Value, total: Value) -> list[Value]:
        end = tensors.extract(offsets, group).to(INDEX, signed=True)
        return [end, total + term(start, end)]

    return loop(0, tensors.dim(offsets, 0), 1, add, [as_value(0), as_value(0)])[1]

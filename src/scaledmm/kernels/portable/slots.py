"""Caches of the shape [rows * slots, ...], in whole-tensor operations."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.ir import tensors
from scaledmm.ir.types import I32
from scaledmm.ir.values import Value, select
from scaledmm.kernels.places import clamped
from scaledmm.ops.cached import Cached, Windowed


def place(op: Cached, given: Mapping[str, Value], token: Value) -> tuple[Value, Value]:
    """A token's position and its sequence."""
    sizes = {"positions": op.context, "sequences": op.rows}
    position, sequence = (clamped(tensors.extract(given[name], token), size) for name, size in sizes.items())
    return position, sequence


def stored(op: Windowed, given: Mapping[str, Value], cache: Value, new: Value, stride: int = 1) -> Value:
    """The cache with each token's entry of `new` in its slot. `stride` is as in `Entries`."""

    def slot(token: Value, _: Value) -> Value:
        position, sequence = place(op, given, token)
        own = position % op.slots
        if stride > 1:
            own = select(((position + 1) % stride).eq(0), position // stride, op.slots - 1)
        return (sequence * op.slots + own).to(I32)

    indices = tensors.generate([tensors.dim(new, 0), 1], I32, slot)
    return tensors.scatter(cache, indices, new, lambda value, _: value, distinct=stride == 1)

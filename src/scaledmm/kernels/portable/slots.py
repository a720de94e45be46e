"""Caches of the shape [rows * slots, ...], in whole-tensor operations."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.ir import control, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.types import I32
from scaledmm.ir.values import Value, create
from scaledmm.kernels.places import clamped
from scaledmm.ops.cached import Cached, Windowed


def place(op: Cached, given: Mapping[str, Value], token: Value) -> tuple[Value, Value]:
    """A token's position and its sequence."""
    sizes = {"positions": op.context, "sequences": op.rows}
    position, sequence = (clamped(tensors.extract(given[name], token), size) for name, size in sizes.items())
    return position, sequence


def stored(op: Windowed, given: Mapping[str, Value], cache: Value, new: Value) -> Value:
    """The cache with each token's entry of `new` in its slot. IREE does this in place."""

    def slot(token: Value, _: Value) -> Value:
        position, sequence = place(op, given, token)
        return (sequence * op.slots + position % op.slots).to(I32)

    indices = tensors.generate([tensors.dim(new, 0), 1], I32, slot)
    attributes = {"dimension_map": mlir.DenseI64ArrayAttr.get([0]), "unique_indices": True}
    scatter = create("iree_linalg_ext.scatter", [new, indices, cache], [cache.type], regions=1, **attributes)
    control.fill_region(scatter.regions[0], [new.type.element] * 2, lambda value, _: [value], "iree_linalg_ext.yield")
    return Value(scatter.result)

"""Sorts along one axis."""

from __future__ import annotations

from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.tensors import AXES
from scaledmm.ir.torch_ops import literal
from scaledmm.ir.types import I32, I64
from scaledmm.ir.values import Value
from scaledmm.lowering.torch import gathers
from scaledmm.lowering.torch.casts import cast
from scaledmm.lowering.torch.pointwise import axis_of, computing_type, type_of
from scaledmm.lowering.torch.reductions import ordered_keys
from scaledmm.lowering.torch.scatters import scattered


def lower_sort(operation: mlir.Operation, x: Value, *arguments: Value) -> list[Value]:
    """Always stable. An element's place is the count of those that precede it.

    That takes n^2 comparisons, as IREE's bubble sort does, but they are independent, and so run on vectors and threads.
    """
    dim, descending = arguments[-2:]
    axis, keys = axis_of(dim, x), ordered_keys(gathers.with_an_axis(cast(x, computing_type(type_of(x)))))
    sizes, letters = tensors.sizes(keys), AXES[: len(keys.type.shape)]

    def counted(key: Value, other: Value, count: Value) -> Value:
        earlier = tensors.loop_index(len(sizes)).to(I32) < tensors.loop_index(axis).to(I32)
        return count + ((other > key if literal(descending) else other < key) | (other.eq(key) & earlier)).to(I32)

    both = [(keys, letters), (keys, letters.replace(letters[axis], "z"))]
    places = tensors.generic(both, (tensors.full(sizes, 0, I32), letters), counted)
    positions = tensors.generate(sizes, I64, lambda *at: at[axis].to(I64))
    order = scattered(tensors.full(sizes, 0, I64), axis, places, positions)
    found = gathers.gathered(gathers.with_an_axis(x), axis, order), order
    return [gathers.shaped_as(value, x.raw) for value in found]

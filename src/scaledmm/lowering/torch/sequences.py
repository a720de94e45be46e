"""Running totals along one axis."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from scaledmm.core import dtypes
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.control import fill_region
from scaledmm.ir.torch_ops import family
from scaledmm.ir.types import I64, INDEX, Type
from scaledmm.ir.values import Value, create, segments, select
from scaledmm.lowering.torch import gathers, transcendental
from scaledmm.lowering.torch.casts import cast, convert
from scaledmm.lowering.torch.pointwise import axis_of, computing_type, type_of
from scaledmm.lowering.torch.scatters import scattered


def _log_add_exp(x: Value, y: Value) -> Value:
    high, low = x.max(y), x.min(y)
    return high + transcendental.log1p(transcendental.exp(select(high.eq(low), 0.0, low - high)))


_SCANS: dict[str, Callable[[Value, Value], Value]] = {
    "cumsum": operator.add,
    "cumprod": operator.mul,
    "logcumsumexp": _log_add_exp,
}


def lower_scan(operation: mlir.Operation, x: Value, dim: Value, *_: Value) -> Value:
    dtype = type_of(Value(operation.result))
    computing = computing_type(dtype)
    totals = _scanned(gathers.with_an_axis(cast(cast(x, dtype), computing)), axis_of(dim, x), _SCANS[family(operation)])
    stored = tensors.elementwise([totals], Type(dtype.storage), lambda total: convert(total, computing, dtype))
    return gathers.shaped_as(stored, operation.result)


def _scanned(source: Value, axis: int, combine: Callable[[Value, Value], Value]) -> Value:
    sizes, element = tensors.sizes(source), source.type.element
    outputs = [tensors.empty(sizes, element), tensors.full([*sizes[:axis], *sizes[axis + 1 :]], 0, element)]
    operation = create(
        "iree_linalg_ext.scan",
        [source, *outputs],
        [output.type for output in outputs],
        regions=1,
        dimension=axis,
        inclusive=True,
        operandSegmentSizes=segments(1, 2),
    )
    fill_region(operation.regions[0], [element] * 2, lambda *pair: [combine(*pair)], "iree_linalg_ext.yield")
    return Value(operation.results[0])


def lower_nonzero(operation: mlir.Operation, x: Value) -> Value:
    flags = gathers.with_an_axis(cast(cast(x, dtypes.BOOL), dtypes.I64))
    sizes = tensors.sizes(flags)
    count = math.prod(sizes)
    flags = tensors.reshape(flags, [count])
    found = tensors.generic([(flags, "a")], (tensors.full([], 0, I64), ""), operator.add)
    # The zeros all land in one more place at the start.
    places = tensors.elementwise([_scanned(flags, 0, operator.add), flags], I64, operator.mul)
    offsets = scattered(
        tensors.full([count + 1], 0, I64), 0, places, tensors.generate([count], I64, lambda i: i.to(I64))
    )

    def coordinate(row: Value, column: Value) -> Value:
        offset = chosen = tensors.extract(offsets, row + 1).to(INDEX)
        for axis in reversed(range(len(sizes))):
            offset, chosen = offset // sizes[axis], select(column.eq(axis), offset % sizes[axis], chosen)
        return chosen.to(I64)

    return tensors.generate([tensors.extract(found).to(INDEX), len(sizes)], I64, coordinate)

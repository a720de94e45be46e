"""Running totals along one axis."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from scaledmm.formats import dtypes
from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.control import fill_region, loop
from scaledmm.ir.dispatch import Buffer, dispatch, workgroup
from scaledmm.ir.torch_ops import family
from scaledmm.ir.types import F64, I64, INDEX, Type
from scaledmm.ir.values import Value, as_value, create, segments, select
from scaledmm.lowering.torch import blocks, gathers, transcendental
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
_NEUTRAL = {"cumsum": 0, "cumprod": 1, "logcumsumexp": -math.inf}
_LINES = 16  # that one workgroup of a CPU scans


def lower_scan(operation: mlir.Operation, x: Value, dim: Value, *_: Value, on_cpu: bool = False) -> Value:
    dtype = type_of(Value(operation.result))
    computing = computing_type(dtype)
    source = gathers.with_an_axis(cast(cast(x, dtype), computing))
    totals = _scanned(source, axis_of(dim, x), family(operation), on_cpu)
    stored = tensors.elementwise([totals], Type(dtype.storage), lambda total: convert(total, computing, dtype))
    return gathers.shaped_as(stored, operation.result)


def _scanned(source: Value, axis: int, kind: str, on_cpu: bool) -> Value:
    if on_cpu:
        return _scanned_on_cpu(source, axis, kind)
    scan = functools.partial(_scanned_by_iree, combine=_SCANS[kind])
    return blocks.scanned(source, axis, scan, _SCANS[kind]) if source.type.is_float else scan(source, axis)


def _scanned_on_cpu(source: Value, axis: int, kind: str) -> Value:
    """As eager, it carries a float64, which IREE's own scan would have to store."""
    shape, element = tensors.sizes(source), source.type.element
    outer, inner = (as_value(math.prod(part)) for part in (shape[:axis], shape[axis + 1 :]))
    wide = F64 if element.is_float else element

    def body(lines: Value, length: Value, stride: Value, given: Buffer, result: Buffer) -> None:
        def scan(line: Value) -> None:
            first = line // stride * stride * length + line % stride

            def step(index: Value, total: Value) -> list[Value]:
                total = _SCANS[kind](total, given.item(first + index * stride).to(wide))
                result.store(first + index * stride, total.to(element))
                return [total]

            loop(0, length, 1, step, [as_value(_NEUTRAL[kind], wide)])

        loop(workgroup() * _LINES, ((workgroup() + 1) * _LINES).min(lines), 1, scan)

    flat, lines = tensors.reshape(source, [as_value(math.prod(shape))]), outer * inner
    sizes, output = [lines, as_value(shape[axis]), inner], (tensors.sizes(flat), element)
    (totals,) = dispatch(f"scaledmm_{kind}_{element}", [ceil_div(lines, _LINES)], sizes, [flat], [output], body)
    return tensors.reshape(totals, shape)


def _scanned_by_iree(source: Value, axis: int, combine: Callable[[Value, Value], Value]) -> Value:
    source = tensors.materialised(source)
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


def lower_nonzero(operation: mlir.Operation, x: Value, *, on_cpu: bool = False) -> Value:
    flags = gathers.with_an_axis(cast(cast(x, dtypes.BOOL), dtypes.I64))
    sizes = tensors.sizes(flags)
    count = math.prod(sizes)
    flags = tensors.reshape(flags, [count])
    found = tensors.generic([(flags, "a")], (tensors.full([], 0, I64), ""), operator.add)
    # The zeros all land in one more place at the start.
    places = tensors.elementwise([_scanned(flags, 0, "cumsum", on_cpu), flags], I64, operator.mul)
    offsets = scattered(
        tensors.full([count + 1], 0, I64), 0, places, tensors.generate([count], I64, lambda i: i.to(I64))
    )

    def coordinate(row: Value, column: Value) -> Value:
        offset = chosen = tensors.extract(offsets, row + 1).to(INDEX)
        for axis in reversed(range(len(sizes))):
            offset, chosen = offset // sizes[axis], select(column.eq(axis), offset % sizes[axis], chosen)
        return chosen.to(I64)

    return tensors.generate([tensors.extract(found).to(INDEX), len(sizes)], I64, coordinate)

"""Totals, extremes, running totals and sorting, along axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from scaledmm.exporter.rows import division, layout, powers
from scaledmm.exporter.rows.casts import computing_type, converted
from scaledmm.exporter.rows.elementwise import negated
from scaledmm.exporter.rows.extents import size_of, sizes_of
from scaledmm.exporter.rows.operands import Declined, Rule, axis, known_type, number, operand, result_of
from scaledmm.formats.dtypes import F32, I32, I64, DType
from scaledmm.ir import types
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands
from scaledmm.ir.torch_ops import family, is_none, items, shape_of
from scaledmm.ir.values import Value, emit, scalar_attribute
from scaledmm.kernels.tosa.arithmetic import Numbers

_Step = Callable[[Numbers, Numbers], Numbers]
# For each running total: its step, the number that changes nothing, and TOSA's reduction by that step.
_SCANS: dict[str, tuple[_Step, float, str | None]] = {
    "cumsum": (operator.add, 0, "sum"),
    "cumprod": (operator.mul, 1, "product"),
    "logcumsumexp": (powers.log_add_exp, -math.inf, None),
}


def _terms(operation: mlir.Operation, dtype: DType) -> Value:
    """The first operand as `dtype`, in the type that this computes in. It has at least one axis."""
    x = operands(operation)[0]
    return converted(operand(x, operation, dtype, max(1, len(shape_of(x)))), dtype, computing_type(dtype))


def _axes(x: Value, dim: Value | None = None) -> list[int]:
    named = [] if dim is None or is_none(dim) else [axis(each, x) for each in items(dim)]
    return named or list(range(max(1, len(shape_of(x)))))


def _total(operation: mlir.Operation) -> Value:
    """The last argument is a dtype."""
    (source, *how), dtype = operands(operation), result_of(operation)[1]
    x, axes = _terms(operation, dtype), _axes(source, *how[:-1][:1])
    if family(operation) == "prod" and not dtype.encoding:  # TOSA has this reduction only for floats
        for along in axes:
            x = layout.sliced(_running(x, along, "cumprod"), along, size_of(x, along) - 1, 1)
        return converted(x, computing_type(dtype), dtype)
    total = Numbers(layout.reduced(x, "product" if family(operation) == "prod" else "sum", axes))
    if family(operation) == "mean":
        lengths = [size_of(x, along) for along in axes]
        known = count if isinstance(count := math.prod(lengths), int) else None
        divisor = total.like(known) if known else layout.counted(count, len(x.type.shape)).to(F32)
        total = division.divide(total, divisor, operation, known)
    return converted(total.value, computing_type(dtype), dtype)


def _extreme(operation: mlir.Operation) -> list[Value]:
    """The extreme, its first position, or both."""
    (source, *how), name = operands(operation), family(operation)
    dtype, axes, which = known_type(source), _axes(source, *how[:1]), name[-3:]
    x = _terms(operation, dtype)
    if len(axes) > 1 and name.startswith("arg"):
        x, axes = layout.reshaped(x, [math.prod(sizes_of(x))]), [0]
    best = layout.reduced(x, which, axes)
    found = [] if name.startswith("arg") else [converted(best, computing_type(dtype), dtype)]
    if len(found) < len(operation.results):
        found.append(converted(_first_position(x, best, axes[0], which), I32, I64))
    return found


def _first_position(x: Value, best: Value, along: int, which: str) -> Value:
    """TOSA's argmax takes no integers of this width."""
    shape = x.type.shape
    if x.type.is_float:
        keys, type = x if which == "max" else negated(Numbers(x)).value, shape[:along] + shape[along + 1 :]
        return emit("tosa.argmax", [keys], types.tensor(type, I32), axis=scalar_attribute(along, types.I32))
    places = layout.with_rank(layout.counting(size_of(x, along)), len(shape), after=len(shape) - 1 - along)
    return layout.reduced(Numbers(x).eq(Numbers(best)).choose(Numbers(places), 2**31 - 1).value, "min", [along])


def _scan(operation: mlir.Operation) -> Value:
    (source, dim, *_), dtype = operands(operation), result_of(operation)[1]
    found = _running(_terms(operation, dtype), axis(dim, source), family(operation))
    return converted(found, computing_type(dtype), dtype)


def _running(x: Value, along: int, name: str) -> Value:
    """Each step doubles the span. The steps for a dynamic length are unknown, so each result has its own reduction."""
    (step, neutral, reduction), sizes = _SCANS[name], sizes_of(x)
    if isinstance(length := sizes[along], int):
        for span in (2**power for power in range((length - 1).bit_length())):
            earlier = layout.padded(layout.sliced(x, along, 0, length - span), along, span, 0, neutral)
            x = step(Numbers(earlier), Numbers(x)).value
        return x
    if reduction is None or (reduction == "product" and not x.type.is_float):
        raise Declined("along a dynamic axis")
    places, outer, inner = layout.counting(length), math.prod(sizes[:along]), math.prod(sizes[along + 1 :])
    counts = Numbers(layout.with_rank(places, 4, after=2)) >= Numbers(layout.with_rank(places, 4, after=1))
    terms = counts.choose(Numbers(layout.reshaped(x, [outer, 1, length, inner])), neutral)
    return layout.reshaped(layout.reduced(terms.value, reduction, [2]), sizes)


def _sort(operation: mlir.Operation) -> list[Value]:
    """Stable, with NaN largest. An element's place is the number of those that go before it."""
    source, *_, dim, descending = operands(operation)
    dtype, along = known_type(source), axis(dim, source)
    x = layout.moved_axis(_terms(operation, dtype), along, -1)
    *outer, length = sizes = sizes_of(x)
    batch, turns = math.prod(outer), layout.counting(length)
    own, other = (Numbers(layout.reshaped(x, [batch, *axes])) for axes in ((length, 1), (1, length)))
    low, high = (own, other) if number(descending) else (other, own)
    is_earlier = Numbers(layout.with_rank(turns, 3)) < (own_turn := Numbers(layout.with_rank(turns, 3, after=1)))
    goes_before = _is_below(low, high) | (is_earlier & ~_is_below(high, low))
    places = layout.reshaped(layout.reduced(goes_before.to(I32).value, "sum", [2]), [batch, length])
    values, order = (
        layout.moved_axis(layout.reshaped(layout.scattered(each, places, each), sizes), -1, along)
        for each in (own.value, layout.tiled(own_turn.value, [batch, 1, 1]))
    )
    return [converted(values, computing_type(dtype), dtype), converted(order, I32, I64)]


def _is_below(x: Numbers, y: Numbers) -> Numbers:
    return (x < y) | (x.eq(x) & ~y.eq(y)) if x.value.type.is_float else x < y


RULES: dict[str, Rule] = {
    **dict.fromkeys(("sum", "mean", "prod"), _total),
    **dict.fromkeys(("amax", "amin", "argmax", "argmin", "max", "min"), _extreme),
    **dict.fromkeys(_SCANS, _scan),
    "sort": _sort,
}

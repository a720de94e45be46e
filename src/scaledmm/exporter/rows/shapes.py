"""Ops that move elements, and new tensors."""

from __future__ import annotations

import math

import numpy as np

from scaledmm.core import views
from scaledmm.exporter import constants
from scaledmm.exporter.bridge import builtin_type, to_tosa
from scaledmm.exporter.rows import layout
from scaledmm.exporter.rows.casts import converted
from scaledmm.exporter.rows.extents import Size, declared, is_natural, larger, size_of, sizes_of, smaller
from scaledmm.exporter.rows.operands import Declined, Rule, axis, constant, operand, result_of, size
from scaledmm.formats.dtypes import I8, I64, U8
from scaledmm.ir import control, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.literals import LiteralReader
from scaledmm.ir.program import operands
from scaledmm.ir.torch_ops import STRICT_SHAPES, dtype_of, is_none, items, literal, name_of, shape_of
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.kernels.tosa.arithmetic import Numbers

_PAST_ANY_SIZE = 2**31  # as a slice's bound


def _source(operation: mlir.Operation) -> Value:
    return to_tosa(operands(operation)[0], operation)


def _listed_sizes(operation: mlir.Operation, listed: Value) -> list[Size]:
    """Those of the result. A dynamic one may be -1."""
    pairs = zip(shape_of(Value(operation.result)), items(listed), strict=True)
    return [size(item) if static is None else static for static, item in pairs]


def _reshape(operation: mlir.Operation) -> Value:
    x, (source, listed) = _source(operation), operands(operation)
    if name_of(operation) == "aten.view.dtype":
        if len(types := {dtype_of(source), dtype_of(Value(operation.result))}) > 1 and types != {I8, U8}:
            raise Declined("TOSA has no bitcast")
        return x
    sizes = _listed_sizes(operation, listed)
    if -1 in sizes:
        at, own = sizes.index(-1), sizes_of(x)
        (total, known), (total_factors, known_factors) = zip(
            *map(_factors, (own, sizes[:at] + sizes[at + 1 :])), strict=True
        )
        common = math.gcd(total, known)
        sizes[at] = math.prod(total_factors, start=total // common) // math.prod(known_factors, start=known // common)
    return layout.reshaped(x, sizes)


def _factors(sizes: list[Size]) -> tuple[int, list[Size]]:
    """The product of the static sizes, and the others."""
    return math.prod(filter(None, declared(sizes))), [each for each in sizes if not isinstance(each, int)]


def _permute(operation: mlir.Operation) -> Value:
    x, order = operands(operation)
    return layout.permuted(_source(operation), [axis(dim, x) for dim in items(order)])


def _transpose(operation: mlir.Operation) -> Value:
    x, *dims = operands(operation)
    (first, second), order = [axis(dim, x) for dim in dims] or (0, 1), list(range(len(shape_of(x))))
    order[first], order[second] = second, first
    return layout.permuted(_source(operation), order)


def _expand(operation: mlir.Operation) -> Value:
    """Only in a file can a dynamic size of 1 be repeated."""
    sizes = _listed_sizes(operation, operands(operation)[1])
    x, is_strict = (
        layout.with_rank(_source(operation), len(sizes)),
        STRICT_SHAPES in control.enclosing_function().attributes,
    )
    counts = [
        1 if new == -1 else new if own == 1 else 1 if own or is_strict else new // size_of(x, index)
        for index, (own, new) in enumerate(zip(x.type.shape, sizes, strict=True))
    ]
    return layout.tiled(x, counts)


def _from_the_start(place: Size, length: Size) -> Size:
    if is_natural(place):
        return place
    return place + length * smaller(larger(-place, 0), 1)


def _bounds(length: Size, start: Value, end: Value) -> tuple[Size, Size]:
    """Python's, for a slice."""

    def bound(given: Value, default: Size) -> Size:
        place = default if is_none(given) else size(given)
        if isinstance(place, int) and abs(place) >= _PAST_ANY_SIZE:
            return length if place > 0 else 0
        if place is length or is_natural(place):
            return place if place is length else smaller(place, length)
        return smaller(larger(_from_the_start(place, length), 0), length)

    return bound(start, 0), bound(end, length)


def _slice(operation: mlir.Operation) -> Value:
    x, (source, dim, start, end, step) = _source(operation), operands(operation)
    along, stride = axis(dim, source), size(step)
    first, last = _bounds(length := size_of(x, along), start, end)
    if (first, stride) == (0, 1) and last is length:
        return x
    count = shape_of(Value(operation.result))[along] or (larger(last - first, 0) + (stride - 1)) // stride
    if stride == 1 or count == 1:
        return layout.sliced(x, along, first, count)
    places = Numbers(layout.counting(count)) * layout.counted(stride, 1) + layout.counted(first, 1)
    return layout.taken(x, along, places.value)


def _select(operation: mlir.Operation) -> Value:
    x, (source, dim, index) = _source(operation), operands(operation)
    along = axis(dim, source)
    return layout.sliced(x, along, _from_the_start(size(index), size_of(x, along)), 1)


def with_slice(x: Value, part: Value, along: int, first: Size, stride: Size = 1) -> Value:
    """`x` with `part` in its place."""
    length, count = size_of(x, along), size_of(part, along)
    if stride == 1 and isinstance(first, int) and isinstance(length, int) and isinstance(count, int):
        front, back = (
            [layout.sliced(x, along, start, rest)] if rest else []
            for start, rest in ((0, first), (first + count, length - first - count))
        )
        return layout.joined([*front, part, *back], along)
    offsets, step = Numbers(layout.counting(length)) - layout.counted(first, 1), layout.counted(stride, 1)
    places = offsets.max(0).combine("intdiv", step).min(layout.counted(count - 1, 1))
    rank = len(x.type.shape)
    is_new = Numbers(layout.with_rank((places * step).eq(offsets).value, rank, after=rank - 1 - along))
    return is_new.choose(Numbers(layout.taken(part, along, places.value)), Numbers(x)).value


def _slice_scatter(operation: mlir.Operation) -> Value:
    x, (source, part, dim, start, end, step) = _source(operation), operands(operation)
    along = axis(dim, source)
    return with_slice(x, to_tosa(part, operation), along, _bounds(size_of(x, along), start, end)[0], size(step))


def _cat(operation: mlir.Operation) -> Value:
    listed, dim = operands(operation)
    return layout.joined([to_tosa(part, operation) for part in items(listed)], axis(dim, Value(operation.result)))


def _pad(operation: mlir.Operation) -> Value:
    """A negative width crops."""
    x, (_, listed, fill), (shape, dtype) = _source(operation), operands(operation), result_of(operation)
    widths = list(map(size, items(listed)))
    for along, before, after in zip(reversed(range(len(shape))), widths[::2], widths[1::2], strict=False):
        length = size_of(x, along) + before + after
        x = layout.padded(x, along, larger(before, 0), larger(after, 0), operand(fill, operation, dtype, 1))
        if not (is_natural(before) and is_natural(after)):
            x = layout.sliced(x, along, larger(-before, 0), length)
    return x


def _full(operation: mlir.Operation) -> Value:
    (shape, dtype), (listed, fill, *_) = result_of(operation), operands(operation)
    if (known := literal(fill)) is not None and None not in shape:
        return constant(known, dtype, len(shape), shape)
    return layout.broadcast(operand(fill, operation, dtype, len(shape)), _listed_sizes(operation, listed))


def _scalar_tensor(operation: mlir.Operation) -> Value:
    return operand(operands(operation)[0], operation, result_of(operation)[1], 0)


def _arange(operation: mlir.Operation) -> Value:
    (shape, dtype), (start, end, step) = result_of(operation), map(size, operands(operation)[:3])
    if not isinstance(step, int) and not is_natural(step):
        raise Declined("with a step of unknown sign")
    span, stride = (end - start, step) if is_natural(step) else (start - end, -step)
    count = shape[0] or (span + (stride - 1)) // stride
    if isinstance(start, int) and isinstance(step, int) and isinstance(count, int):
        numbers = start + step * np.arange(count)
        if dtype.encoding:
            return converted(constants.const(numbers, tensor(shape, I64)), I64, dtype)
        return constants.const(numbers.astype(dtype.numpy), tensor(shape, tosa.element(dtype)))
    found, given = Numbers(layout.counting(count)).to(I64), operands(operation)
    found = found if step == 1 else found * Numbers(operand(given[2], operation, I64, 1))
    found = found if start == 0 else found + Numbers(operand(given[0], operation, I64, 1))
    return converted(found.value, I64, dtype)


def _literal(operation: mlir.Operation) -> Value:
    codes = LiteralReader(control.enclosing_module()).read(operation.attributes["value"], result_of(operation)[1])
    return constants.const(codes, builtin_type(operation.result, operation))


RULES: dict[str, Rule] = {
    **dict.fromkeys((*views.COPIES, "squeeze", "unsqueeze", "torch.tensor_static_info_cast"), _source),
    **dict.fromkeys(views.RESHAPES_TO_SHAPE, _reshape),
    "permute": _permute,
    **dict.fromkeys(("transpose", "t"), _transpose),
    "expand": _expand,
    "slice": _slice,
    "select": _select,
    "slice_scatter": _slice_scatter,
    "cat": _cat,
    "constant_pad_nd": _pad,
    "full": _full,
    "scalar_tensor": _scalar_tensor,
    "arange": _arange,
    "torch.vtensor.literal": _literal,
}

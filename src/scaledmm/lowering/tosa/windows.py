"""Pooling, and what the upstream lowerings of convolutions and of `tosa.resize` need beforehand."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from scaledmm.formats import dtypes
from scaledmm.ir import control, tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, replace
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, I64, Type
from scaledmm.ir.values import Value, as_value, attribute, create
from scaledmm.lowering.torch.transcendental import builtin
from scaledmm.lowering.tosa.elementwise import extreme, scaled
from scaledmm.lowering.tosa.pointwise import (
    Rule,
    computing_type,
    decoded,
    encoded,
    on_numbers,
    only_element,
    saturated,
)
from scaledmm.lowering.tosa.reductions import neutral
from scaledmm.lowering.tosa.shapes import quotient, sizes_of
from scaledmm.targets import Target

_CONVOLUTIONS = ("tosa.conv2d", "tosa.conv3d", "tosa.depthwise_conv2d")
_HALVES = (dtypes.BF16, dtypes.F16)
_GEOMETRY = ("kernel", "stride", "pad")


def compute_in_float32(program: Program) -> None:
    """The upstream lowerings would round 16-bit floats at each step."""
    for operation in program.operations(*_CONVOLUTIONS, "tosa.resize"):
        given, type = operands(operation), Type.of(operation.result.type)
        if tosa.dtype_of(given[0].type) not in _HALVES or (dtype := tosa.dtype_of(type)) is None:
            continue
        with before(operation):
            wide = [_widened(value) if value.type.is_float else value for value in given]
            attributes = {name: operation.attributes[name] for name in operation.attributes}
            attributes |= {"acc_type": attribute(F32)} if "acc_type" in attributes else {}
            result = Value(create(operation.name, wide, [type.holding(F32)], **attributes).result)
            replace(operation, [tosa.cast(result, dtype)])


def _widened(value: Value) -> Value:
    """A zero point must stay a literal."""
    return tosa.const(0, value.type.holding(F32)) if tosa.is_full_of(value, 0) else tosa.cast(value, dtypes.F32)


def _window_count(operation: mlir.Operation, size: Size, reach: Size, stride: Size, padding: Sequence[Size]) -> Size:
    room = size + padding[0] + padding[1] - reach
    tosa.require_sizes(room >= 0, operation)
    return quotient(room, stride) + 1


def _pooled(
    operation: mlir.Operation, first: float, type: Type, step: Callable[..., Value], finish: Callable[..., Value]
) -> list[Value]:
    """`finish` takes what `step` made of a window's numbers, and their count. Padding has none."""
    x, given = operands(operation)[0], [value for value in operands(operation) if not value.type.container]
    kernel, stride, pad = map(sizes_of, given) if given else (list(operation.attributes[n]) for n in _GEOMETRY)
    source, result = tosa.stored(x), Type.of(operation.result.type)
    batch, *image, channels = tensors.sizes(source)
    counts = [_window_count(operation, image[i], kernel[i], stride[i], pad[2 * i : 2 * i + 2]) for i in (0, 1)]

    def entry(n: Value, *at: Value) -> Value:
        starts = [at[i] * stride[i] - pad[2 * i] for i in (0, 1)]
        rows, columns = ((starts[i].max(0), (starts[i] + kernel[i]).min(image[i])) for i in (0, 1))

        def add_row(y: Value, so_far: Value) -> list[Value]:
            def add(column: Value, so_far: Value) -> list[Value]:
                return [step(so_far, decoded(tensors.extract(source, n, y, column, at[2]), x.type).to(type, True))]

            return control.loop(*columns, 1, add, [so_far])

        (total,) = control.loop(*rows, 1, add_row, [as_value(first, type)])
        return encoded(finish(total, ((rows[1] - rows[0]) * (columns[1] - columns[0])).to(I64)), result)

    pooled = tensors.generate([batch, *counts, channels], tosa.stored_type(result).element, entry)
    return [tosa.as_result(pooled, operation.result)]


def _max_pool(operation: mlir.Operation, target: Target) -> list[Value]:
    type = computing_type(operands(operation)[0].type)
    return _pooled(operation, neutral(operation, type, True), type, extreme(operation, True), lambda best, _: best)


def _average_pool(operation: mlir.Operation, target: Target) -> list[Value]:
    x, *zero_points = operands(operation)[:3]
    if x.type.is_float:
        type = computing_type(x.type)
        return _pooled(operation, 0, type, operator.add, lambda total, count: total / count.to(type, signed=True))

    def finish(total: Value, count: Value) -> Value:
        """By the specification's `reciprocal_scale`."""
        before, after = (only_element(zero).to(I64, signed=True) for zero in zero_points)
        bits = 64 - builtin("ctlz", count - 1)
        multiplier = (as_value(2**30 + 1, I64) << bits) // count.max(1)
        return saturated(scaled(total - before * count, multiplier, bits + 30) + after, x.type)

    return _pooled(operation, 0, I64, operator.add, finish)


def _check_sizes(operation: mlir.Operation, expected: Sequence[Size]) -> None:
    for size, declared in zip(expected, Type.of(operation.result.type).shape, strict=True):
        if declared is not None:
            tosa.require_equal(size, declared, operation)


def _check_convolution(operation: mlir.Operation, target: Target) -> None:
    (batch, *image, channels), weight = (tensors.sizes(tosa.stored(value)) for value in operands(operation)[:2])
    if operation.name == "tosa.depthwise_conv2d":
        kernel, inputs, outputs = weight[:2], weight[2], weight[2] * weight[3]
    else:
        outputs, *kernel, inputs = weight
    tosa.require_equal(channels, inputs, operation)
    pad, stride, dilation = (list(operation.attributes[name]) for name in ("pad", "stride", "dilation"))
    counts = [
        _window_count(operation, size, (kernel[i] - 1) * dilation[i] + 1, stride[i], pad[2 * i : 2 * i + 2])
        for i, size in enumerate(image)
    ]
    _check_sizes(operation, [batch, *counts, outputs])


def _check_resize(operation: mlir.Operation, target: Target) -> None:
    x, *shapes = operands(operation)
    (batch, *image, channels), (scale, offset, border) = tensors.sizes(tosa.stored(x)), map(sizes_of, shapes)
    counts = [quotient((image[i] - 1) * scale[2 * i] - offset[i] + border[i], scale[2 * i + 1]) + 1 for i in (0, 1)]
    _check_sizes(operation, [batch, *counts, channels])


RULES: dict[str, Rule] = {
    **dict.fromkeys(("tosa.avg_pool2d", "tosa.avg_pool2d_adaptive"), on_numbers(_average_pool)),
    **dict.fromkeys(("tosa.max_pool2d", "tosa.max_pool2d_adaptive"), on_numbers(_max_pool)),
    **dict.fromkeys(_CONVOLUTIONS, _check_convolution),
    "tosa.resize": _check_resize,
}

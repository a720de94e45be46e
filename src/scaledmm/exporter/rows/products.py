"""Unquantised matmuls, convolutions and pools. Each sums in float32, and rounds once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from scaledmm.exporter.bridge import to_tosa
from scaledmm.exporter.rows import layout
from scaledmm.exporter.rows.extents import size_of, sizes_of
from scaledmm.exporter.rows.operands import Rule, constant, number, operand, result_of, static
from scaledmm.formats.dtypes import F32, HIGH_PRECISION
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ir import tosa, types
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands
from scaledmm.ir.torch_calls import TorchCall
from scaledmm.ir.torch_ops import family, is_none, items
from scaledmm.ir.values import Value, emit


def _finished(operation: mlir.Operation, total: Value, bias: Value | None = None) -> Value:
    if bias is not None and not is_none(bias):
        total = tosa.add(total, operand(bias, operation, F32, 3))
    return tosa.cast(total, result_of(operation)[1])


def _product(operation: mlir.Operation) -> Value:
    *bias, a, b = operands(operation)[:3]
    x, y = (layout.with_rank(to_tosa(each, operation), 3) for each in (a, b))
    return _finished(operation, tosa.matmul(x, y, b_is_transposed=False), *bias)


def _linear(operation: mlir.Operation) -> Value:
    *given, bias = operands(operation)
    x, weight = (to_tosa(each, operation) for each in given)
    (*outer, k), columns = sizes_of(x), layout.with_rank(layout.permuted(weight, [1, 0]), 3)
    total = tosa.matmul(layout.reshaped(x, [1, math.prod(outer), k]), columns, b_is_transposed=False)
    return layout.reshaped(_finished(operation, total, bias), [*outer, size_of(weight, 0)])


def _integers(listed: Value) -> list[int]:
    return [int(number(each)) for each in items(listed)]


def fitted(x: Value, spans: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> tuple[Value, list[int]]:
    """TOSA's last window must end where the padding does. Takes channels last, and gives the op's padding too."""
    widths = []
    for along, (span, step, margin) in enumerate(zip(spans, stride, padding, strict=True), 1):
        length = size_of(x, along)
        if isinstance(length, int) or step == 1:
            unused = (length + 2 * margin - span) % step if isinstance(length, int) else 0
            x = layout.sliced(x, along, 0, length - (unused - margin)) if unused > margin else x
            widths += [margin, max(0, margin - unused)]
        else:
            used = (length + (2 * margin - span)) // step * step + span
            x = layout.sliced(layout.padded(x, along, margin, margin, 0), along, 0, used)
            widths += [0, 0]
    return x, widths


def _fitted(
    x: Value, spans: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> tuple[Value, dict[str, Any]]:
    x, widths = fitted(x, spans, stride, padding)
    return x, {"pad": mlir.DenseI64ArrayAttr.get(widths), "stride": mlir.DenseI64ArrayAttr.get(list(stride))}


def _channels_last(shape: Shape) -> Shape:
    return shape[0], *shape[2:], shape[1]


def _convolution(operation: mlir.Operation) -> Value:
    source, filters, offsets, *geometry, _, _, count = operands(operation)
    (shape, dtype), (stride, padding, dilation), groups = (
        result_of(operation),
        map(_integers, geometry),
        int(number(count)),
    )
    x, weight = (operand(each, operation, F32, len(shape)) for each in (source, filters))
    if len(shape) == 3:  # TOSA has none in one dimension
        x, weight = (layout.with_rank(each, 4, after=1) for each in (x, weight))
        shape, stride, padding, dilation = (*shape, 1), [*stride, 1], [*padding, 0], [*dilation, 1]
    outputs, inputs, *kernel = static(weight.type.shape)
    bias = constant(0, F32, 1, (outputs,)) if is_none(offsets) else operand(offsets, operation, F32, 1)
    spans = [gap * (width - 1) + 1 for gap, width in zip(dilation, kernel, strict=True)]
    x, attributes = _fitted(layout.moved_axis(x, 1, -1), spans, stride, padding)
    attributes |= {"dilation": mlir.DenseI64ArrayAttr.get(dilation), "acc_type": types.F32}

    def convolved(name: str, x: Value, weight: Value, bias: Value) -> Value:
        type = types.tensor((*_channels_last(shape)[:-1], bias.type.shape[0]), F32)
        return emit(f"tosa.{name}", [x, weight, bias, constant(0, F32, 1), constant(0, F32, 1)], type, **attributes)

    each, last = outputs // groups, len(shape) - 1
    if groups > 1 and inputs == 1:
        by_channel = layout.permuted(layout.reshaped(weight, [groups, each, *kernel]), [2, 3, 0, 1])
        parts = [convolved("depthwise_conv2d", x, by_channel, bias)]
    else:
        parts = [
            convolved(
                f"conv{len(kernel)}d",
                layout.sliced(x, last, group * inputs, inputs) if groups > 1 else x,
                *(layout.sliced(part, 0, group * each, each) for part in (layout.moved_axis(weight, 1, -1), bias)),
            )
            for group in range(groups)
        ]
    return tosa.cast(layout.moved_axis(layout.joined(parts, last), -1, 1), dtype)


def is_tosas_pool(call: TorchCall) -> bool:
    """Whether one op of TOSA computes it. Any other pool is decomposed."""
    if call.name not in ("aten.max_pool2d", "aten.avg_pool2d"):
        return False
    x, *lists, third, fourth = call.arguments[:6]
    if call.name == "aten.max_pool2d":
        is_plain = third in ([1], [1, 1]) and fourth is False
    else:
        is_plain = third is False and isinstance(fourth, bool) and call.arguments[6] is None
    are_constant = all(isinstance(given, list) and ... not in given for given in lists)
    return is_plain and are_constant and x.dtype in HIGH_PRECISION and all(x.shape[-2:])


def _pool(operation: mlir.Operation) -> Value:
    (source, *lists), (shape, dtype) = operands(operation)[:4], result_of(operation)
    kernel, stride, padding = ((_integers(listed) * 2)[:2] for listed in lists)
    x, averages = layout.moved_axis(operand(source, operation, F32, 4), 1, -1), family(operation) == "avg_pool2d"
    if averages and number(operands(operation)[5]):  # TOSA does not count its own padding
        for along, margin in enumerate(padding, 1):
            x = layout.padded(x, along, margin, margin, 0)
        padding = [0, 0]
    x, attributes = _fitted(x, kernel, stride or kernel, padding)
    attributes |= {"kernel": mlir.DenseI64ArrayAttr.get(kernel)} | ({"acc_type": types.F32} if averages else {})
    type = types.tensor(_channels_last((1, *shape)[-4:]), F32)
    pooled = emit(f"tosa.{family(operation)}", [x, *[constant(0, F32, 1)] * (2 * averages)], type, **attributes)
    return tosa.cast(layout.moved_axis(pooled, -1, 1), dtype)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("mm", "bmm", "addmm"), _product),
    "linear": _linear,
    "convolution": _convolution,
    **dict.fromkeys(("max_pool2d", "avg_pool2d"), _pool),
}

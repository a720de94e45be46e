"""Tensors that are made from numbers. torch-mlir's folders would read a negative integer beside them as unsigned."""

from __future__ import annotations

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import E2M1, U8
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.torch_ops import items, literal, shape_of
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import I64, INDEX, Type
from scaledmm.ir.values import Value
from scaledmm.lowering.torch.casts import convert
from scaledmm.lowering.torch.pointwise import number, size, type_of


def lower_full(operation: mlir.Operation, sizes: Value, fill: Value, *_: Value) -> Value:
    static = shape_of(Value(operation.result))
    shape = [size(item) if known is None else known for item, known in zip(items(sizes), static, strict=True)]
    return _filled(shape, fill, type_of(Value(operation.result)))


def lower_scalar_tensor(operation: mlir.Operation, fill: Value, *_: Value) -> Value:
    return _filled([], fill, type_of(Value(operation.result)))


def _filled(shape: list[tensors.Size], fill: Value, dtype: dtypes.DType) -> Value:
    value, given = number(fill, dtype)
    return tensors.generate(shape, Type(dtype.storage), lambda *_: convert(value, given, dtype))


def lower_pad(operation: mlir.Operation, x: Value, widths: Value, fill: Value) -> Value:
    """A negative width crops."""
    source, given = to_builtin(x), [size(width) for width in items(widths)]
    pairs = [*zip(given[::2], given[1::2], strict=True), *[(0, 0)] * len(shape_of(x))][: len(shape_of(x))][::-1]
    sizes, padded, kept = tensors.sizes(source), [], []
    for own, (before, after) in zip(sizes, pairs, strict=True):
        padded.append(own + before + after)
        kept.append(_positive(own + (before - _positive(before)) + (after - _positive(after))))
    dtype = U8 if type_of(x) == E2M1 else type_of(x)
    filled = _filled(padded, fill, dtype)
    if 0 in kept or not pairs:
        return filled if pairs else source
    if literal(fill) is None:  # IREE would share two such tensors, and then misplace the writes into them
        filled = tensors.copied(filled)
    inner = tensors.part(source, [_positive(0 - before) for before, _ in pairs], kept)
    return tensors.with_part(filled, [_positive(before) for before, _ in pairs], kept, inner)


def _positive(size: tensors.Size) -> tensors.Size:
    return size.max(0) if isinstance(size, Value) else max(size, 0)


def lower_arange(operation: mlir.Operation, start: Value, end: Value, step: Value, *_: Value) -> Value:
    """Of integers."""
    result = Value(operation.result)
    first, last, stride = (number(bound)[0] for bound in (start, end, step))
    count, dtype = shape_of(result)[0], type_of(result)
    span, pace = (last - first).max(first - last), stride.max(0 - stride).max(1)
    length = ((span + pace - 1) // pace).to(INDEX) if count is None else count

    def element(index: Value) -> Value:
        return convert(first + index.to(I64) * stride, dtypes.I64, dtype)

    return tensors.generate([length], Type(dtype.storage), element)

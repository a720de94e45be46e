"""Casts to and from blocks of 32 elements that share an E8M0 scale."""

from __future__ import annotations

import math
from collections.abc import Callable

from scaledmm.formats import dtypes
from scaledmm.formats.operands import Quantiser
from scaledmm.formats.rules import TOSA_RULES
from scaledmm.ir import tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands
from scaledmm.ir.types import I32, Type
from scaledmm.ir.values import Value
from scaledmm.kernels import codecs
from scaledmm.kernels.codecs import halves
from scaledmm.kernels.quantise.tensors import quantise
from scaledmm.targets import Target


def decoded(
    elements: Value, scales: Value | None, element: Type, finish: Callable[..., Value], operation: mlir.Operation
) -> Value:
    """A tensor of `finish(value, scale)`, or of `finish(value)` without scales, where `value` is a float32."""
    dtype, raw = tosa.dtype_of(elements.type), tosa.stored(elements)
    assert dtype is not None
    *rows, stored_k = tensors.sizes(raw)
    k, per_row = stored_k * dtype.per_byte, stored_k if scales is None else tosa.BLOCK // dtype.per_byte
    count = math.prod(rows) * (1 if scales is None else k // tosa.BLOCK)
    inputs = []
    if scales is not None:
        found = tensors.sizes(raw_scales := tosa.stored(scales))
        for size, needed in zip([*found[:-1], found[-1] * tosa.BLOCK], [*rows, k], strict=True):
            tosa.require_equal(size, needed, operation)
        inputs.append((tensors.reshape(raw_scales, [count]), "r"))

    def body(code: Value, *rest: Value) -> Value:
        if dtype.per_byte > 1:
            code = code.to(I32) >> tensors.loop_index(2).to(I32) * dtype.bits
        return finish(codecs.decode(code, dtype), *rest[:-1])

    output = tensors.empty([count, per_row, dtype.per_byte], element), "rch"
    values = tensors.generic([(tensors.reshape(raw, [count, per_row]), "rc"), *inputs], output, body)
    return tensors.reshape(values, [*rows, k])


def varying(scales: Value) -> Value | None:
    return None if tosa.are_unit_scales(scales) else scales


def scaled(value: Value, scale: Value | None = None) -> Value:
    if scale is None:
        return value
    first, second = halves(scale)
    return value * first * second


def _cast_from_block_scaled(operation: mlir.Operation, target: Target) -> list[Value] | None:
    (elements, scales), type = operands(operation), Type.of(operation.result.type)
    result = tosa.dtype_of(type)
    if result is None or result not in dtypes.HIGH_PRECISION:
        return None
    values = decoded(elements, varying(scales), type.element, lambda *x: codecs.encode(scaled(*x), result), operation)
    return [tosa.as_result(values, operation.result)]


def _cast_to_block_scaled(operation: mlir.Operation, target: Target) -> list[Value] | None:
    (value,) = operands(operation)
    source, dtype = tosa.dtype_of(value.type), tosa.dtype_of(Type.of(operation.results[0].type))
    if source is None or dtype not in TOSA_RULES or source not in dtypes.HIGH_PRECISION:
        return None
    *rows, k = tensors.sizes(value)
    tosa.require_equal(k % tosa.BLOCK, 0, operation)
    blocks = tensors.reshape(value, [math.prod(rows) * (k // tosa.BLOCK), tosa.BLOCK])
    made = quantise(blocks, Quantiser(TOSA_RULES[dtype].name, source), None)
    results = map(tensors.reshape, made, ([*rows, dtype.stored_size(k)], [*rows, k // tosa.BLOCK]))
    return [tosa.as_result(found, result) for found, result in zip(results, operation.results, strict=True)]


RULES = {"tosa.cast_from_block_scaled": _cast_from_block_scaled, "tosa.cast_to_block_scaled": _cast_to_block_scaled}

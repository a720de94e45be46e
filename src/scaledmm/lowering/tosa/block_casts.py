"""Casts to and from blocks of 32 elements that share an E8M0 scale."""

from __future__ import annotations

import math
from collections.abc import Callable

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.ir import tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands
from scaledmm.ir.types import F32, I8, I32, Type
from scaledmm.ir.values import Value, emit, select
from scaledmm.kernels import codecs
from scaledmm.kernels.codecs import NAN_SCALE, halves
from scaledmm.kernels.exact import MANTISSA_BITS, magnitude, round_off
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
            code = code.to(I32) >> tensors.loop_index(2).to(I32) * 4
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
    if source is None or dtype is None or source not in dtypes.HIGH_PRECISION:
        return None
    *rows, k = tensors.sizes(value)
    tosa.require_equal(k % tosa.BLOCK, 0, operation)
    count = math.prod(rows) * (k // tosa.BLOCK)
    blocks = tensors.reshape(value, [count, tosa.BLOCK])

    def widest(x: Value, so_far: Value) -> Value:
        return so_far.max(magnitude(codecs.decode(x, source)))

    largest = tensors.generic([(blocks, "rc")], (tensors.full([count], 0, I32), "r"), widest)
    scales = tensors.elementwise([largest], I8, lambda bits: _shared_scale(bits, dtype))
    codes = tensors.generic(
        [(blocks, "rc"), (scales, "r")],
        (tensors.empty([count, tosa.BLOCK], I8), "rc"),
        lambda x, scale, _: _quantised(codecs.decode(x, source), scale, dtype),
    )
    elements = tensors.reshape(_paired(codes) if dtype.per_byte > 1 else codes, [*rows, k // dtype.per_byte])
    results = elements, tensors.reshape(scales, [*rows, k // tosa.BLOCK])
    return [tosa.as_result(found, result) for found, result in zip(results, operation.results, strict=True)]


def _shared_scale(largest: Value, dtype: DType) -> Value:
    """The smallest scale under which the largest magnitude, given as bits, rounds to a value of `dtype`.

    That is the rule of Arm's reference model. The OCP's rule is one binade lower where rounding overflows.
    """
    encoding = dtype.encoding
    kept_bits = encoding.mantissa_bits if encoding else 6
    significand, exponent = math.frexp(dtype.largest)
    dropped = MANTISSA_BITS - kept_bits
    rounded = round_off(largest, dropped)
    room = int((1 - significand) * (2 << kept_bits)) - 1  # codes of the top binade that lie above the limit
    scale = (rounded + room >> kept_bits) - (exponent - 1)
    return select((largest >> MANTISSA_BITS).eq(NAN_SCALE), NAN_SCALE, scale.max(0).min(NAN_SCALE - 1)).to(I8)


def _quantised(value: Value, scale: Value, dtype: DType) -> Value:
    first, second = halves(scale)
    value = value / first / second
    if dtype.encoding is None:
        steps = emit("math.roundeven", [value * 64.0], F32).max(-127.0).min(127.0)
        return select(steps.eq(steps), steps, 0.0).to(I32, signed=True).to(I8)
    return codecs.encode(value.max(-dtype.largest).min(dtype.largest), dtype)


def _paired(codes: Value) -> Value:
    """Two FP4 codes to a byte, the first in the low bits."""
    count = tensors.dim(codes, 0) * (tosa.BLOCK // 2)
    flat = tensors.reshape(codes, [count * 2])
    return tensors.generate([count], I8, lambda i: tensors.extract(flat, i * 2) | tensors.extract(flat, i * 2 + 1) << 4)


RULES = {"tosa.cast_from_block_scaled": _cast_from_block_scaled, "tosa.cast_to_block_scaled": _cast_to_block_scaled}

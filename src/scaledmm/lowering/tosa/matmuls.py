"""TOSA's matmuls. Two E8M0 scales act as their product, though either alone may not fit a float32.

A CPU dequantises and sums in float64, whose range holds every term. Other targets stay in float32: each scale is
split in two halves, one applied to its elements and one to their products.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from scaledmm.formats import dtypes
from scaledmm.ir import tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, producer
from scaledmm.ir.types import F32, F64, Type
from scaledmm.ir.values import Value
from scaledmm.kernels import codecs
from scaledmm.kernels.codecs import halves
from scaledmm.lowering.tosa.block_casts import decoded, scaled, varying
from scaledmm.lowering.tosa.pointwise import is_ours, only_element
from scaledmm.targets import Target


@dataclass(frozen=True)
class _Factor:
    """A [batch, rows, K] operand, and its E8M0 scales unless they are all 1."""

    elements: Value
    scales: Value | None = None


def _matmul_t_block_scaled(operation: mlir.Operation, target: Target) -> list[Value]:
    a, a_scales, b, b_scales = operands(operation)
    return _product(_Factor(a, varying(a_scales)), _Factor(b, varying(b_scales)), operation, target)


def _matmul_t(operation: mlir.Operation, target: Target) -> list[Value] | None:
    a, b, *_ = operands(operation)
    if not _is_narrow_or_wide(operation):
        return _unconverted_product(operation, "nk") if all(tosa.stored(x) is x for x in (a, b)) else None
    return _product(_Factor(a), _Factor(b), operation, target)


def _matmul(operation: mlir.Operation, target: Target) -> list[Value] | None:
    a, b, *_ = operands(operation)
    if not _is_narrow_or_wide(operation):
        return _unconverted_product(operation, "kn") if all(tosa.stored(x) is x for x in (a, b)) else None
    if is_ours(operation) and (transpose := producer(b, "tosa.transpose")) is not None:
        return _product(_undone(a), _undone(operands(transpose)[0]), operation, target)
    raw = tosa.stored(b)
    count, k, n = tensors.sizes(raw)
    flipped = tensors.generic([(raw, "bkn")], (tensors.empty([count, n, k], raw.type.element), "bnk"), lambda x, _: x)
    return _product(_Factor(a), _Factor(tosa.retyped(flipped, flipped.type.holding(b.type))), operation, target)


def _unconverted_product(operation: mlir.Operation, b_axes: str) -> list[Value]:
    """Of integers, less their zero points, or of float64. `b_axes` are those of a matrix of B."""
    (a, b, *zero_points), type = operands(operation), Type.of(operation.result.type).element
    (count, m, k), (b_count, *matrix) = tensors.sizes(a), tensors.sizes(b)
    b_k, n = (matrix[b_axes.index(axis)] for axis in "kn")
    tosa.require_equal(k, b_k, operation)
    if b_count != 1:
        tosa.require_equal(count, b_count, operation)

    def centred(value: Value, zero: Value) -> Value:
        return tensors.elementwise([value], type, lambda x: x.to(type, True) - only_element(zero).to(type, True))

    a, b = map(centred, (a, b), zero_points)
    inputs = [(a, "bmk"), (tensors.reshape(b, matrix), b_axes) if b_count == 1 else (b, f"b{b_axes}")]
    total = tensors.generic(inputs, (tensors.full([count, m, n], 0, type), "bmn"), lambda x, y, so_far: so_far + x * y)
    return [tosa.as_result(total, operation.result)]


def _is_narrow_or_wide(operation: mlir.Operation) -> bool:
    types = [tosa.dtype_of(Type.of(value.type)) for value in (*operation.operands, operation.result)]
    return all(dtype in (*dtypes.HIGH_PRECISION, *dtypes.FP8) for dtype in types)


def _undone(dequantised: Value) -> _Factor:
    """Looks through the E8M0 scaling in one of our functions, which float32 could not hold for every scale."""
    if (cast := producer(dequantised, "tosa.cast_from_block_scaled")) is not None:
        elements, scales = operands(cast)
        return _Factor(elements, varying(scales))
    if (product := producer(dequantised, "tosa.mul")) is not None:
        values, spread = operands(product)[:2]
        ones = _undone(spread)
        if tosa.is_full_of(ones.elements, 1):
            return _Factor(values, ones.scales)
    return _Factor(dequantised)


def _product(a: _Factor, b: _Factor, operation: mlir.Operation, target: Target) -> list[Value]:
    if target.backend == "cpu":
        total = _summed([_wide(a, operation), _wide(b, operation)], F64, operation)
    elif a.scales is None or b.scales is None:
        total = _summed([decoded(x.elements, x.scales, F32, scaled, operation) for x in (a, b)], F32, operation)
    else:
        total = _summed_by_halves(a, b, operation)
    type = Type.of(operation.result.type)
    result = tosa.dtype_of(type)
    assert result is not None
    rounded = tensors.elementwise([total], type.element, lambda x: codecs.encode(x.to(F32), result))
    return [tosa.as_result(rounded, operation.result)]


def _wide(factor: _Factor, operation: mlir.Operation) -> Value:
    if factor.scales is not None:
        return decoded(factor.elements, factor.scales, F64, _scaled_in_float64, operation)
    if tosa.dtype_of(factor.elements.type) == dtypes.F32:
        return factor.elements
    return decoded(factor.elements, None, F32, scaled, operation)


def _scaled_in_float64(value: Value, scale: Value) -> Value:
    first, second = halves(scale)
    return value.to(F64) * (first.to(F64) * second.to(F64))


def _summed_by_halves(a: _Factor, b: _Factor, operation: mlir.Operation) -> Value:
    parts = [
        decoded(factor.elements, factor.scales, F32, part, operation)
        for part in (lambda x, scale: x * halves(scale)[0], lambda x, scale: halves(scale)[1])
        for factor in (a, b)
    ]
    # The second halves are repeated along K, because IREE cannot distribute a reduction over two axes on ROCm.
    return _summed(parts, F32, operation)


def _summed(given: list[Value], accumulator: Type, operation: mlir.Operation) -> Value:
    """Sums the products of pairs of tensors of A and B, [batch, rows, K], over K."""
    (count, m, k), (b_count, n, b_k) = map(tensors.sizes, given[:2])
    tosa.require_equal(k, b_k, operation)
    shares_b = given[1].type.shape[0] == 1
    if not shares_b:
        tosa.require_equal(count, b_count, operation)
    inputs = []
    for value, rows in zip(given, "mnmn", strict=False):
        sizes = tensors.sizes(value)
        if shares_b:  # then the batch is just more rows
            value = tensors.reshape(value, [sizes[0] * sizes[1], sizes[2]])
        inputs.append((value, ("" if shares_b else "b") + rows + "k"))

    def add_term(*values: Value) -> Value:
        *factors, total = (value.to(accumulator) for value in values)
        products = [x * y for x, y in zip(factors[::2], factors[1::2], strict=True)]
        return total + math.prod(products[1:], start=products[0])

    shape, letters = ([count * m, n], "mn") if shares_b else ([count, m, n], "bmn")
    total = tensors.generic(inputs, (tensors.full(shape, 0, accumulator), letters), add_term)
    return tensors.reshape(total, [count, m, n])


RULES = {"tosa.matmul": _matmul, "tosa.matmul_t": _matmul_t, "tosa.matmul_t_block_scaled": _matmul_t_block_scaled}

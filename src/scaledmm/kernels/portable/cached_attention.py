"""Attention in whole-tensor operations, for any target. It reads only the filled part of the cache."""

from __future__ import annotations

import math
from collections.abc import Mapping

from scaledmm.ir import tensors
from scaledmm.ir.types import F32, INDEX, Type
from scaledmm.ir.values import Value, as_value, emit, segments, select
from scaledmm.kernels import codecs
from scaledmm.kernels.kernel import Kernel
from scaledmm.ops.cached_attention import CachedAttention
from scaledmm.ops.description import Argument


def portable_kernel(attention: CachedAttention) -> Kernel:
    cache = Argument(attention.dtype, (attention.context, attention.kv_heads, attention.head_dim))
    return Kernel("portable", lambda _, given: _attend(attention, given), state={"keys": cache, "values": cache})


def _attend(attention: CachedAttention, given: Mapping[str, Value]) -> list[Value]:
    dtype, storage = attention.dtype, Type(attention.dtype.storage)
    tokens, start = tensors.dim(given["query"], 0), tensors.extract(given["position"], 0).to(INDEX, signed=True)
    new = [tokens, attention.kv_heads, attention.head_dim]
    key = tensors.generate(
        new, storage, lambda t, h, d: codecs.encode(_rotated(attention, given, given["key"], start, t, h, d), dtype)
    )
    query = tensors.generate(
        [tokens, attention.kv_heads, attention.group, attention.head_dim],
        F32,
        lambda t, h, g, d: (
            _rotated(attention, given, given["query"], start, t, h * attention.group + g, d) * attention.scaling
        ),
    )
    keys = _updated(given["keys"], key, start)
    values = _updated(given["values"], tensors.reshape(given["value"], new), start)
    filled = start + tokens
    weights = _weights(attention, query, _first(keys, filled), start)
    result = _weighted_mean(attention, weights, _first(values, filled))
    return [tensors.reshape(result, tensors.sizes(given["query"])), keys, values]


def _rotated(
    attention: CachedAttention,
    given: Mapping[str, Value],
    source: Value,
    start: Value,
    token: Value,
    head: Value,
    index: Value,
) -> Value:
    def read(tensor: Value, row: Value, column: Value) -> Value:
        return codecs.decode(tensors.extract(tensor, row, column), attention.dtype)

    first, half = head * attention.head_dim, attention.head_dim // 2
    partner = read(source, token, first + (index + half) % attention.head_dim)
    partner = select(index < half, 0.0 - partner, partner)
    cos, sin = (read(table, start + token, index) for table in (given["cos"], given["sin"]))
    return read(source, token, first + index) * cos + partner * sin


def _weights(attention: CachedAttention, query: Value, keys: Value, position: Value) -> Value:
    """The softmax's numerators, as [tokens, kv_heads, group, filled]."""
    rows = tensors.sizes(query)[:3]
    shape = [*rows, tensors.dim(keys, 0)]
    scores = tensors.generic(
        [(query, "thgd"), (keys, "shd")],
        (tensors.full(shape, 0.0, F32), "thgs"),
        lambda q, k, total: total + q * codecs.decode(k, attention.dtype),
    )

    def masked(score: Value) -> Value:
        age = position + tensors.loop_index(0) - tensors.loop_index(3)
        return select((age >= 0) & (age < attention.window), score, -math.inf)

    scores = tensors.elementwise([scores], F32, masked)
    largest = tensors.generic([(scores, "thgs")], (tensors.full(rows, -math.inf, F32), "thg"), Value.max)
    return tensors.generic(
        [(scores, "thgs"), (largest, "thg")],
        (tensors.empty(shape, F32), "thgs"),
        lambda score, top, _: emit("math.exp", [score - top], F32),
    )


def _weighted_mean(attention: CachedAttention, weights: Value, values: Value) -> Value:
    rows = tensors.sizes(weights)[:3]
    shape = [*rows, attention.head_dim]
    totals = tensors.generic([(weights, "thgs")], (tensors.full(rows, 0.0, F32), "thg"), Value.__add__)
    sums = tensors.generic(
        [(weights, "thgs"), (values, "shd")],
        (tensors.full(shape, 0.0, F32), "thgd"),
        lambda weight, value, total: total + weight * codecs.decode(value, attention.dtype),
    )
    return tensors.generic(
        [(sums, "thgd"), (totals, "thg")],
        (tensors.empty(shape, values.type.element), "thgd"),
        lambda sum, total, _: codecs.encode(sum / total, attention.dtype),
    )


def _updated(cache: Value, rows: Value, position: Value) -> Value:
    start, sizes = [position, as_value(0), as_value(0)], tensors.dynamic(tensors.sizes(rows))
    counts = segments(1, 0, len(start), 1, len(sizes))
    return emit("flow.tensor.update", [cache, *start, rows, *sizes], cache.type, operandSegmentSizes=counts)


def _first(cache: Value, count: Value) -> Value:
    shape = [count, *tensors.sizes(cache)[1:]]
    operands = [cache, *(as_value(0) for _ in shape), *map(as_value, shape), count]
    counts = segments(1, 0, len(shape), len(shape), 1)
    return emit("flow.tensor.slice", operands, tensors.shaped(shape, cache.type.element), operandSegmentSizes=counts)

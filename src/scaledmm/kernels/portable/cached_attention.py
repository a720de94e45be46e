"""Attention in whole-tensor operations, for any target. It reads the cache only as far as the longest sequence."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from scaledmm.ir import tensors
from scaledmm.ir.types import F32, I32, INDEX, Type
from scaledmm.ir.values import Value, as_value, emit, select
from scaledmm.kernels import codecs
from scaledmm.kernels.kernel import Kernel
from scaledmm.kernels.places import clamped
from scaledmm.kernels.portable import slots
from scaledmm.ops.cached_attention import CachedAttention
from scaledmm.ops.description import Argument

_KEYS, _VALUES = range(2)  # in `scales`


def portable_kernel(op: CachedAttention) -> Kernel:
    sizes = {"keys": op.head_dim, "values": op.value_dim}
    state = {name: Argument(op.cache_dtype, (op.rows * op.slots, op.kv_heads, size)) for name, size in sizes.items()}
    return Kernel("portable", lambda _, given: _Attention(op, given).build(), state=state)


@dataclass(frozen=True)
class _Attention:
    """The letters are t for a token, h for a head of the cache, g within its group, s for a slot, and d in a head."""

    op: CachedAttention
    given: Mapping[str, Value]

    def build(self) -> list[Value]:
        op, tokens = self.op, tensors.dim(self.given["positions"], 0)
        keys, values = self._stored(tokens) if op.stores else (self.given["keys"], self.given["values"])
        if not op.reads:
            return [self.given["key"], keys, values]
        query = tensors.generate(
            [tokens, op.kv_heads, op.group, op.head_dim],
            F32,
            lambda t, h, g, d: self._rotated("query", t, h * op.group + g, d) * self._scale(_KEYS) * op.scaling,
        )
        result = self._weighted_mean(self._scores(query, keys), values)
        return [tensors.reshape(result, [tokens, op.heads * op.value_dim]), keys, values]

    def _stored(self, tokens: tensors.Size) -> tuple[Value, Value]:
        op, storage = self.op, Type(self.op.cache_dtype.storage)
        key = tensors.generate(
            [tokens, op.kv_heads, op.head_dim],
            storage,
            lambda t, h, d: self._encoded(self._rotated("key", t, h, d), _KEYS),
        )
        value = tensors.generate(
            [tokens, op.kv_heads, op.value_dim],
            storage,
            lambda t, h, d: self._encoded(self._read("value", t, h * op.value_dim + d), _VALUES),
        )
        keys = slots.stored(op, self.given, self.given["keys"], key)
        return keys, slots.stored(op, self.given, self.given["values"], value)

    def _scores(self, query: Value, keys: Value) -> Value:
        op = self.op
        last = tensors.generic(
            [(self.given["positions"], "t")],
            (tensors.full((), 0, I32), ""),
            lambda position, largest: largest.max(clamped(position, op.slots).to(I32)),
        )
        shape = [*tensors.sizes(query)[:3], tensors.extract(last).to(INDEX) + 1]

        def add(q: Value, total: Value) -> Value:
            t, h, _, s, d = map(tensors.loop_index, range(5))
            return total + q * self._cached(keys, t, s, h, d)

        def masked(score: Value) -> Value:
            if op.softcap is not None:
                score = emit("math.tanh", [score / op.softcap], F32) * op.softcap
            position, _ = slots.place(op, self.given, tensors.loop_index(0))
            age = (position + op.slots - tensors.loop_index(3)) % op.slots
            if op.biased:
                head = tensors.loop_index(1) * op.group + tensors.loop_index(2)
                score += tensors.extract(self.given["biases"], head, op.context - 1 - age)
            return select((age <= position) & (age < op.window), score, -math.inf)

        scores = tensors.generic([(query, "thgd")], (tensors.full(shape, 0.0, F32), "thgs"), add)
        return tensors.elementwise([scores], F32, masked)

    def _weighted_mean(self, scores: Value, values: Value) -> Value:
        op, rows = self.op, tensors.sizes(scores)[:3]
        largest = tensors.generic([(scores, "thgs")], (tensors.full(rows, -math.inf, F32), "thg"), Value.max)
        weights = tensors.generic(
            [(scores, "thgs"), (largest, "thg")],
            (tensors.empty(tensors.sizes(scores), F32), "thgs"),
            lambda score, top, _: emit("math.exp", [score - top], F32),
        )
        totals = tensors.generic([(weights, "thgs")], (tensors.full(rows, 0.0, F32), "thg"), Value.__add__)

        def add(weight: Value, total: Value) -> Value:
            t, h, _, d, s = map(tensors.loop_index, range(5))
            return total + weight * select(weight > 0.0, self._cached(values, t, s, h, d), 0.0)  # or any bits

        def mean(sum: Value, total: Value, top: Value, _: Value) -> Value:
            if op.sinks:
                sink = tensors.extract(self.given["sinks"], tensors.loop_index(1) * op.group + tensors.loop_index(2))
                total = total + emit("math.exp", [sink - top], F32)
            return codecs.encode(sum / total * self._scale(_VALUES), op.dtype)

        shape = [*rows, op.value_dim]
        sums = tensors.generic([(weights, "thgs")], (tensors.full(shape, 0.0, F32), "thgd"), add)
        result = tensors.empty(shape, Type(op.dtype.storage)), "thgd"
        return tensors.generic([(sums, "thgd"), (totals, "thg"), (largest, "thg")], result, mean)

    def _cached(self, cache: Value, token: Value, slot: Value, head: Value, index: Value) -> Value:
        _, sequence = slots.place(self.op, self.given, token)
        return codecs.decode(tensors.extract(cache, sequence * self.op.slots + slot, head, index), self.op.cache_dtype)

    def _rotated(self, name: str, token: Value, head: Value, index: Value) -> Value:
        first, half = head * self.op.head_dim, self.op.head_dim // 2
        own = self._read(name, token, first + index)
        if not self.op.rotates:
            return own
        partner = self._read(name, token, first + (index + half) % self.op.head_dim)
        position, _ = slots.place(self.op, self.given, token)
        cos, sin = (self._read(table, position, index) for table in ("cos", "sin"))
        return own * cos + select(index < half, 0.0 - partner, partner) * sin

    def _read(self, name: str, row: Value, column: Value) -> Value:
        return codecs.decode(tensors.extract(self.given[name], row, column), self.op.dtype)

    def _scale(self, which: int) -> Value:
        return tensors.extract(self.given["scales"], which) if self.op.scaled else as_value(1.0, F32)

    def _encoded(self, value: Value, which: int) -> Value:
        return codecs.encode(value / self._scale(which), self.op.cache_dtype)

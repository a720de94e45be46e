"""The TOSA of attention over a KV cache. Its sizes are static, so each token scores every slot, and a mask follows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scaledmm.formats.dtypes import F32, I32
from scaledmm.ir import tosa, types
from scaledmm.ir.bindings import mlir
from scaledmm.ir.values import Value, emit, scalar_attribute
from scaledmm.kernels.tosa import arithmetic
from scaledmm.kernels.tosa.arithmetic import Numbers
from scaledmm.kernels.tosa.functions import CachedTosa
from scaledmm.ops.cached_attention import CachedAttention
from scaledmm.ops.description import Argument


def caches(op: CachedAttention) -> dict[str, Argument]:
    """Each is [heads, the slots of each sequence in turn, width]."""
    widths = {"keys": op.head_dim, "values": op.value_dim}
    return {name: Argument(op.cache_dtype, (op.kv_heads, op.rows * op.slots, size)) for name, size in widths.items()}


@dataclass(frozen=True)
class _Attention:
    """Scores are [head of the cache, sequence, slot, head in its group, token], so that no cache is transposed."""

    op: CachedAttention
    given: Mapping[str, Value]
    tokens: int

    def build(self) -> tuple[Value, dict[str, Value]]:
        op, tokens = self.op, self.tokens
        positions, sequences = (Numbers(self.given[name]).to(I32) for name in ("positions", "sequences"))
        slots = positions if op.slots == op.context else positions - positions.combine("intdiv", op.slots) * op.slots
        places = _shaped(sequences * op.slots + slots, 1, tokens).value
        places = emit("tosa.tile", [places, tosa.shape([op.kv_heads, 1])], types.tensor((op.kv_heads, tokens), I32))
        query, key = self._rotated(positions, self._heads("query", op.heads), self._heads("key", op.kv_heads))
        keys = self._stored("keys", places, key)
        values = self._stored("values", places, self._heads("value", op.kv_heads))

        query = _permuted(_shaped(query, tokens, op.kv_heads, op.group, op.head_dim), 1, 3, 2, 0)
        query = self._scaled(_shaped(query, op.kv_heads, op.head_dim, op.group * tokens), "keys") * op.scaling
        scores = Numbers(tosa.matmul(tosa.cast(keys, F32), query.value, b_is_transposed=False))
        if op.softcap is not None:
            scores = (scores * (1 / op.softcap)).apply("tanh") * op.softcap
        is_seen = self._seen(*(_shaped(each, 1, 1, 1, 1, tokens) for each in (positions, sequences, slots)))
        scores = is_seen.choose(_shaped(scores, op.kv_heads, op.rows, op.slots, op.group, tokens), -math.inf)

        # What an earlier text left in a slot may be infinite, and would not vanish under a weight of 0.
        is_live = _shaped(_reduced("any", is_seen, 4), 1, op.rows * op.slots, 1)
        means = self._weighted_means(scores, is_live.choose(Numbers(values).to(F32), 0.0))
        means = _permuted(_shaped(self._scaled(means, "values"), op.heads, tokens, op.value_dim), 1, 0, 2)
        return _shaped(means, tokens, op.heads * op.value_dim).to(op.dtype).value, {"keys": keys, "values": values}

    def _heads(self, name: str, count: int) -> Numbers:
        width = self.op.value_dim if name == "value" else self.op.head_dim
        return _shaped(Numbers(self.given[name]).to(F32), self.tokens, count, width)

    def _rotated(self, positions: Numbers, *heads: Numbers) -> list[Numbers]:
        if not self.op.rotates:
            return list(heads)
        op, tokens, half = self.op, self.tokens, self.op.head_dim // 2
        rows = _shaped(positions, 1, tokens).value

        def angles(name: str) -> Numbers:
            table = tosa.reshape(self.given[name], [1, op.context, op.head_dim])
            found = emit("tosa.gather", [table, rows], types.tensor((1, tokens, op.head_dim), table.type.element))
            return _shaped(Numbers(found).to(F32), tokens, 1, 2, half)

        cos, sin = angles("cos"), angles("sin") * _listed([-1.0, 1.0], (1, 1, 2, 1), types.F32)

        def rotated(x: Numbers) -> Numbers:
            count = x.value.type.shape[1] or 0
            halves = _shaped(x, tokens, count, 2, half)
            swapped = emit("tosa.reverse", [halves.value], halves.value.type, axis=scalar_attribute(2, types.I32))
            return _shaped(halves * cos + Numbers(swapped) * sin, tokens, count, op.head_dim)

        return list(map(rotated, heads))

    def _stored(self, name: str, places: Value, new: Numbers) -> Value:
        """The cache with these [tokens, heads, width] in it, rounded to its type."""
        cache, dtype = self.given[name], self.op.cache_dtype
        if self.op.scaled:
            new = arithmetic.rounded_to(arithmetic.divide(new, self._scale(name)), dtype)
        else:
            new = new.to(dtype)
        held = tosa.dtype_of(cache.type)
        assert held is not None
        return emit("tosa.scatter", [cache, places, _permuted(new, 1, 0, 2).to(held).value], cache.type)

    def _seen(self, positions: Numbers, sequences: Numbers, own_slots: Numbers) -> Numbers:
        op = self.op
        age = own_slots - _listed(range(op.slots), (1, 1, op.slots, 1, 1), types.I32)
        age = (age < 0).choose(age + op.slots, age)
        is_own = sequences.eq(_listed(range(op.rows), (1, op.rows, 1, 1, 1), types.I32))
        return (positions.min(op.window - 1) >= age) & is_own

    def _weighted_means(self, scores: Numbers, values: Numbers) -> Numbers:
        op, queries = self.op, self.op.group * self.tokens
        scores = _shaped(scores, op.kv_heads, op.rows * op.slots, op.group, self.tokens)
        top = _reduced("max", scores, 1)
        weights = (scores - top).apply("exp")
        totals = _reduced("sum", weights, 1)
        if op.sinks:
            totals += (_shaped(Numbers(self.given["sinks"]), op.kv_heads, 1, op.group, 1) - top).apply("exp")
        weights = _permuted(_shaped(weights, op.kv_heads, op.rows * op.slots, queries), 0, 2, 1)
        sums = Numbers(tosa.matmul(weights.value, values.value, b_is_transposed=False))
        return sums * _shaped(totals, op.kv_heads, queries, 1).apply("reciprocal")

    def _scale(self, name: str) -> Numbers:
        bounds = tosa.shape([list(caches(self.op)).index(name)]), tosa.shape([1])
        return _shaped(Numbers(emit("tosa.slice", [self.given["scales"], *bounds], types.tensor((1,), F32))), 1, 1, 1)

    def _scaled(self, x: Numbers, name: str) -> Numbers:
        return x * self._scale(name) if self.op.scaled else x


def _shaped(x: Numbers, *sizes: int) -> Numbers:
    return Numbers(tosa.reshape(x.value, sizes))


def _permuted(x: Numbers, *order: int) -> Numbers:
    type = types.tensor(tuple(x.value.type.shape[axis] for axis in order), x.value.type.element)
    return Numbers(emit("tosa.transpose", [x.value], type, perms=mlir.DenseI32ArrayAttr.get(list(order))))


def _reduced(kind: str, x: Numbers, axis: int) -> Numbers:
    shape = tuple(1 if index == axis else size for index, size in enumerate(x.value.type.shape))
    type = types.tensor(shape, x.value.type.element)
    return Numbers(emit(f"tosa.reduce_{kind}", [x.value], type, axis=scalar_attribute(axis, types.I32)))


def _listed(numbers: Sequence[float], shape: tuple[int, ...], element: types.Type) -> Numbers:
    return Numbers(tosa.const(numbers, types.tensor(shape, element)))


def build(op: CachedAttention, given: Mapping[str, Value]) -> tuple[Value, dict[str, Value]]:
    return _Attention(op, given, given["query"].type.shape[0] or 0).build()


TOSA = CachedTosa(caches, build, lambda op: not (op.biased or op.only))

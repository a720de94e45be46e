"""Attention as two CPU dispatches. One rotates and fills the cache in place, and one attends with a running softmax.

For each head, the cache holds the values by position, and the keys in blocks of positions, transposed: then a
block's scores are whole vectors, and need no sums across lanes.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from scaledmm.core.layouts import ceil_div, round_up
from scaledmm.ir import tensors, vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, dispatch, scratch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, I32, INDEX, vector
from scaledmm.ir.values import Value, as_value, constant, emit, fma, select
from scaledmm.kernels import codecs
from scaledmm.kernels.kernel import Kernel
from scaledmm.ops.cached_attention import CachedAttention
from scaledmm.ops.description import Argument
from scaledmm.targets import Target

_ROWS = 4  # of queries in a tile; they share each key and value that is loaded
_SPAN = 256
_TOKENS_STORED = 32  # by one workgroup
_NO_SCORE = -3.0e38  # finite, so that a block which a row cannot see gives zeros and no NaN
# By CPU feature: the lanes of a vector, and how many vectors a row of a tile has in registers.
_REGISTERS = {"avx512f": (16, 4), "avx2": (8, 2), "neon": (4, 4), "sse2": (4, 2)}


def kernel_for(attention: CachedAttention, target: Target) -> Kernel:
    feature = next((feature for feature in _REGISTERS if feature in target.features), "sse2")
    kernel = _Kernel(attention, *_REGISTERS[feature])
    cache = Argument(attention.dtype, (attention.kv_heads * kernel.head_size,))
    return Kernel(f"{feature} f32", kernel.build, state={"keys": cache, "values": cache})


@dataclass(frozen=True)
class _Kernel:
    attention: CachedAttention
    lanes: int
    vectors: int

    @property
    def block(self) -> int:
        return self.lanes * self.vectors

    @property
    def span(self) -> int:
        """The positions of one step of the running softmax."""
        return round_up(_SPAN, self.block)

    @property
    def head_size(self) -> int:
        return round_up(self.attention.context, self.block) * self.attention.head_dim

    def build(self, symbol: str, given: Mapping[str, Value]) -> list[Value]:
        shape = tensors.sizes(given["query"])
        tokens = as_value(shape[0])
        inputs = [
            given["keys"],
            given["values"],
            given["position"],
            given["query"],
            given["key"],
            given["value"],
            given["cos"],
            given["sin"],
        ]
        grid = [ceil_div(tokens, _TOKENS_STORED)]
        query, keys, values = dispatch(f"{symbol}_store", grid, [tokens], inputs, [(shape, F32)], self._store, (0, 1))
        grid = [ceil_div(tokens * self.attention.group, _ROWS), self.attention.kv_heads]
        outputs = [(shape, given["query"].type.element)]
        inputs = [given["position"], query, keys, values]
        return [*dispatch(f"{symbol}_attend", grid, [tokens], inputs, outputs, self._attend), keys, values]

    def _start(self, tokens: Value, position: Buffer) -> Value:
        """The host has checked it, but it lies in the caller's memory, which another thread could change."""
        return position.item(0).to(INDEX, signed=True).min(self.attention.context - tokens).max(0)

    def _store(self, tokens: Value, keys: Buffer, values: Buffer, first_position: Buffer, *buffers: Buffer) -> None:
        query, key, value, cos, sin, rotated = buffers
        start = self._start(tokens, first_position)
        attention, head_dim = self.attention, self.attention.head_dim
        lanes = math.gcd(head_dim // 2, self.lanes)

        def store_token(token: Value) -> None:
            position = start + token

            def rotate(source: Buffer, at: Value, index: Value) -> dict[int, Value]:
                """A vector from each half of a head, by its offset."""
                x, y = (self._load(source, at + index + half, lanes) for half in (0, head_dim // 2))
                c, s = (self._load(table, position * head_dim + index, lanes) for table in (cos, sin))
                return {0: x * c - y * s, head_dim // 2: y * c + x * s}

            def store_query(head: Value, index: Value) -> None:
                at = (token * attention.heads + head) * head_dim
                for half, turned in rotate(query, at, index).items():
                    rotated.store(at + index + half, turned * attention.scaling)

            def store_key_and_value(head: Value, index: Value) -> None:
                at, cache = (token * attention.kv_heads + head) * head_dim, head * self.head_size
                column = cache + position // self.block * (self.block * head_dim) + position % self.block
                for half, turned in rotate(key, at, index).items():
                    values.store(cache + position * head_dim + index + half, value.load(at + index + half, lanes))
                    stored = codecs.encode(turned, attention.dtype).bitcast(keys.element)
                    for lane in range(lanes):
                        keys.store(column + (index + (half + lane)) * self.block, vectors.lane(stored, lane))

            _each(attention.heads, head_dim // 2, lanes, store_query)
            _each(attention.kv_heads, head_dim // 2, lanes, store_key_and_value)

        first = workgroup() * _TOKENS_STORED
        loop(first, tokens.min(first + _TOKENS_STORED), 1, store_token)

    def _attend(self, tokens: Value, first_position: Buffer, *buffers: Buffer) -> None:
        """A tile's rows count through the heads of a group, and then the tokens. Spare rows repeat the last."""
        attention, head_dim, group = self.attention, self.attention.head_dim, self.attention.group
        (query, keys, values, result), start = buffers, self._start(tokens, first_position)
        weights, sums = scratch(_ROWS * self.span, F32), scratch(_ROWS * head_dim, F32)
        rows = [(workgroup(0) * _ROWS + row).min(tokens * group - 1) for row in range(_ROWS)]
        places = [(row // group * attention.heads + workgroup(1) * group + row % group) * head_dim for row in rows]
        positions = [start + row // group for row in rows]
        end = positions[-1] + 1

        def add_span(first: Value, *running: Value) -> list[Value]:
            at, count = workgroup(1) * self.head_size + first * head_dim, (end - first).min(self.span)

            def score_block(offset: Value, *tops: Value) -> list[Value]:
                scores, largest = self._scores(query, places, keys, at + offset * head_dim), list(tops)
                for row in range(_ROWS):
                    for index, score in enumerate(self._masked(scores[row], positions[row] - first - offset)):
                        weights.store(offset + (row * self.span + index * self.lanes), score)
                        largest[row] = select(score > largest[row], score, largest[row])
                return largest

            earlier = running[:_ROWS]
            tops = [_largest_lane(top) for top in loop(0, count, self.block, score_block, earlier)]
            shrinks = [_exp(before - top) for before, top in zip(earlier, tops, strict=True)]
            totals = self._exponentiate(weights, count, tops, list(map(operator.mul, running[_ROWS:], shrinks)))
            self._accumulate(sums, [vectors.lane(shrink, 0) for shrink in shrinks], weights, values, at, count)
            return [*tops, *totals]

        lanes = math.gcd(head_dim, self.lanes)
        loop(0, _ROWS * head_dim, lanes, lambda at: sums.store(at, constant(0.0, vector(lanes, F32))))
        oldest = (positions[0] + 1 - attention.window).max(0) // self.block * self.block
        initial = [constant(number, vector(self.lanes, F32)) for number in (_NO_SCORE, 0.0) for _ in rows]
        totals = loop(oldest, end, self.span, add_span, initial)[_ROWS:]
        for row, (place, total) in enumerate(zip(places, totals, strict=True)):
            factor = vectors.splat(1.0 / vectors.reduce("add", total), lanes)
            for index in range(0, head_dim, lanes):
                result.store(
                    place + index, codecs.encode(sums.load(row * head_dim + index, lanes) * factor, attention.dtype)
                )

    def _scores(self, query: Buffer, places: Sequence[Value], keys: Buffer, at: Value) -> list[list[Value]]:
        def step(index: Value, *totals: Value) -> list[Value]:
            row = at + index * self.block
            loaded = [self._load(keys, row + offset, self.lanes) for offset in range(0, self.block, self.lanes)]
            return _outer_product([query.item(place + index) for place in places], loaded, totals)

        zeros = [constant(0.0, vector(self.lanes, F32))] * (_ROWS * self.vectors)
        flat = loop(0, self.attention.head_dim, 1, step, zeros)
        return [flat[row * self.vectors : (row + 1) * self.vectors] for row in range(_ROWS)]

    def _masked(self, scores: Sequence[Value], age_of_first: Value) -> list[Value]:
        """Hides later positions, whose keys may be any bits, and those that have left the window."""
        first, masked = vectors.splat(age_of_first.to(I32, signed=True), self.lanes), []
        for index, score in enumerate(scores):
            age = first - constant(range(index * self.lanes, (index + 1) * self.lanes), first.type)
            masked.append(select((age >= 0) & (age < self.attention.window), score, -math.inf))
        return masked

    def _exponentiate(
        self, weights: Buffer, count: Value, tops: Sequence[Value], totals: Sequence[Value]
    ) -> list[Value]:
        """Turns each row's scores into the softmax's numerators, and adds them to its total."""

        def step(offset: Value, *totals: Value) -> list[Value]:
            places = [offset + row * self.span for row in range(_ROWS)]
            terms = [_exp(weights.load(at, self.lanes) - top) for at, top in zip(places, tops, strict=True)]
            for at, term in zip(places, terms, strict=True):
                weights.store(at, term)
            return list(map(operator.add, totals, terms))

        return loop(0, count, self.lanes, step, totals)

    def _accumulate(
        self, sums: Buffer, shrinks: Sequence[Value], weights: Buffer, values: Buffer, at: Value, count: Value
    ) -> None:
        """`sums = sums * shrinks + weights @ values`, over the first `count` positions of a span."""
        head_dim = self.attention.head_dim
        lanes = math.gcd(head_dim, self.lanes)

        def add_columns(columns: range) -> None:
            def step(position: Value, *totals: Value) -> list[Value]:
                loaded = [self._load(values, at + position * head_dim + column, lanes) for column in columns]
                factors = [weights.item(position + row * self.span) for row in range(_ROWS)]
                return _outer_product(factors, loaded, totals)

            cells = [(row * head_dim + column, shrinks[row]) for row in range(_ROWS) for column in columns]
            shrunk = [sums.load(cell, lanes) * vectors.splat(shrink, lanes) for cell, shrink in cells]
            for (cell, _), total in zip(cells, loop(0, count, 1, step, shrunk), strict=True):
                sums.store(cell, total)

        for first in range(0, head_dim, lanes * self.vectors):
            add_columns(range(first, min(head_dim, first + lanes * self.vectors), lanes))

    def _load(self, buffer: Buffer, at: Size, lanes: int) -> Value:
        return codecs.decode(buffer.load(at, lanes), self.attention.dtype)


def _largest_lane(values: Value) -> Value:
    return vectors.splat(vectors.reduce("maxnumf", values), vectors.lanes_of(values))


def _exp(x: Value) -> Value:
    return emit("math.exp", [x], x.type)


def _outer_product(column: Sequence[Value], row: Sequence[Value], totals: Sequence[Value]) -> list[Value]:
    splats = [vectors.splat(scalar, vectors.lanes_of(row[0])) for scalar in column]
    return [fma(x, y, total) for (x, y), total in zip(itertools.product(splats, row), totals, strict=True)]


def _each(heads: int, size: int, step: int, body: Callable[[Value, Value], None]) -> None:
    loop(0, heads, 1, lambda head: loop(0, size, step, lambda index: body(head, index)))

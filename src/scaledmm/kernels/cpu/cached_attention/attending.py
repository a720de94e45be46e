"""The second step: a tile of queries attends to one head of the cache, with a running softmax."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import vectors
from scaledmm.ir.control import loop, when
from scaledmm.ir.dispatch import scratch, workgroup
from scaledmm.ir.types import F32, I32, vector
from scaledmm.ir.values import Value, constant, emit, fma, select
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.cached_attention.layout import SPAN, Layout
from scaledmm.kernels.cpu.matmul.plan import LINE
from scaledmm.kernels.cpu.named_buffers import Buffers, position_of, sequence_of
from scaledmm.kernels.cpu.softmax import exp_of_nonpositive
from scaledmm.ops.cached_attention import SPARE_BIASES

ROWS = 4  # of queries in a tile; they share each key and value that is loaded
_KEYS_AHEAD = 1024  # elements
_NO_SCORE = -3.0e38  # finite, so that a block which a row cannot see gives zeros and no NaN


class Tile:
    """Its rows count through the heads of a group, and then the tokens."""

    def __init__(self, layout: Layout, buffers: Buffers) -> None:
        self.layout, self.op, self.lanes, self.buffers = layout, layout.op, layout.lanes, buffers
        self.value_lanes = math.gcd(self.op.value_dim, self.lanes)
        self.weights, self.sums = scratch(ROWS * SPAN, F32), scratch(ROWS * self.op.value_dim, F32)

    def attend(self, tokens: Value) -> None:
        """Each sequence in the tile takes a turn, in which the rows of the others repeat one of its own."""
        op, first = self.op, workgroup(0) * ROWS
        rows = [(first + row).min(tokens * op.group - 1) for row in range(ROWS)]
        first_token = first // op.group

        def turn(token: Value) -> None:
            sequence, leader = sequence_of(op, self.buffers, token), first.max(token * op.group)
            earlier = sequence_of(op, self.buffers, token.max(1) - 1)
            own = [select(sequence_of(op, self.buffers, row // op.group).eq(sequence), row, leader) for row in rows]
            when(token.eq(first_token) | sequence.ne(earlier), lambda: self._attend_rows(sequence, leader, own))

        loop(first_token, rows[-1] // op.group + 1, 1, turn)

    def _attend_rows(self, sequence: Value, leader: Value, rows: Sequence[Value]) -> None:
        op, block = self.op, self.layout.block
        heads = [workgroup(1) * op.group + row % op.group for row in rows]
        places = [row // op.group * op.heads + head for row, head in zip(rows, heads, strict=True)]
        positions = [position_of(op, self.buffers, row // op.group) for row in rows]
        oldest = (position_of(op, self.buffers, leader // op.group) + 1 - op.window).max(0) // block * block
        end = positions[0].max(positions[1]).max(positions[2].max(positions[3])) + 1

        def add_span(first: Value, *running: Value) -> list[Value]:
            slot = self.layout.slot(sequence, workgroup(1), first)
            start, stop = (oldest - first).max(0), (end - first).min(SPAN)

            def score_block(offset: Value, *tops: Value) -> list[Value]:
                scores, largest = self._scores(places, slot + offset), list(tops)
                for row in range(ROWS):
                    age = positions[row] - first - offset
                    for index, score in enumerate(self._masked(self._biased(scores[row], heads[row], age), age)):
                        self.weights.store(offset + (row * SPAN + index * self.lanes), score)
                        largest[row] = select(score > largest[row], score, largest[row])
                return largest

            earlier = running[:ROWS]
            tops = [_largest_lane(top) for top in loop(start, stop, block, score_block, earlier)]
            shrinks = [self._exp(before - top) for before, top in zip(earlier, tops, strict=True)]
            totals = self._exponentiate(start, stop, tops, list(map(operator.mul, running[ROWS:], shrinks)))
            self._accumulate([vectors.lane(shrink, 0) for shrink in shrinks], slot, start, stop)
            return [*tops, *totals]

        zeros = constant(0.0, vector(self.value_lanes, F32))
        loop(0, ROWS * op.value_dim, self.value_lanes, lambda at: self.sums.store(at, zeros))
        totals = loop(oldest // SPAN * SPAN, end, SPAN, add_span, self._initial(heads))[ROWS:]
        for row, (place, total) in enumerate(zip(places, totals, strict=True)):
            self._finish(row, place, vectors.reduce("add", total))

    def _initial(self, heads: Sequence[Value]) -> list[Value]:
        """Each row's largest score, and then its total, whose lanes add up. A sink is the first score."""
        type = vector(self.lanes, F32)
        if not self.op.sinks:
            return [constant(number, type) for number in (_NO_SCORE, 0.0) for _ in heads]
        sinks = [vectors.splat(self.buffers["sinks"].item(head).max(_NO_SCORE), self.lanes) for head in heads]
        return sinks + [constant(1 / self.lanes, type)] * ROWS

    def _scores(self, places: Sequence[Value], slot: Value) -> list[list[Value]]:
        block, count, head_dim = self.layout.block, self.layout.vectors, self.op.head_dim
        values = ceil_div(block * self.op.value_dim, head_dim)  # the block's, shared out among the steps

        def step(index: Value, *totals: Value) -> list[Value]:
            row = slot * head_dim + index * block
            self._prefetch("keys", row + _KEYS_AHEAD, block)
            self._prefetch("values", slot * self.op.value_dim + index * values, values)
            loaded = [self._cached("keys", row + offset, self.lanes) for offset in range(0, block, self.lanes)]
            column = [self.buffers["scaled_query"].item(place * head_dim + index) for place in places]
            return _outer_product(column, loaded, totals)

        flat = loop(0, head_dim, 1, step, [constant(0.0, vector(self.lanes, F32))] * (ROWS * count))
        if (cap := self.op.softcap) is not None:
            flat = [emit("math.tanh", [score / cap], score.type) * cap for score in flat]
        return [flat[row * count : (row + 1) * count] for row in range(ROWS)]

    def _biased(self, scores: Sequence[Value], head: Value, age_of_first: Value) -> Sequence[Value]:
        if not (op := self.op).biased:
            return scores
        first = head * (op.context + SPARE_BIASES) + (op.context - 1) - age_of_first.max(0)
        return [x + self.buffers["biases"].load(first + i * self.lanes, self.lanes) for i, x in enumerate(scores)]

    def _masked(self, scores: Sequence[Value], age_of_first: Value) -> list[Value]:
        """Hides later positions, whose keys may be any bits, and those that have left the window."""
        first, masked = vectors.splat(age_of_first.to(I32, signed=True), self.lanes), []
        for index, score in enumerate(scores):
            age = first - constant(range(index * self.lanes, (index + 1) * self.lanes), first.type)
            masked.append(select((age >= 0) & (age < self.op.window), score, -math.inf))
        return masked

    def _exponentiate(self, start: Value, stop: Value, tops: Sequence[Value], totals: Sequence[Value]) -> list[Value]:
        """Turns each row's scores into the softmax's numerators, and adds them to its total."""

        def step(offset: Value, *totals: Value) -> list[Value]:
            places = [offset + row * SPAN for row in range(ROWS)]
            terms = [self._exp(self.weights.load(at, self.lanes) - top) for at, top in zip(places, tops, strict=True)]
            for at, term in zip(places, terms, strict=True):
                self.weights.store(at, term)
            return list(map(operator.add, totals, terms))

        return loop(start, stop, self.lanes, step, totals)

    def _accumulate(self, shrinks: Sequence[Value], slot: Value, start: Value, stop: Value) -> None:
        """`sums = sums * shrinks + weights @ values`, over a part of the span that begins at `slot`."""
        value_dim, lanes = self.op.value_dim, self.value_lanes

        def add_columns(columns: range) -> None:
            def step(offset: Value, *totals: Value) -> list[Value]:
                loaded = [self._cached("values", (slot + offset) * value_dim + column, lanes) for column in columns]
                return _outer_product([self.weights.item(offset + row * SPAN) for row in range(ROWS)], loaded, totals)

            cells = [(row * value_dim + column, shrinks[row]) for row in range(ROWS) for column in columns]
            shrunk = [self.sums.load(cell, lanes) * vectors.splat(shrink, lanes) for cell, shrink in cells]
            for (cell, _), total in zip(cells, loop(start, stop, 1, step, shrunk), strict=True):
                self.sums.store(cell, total)

        for first in range(0, value_dim, lanes * self.layout.vectors):
            add_columns(range(first, min(value_dim, first + lanes * self.layout.vectors), lanes))

    def _finish(self, row: int, place: Value, total: Value) -> None:
        op, lanes = self.op, self.value_lanes
        factor = vectors.splat(self.buffers["scales"].item(1) / total if op.scaled else 1.0 / total, lanes)

        def store(index: Value) -> None:
            mean = self.sums.load(index + row * op.value_dim, lanes) * factor
            self.buffers["result"].store(place * op.value_dim + index, codecs.encode(mean, op.dtype))

        loop(0, op.value_dim, lanes, store)

    def _exp(self, x: Value) -> Value:
        """A subnormal weight is 0, since some cores multiply by one very slowly."""
        return exp_of_nonpositive(self.layout.isa, x)

    def _prefetch(self, name: str, at: Value, count: int) -> None:
        """Between two tokens, the weights push the cache out to memory."""
        for line in range(0, count, LINE * 8 // self.op.cache_dtype.bits):
            self.buffers[name].prefetch(at + line, level=1 if name == "keys" else 2)

    def _cached(self, name: str, at: Value, lanes: int) -> Value:
        return codecs.decode(self.buffers[name].load(at, lanes), self.op.cache_dtype)


def _largest_lane(values: Value) -> Value:
    return vectors.splat(vectors.reduce("maxnumf", values), vectors.lanes_of(values))


def _outer_product(column: Sequence[Value], row: Sequence[Value], totals: Sequence[Value]) -> list[Value]:
    splats = [vectors.splat(scalar, vectors.lanes_of(row[0])) for scalar in column]
    return [fma(x, y, total) for (x, y), total in zip(itertools.product(splats, row), totals, strict=True)]

"""One workgroup of attention: some queries of one head against all their keys, with a running softmax."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from scaledmm.formats.dtypes import BOOL
from scaledmm.formats.layouts import ceil_div, round_up
from scaledmm.ir import vectors
from scaledmm.ir.control import loop, when
from scaledmm.ir.dispatch import Buffer, scratch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, I32, vector
from scaledmm.ir.values import Value, constant, select
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.access import load_up_to, store_clipped
from scaledmm.kernels.cpu.attention.packing import Panels
from scaledmm.kernels.cpu.attention.stacks import Stack
from scaledmm.kernels.cpu.gemm import multiply_tile, tile_height
from scaledmm.kernels.cpu.softmax import exp_of_nonpositive, larger, largest_lane
from scaledmm.ops.attention import Attention
from scaledmm.targets.cpu import STACK_BYTES

_SPAN = 256  # keys in one step of the running softmax
_TALLEST = 8  # rows of a tile. These keep the multipliers busy, and divide the usual lengths
_MOST_QUERIES = 64  # of one workgroup, which share each span of keys while it is in the cache
_SPILLS = 8192  # bytes of the stack that are left to the compiler


def queries_at_once(panels: Panels, queries: Size) -> int:
    """Whole tiles, as far as the stack holds their state. It is 0 if the heads are too large for one."""
    height = min(_TALLEST, tile_height(panels.engine.isa, queries))
    room = (STACK_BYTES - _SPILLS) // 4 - height * _SPAN
    each = panels.padded_words + panels.value_columns + 2 * panels.lanes
    return min(_MOST_QUERIES, room // each) // height * height


class Queries:
    """Queries past the last repeat it, and are not stored."""

    def __init__(
        self, attention: Attention, panels: Panels, stacks: Mapping[str, Stack], buffers: Mapping[str, Buffer]
    ) -> None:
        self.attention, self.panels, self.stacks, self.buffers = attention, panels, stacks, buffers
        whole, self.isa = stacks["result"], panels.engine.isa
        self.matrices = {name: stack.matrix_for(workgroup(1), whole) for name, stack in stacks.items()}
        self.height, self.keys = min(_TALLEST, tile_height(self.isa, whole.rows)), stacks["key"].rows
        most = queries_at_once(panels, whole.rows)
        self.first = workgroup(0) * most
        self.count = (whole.rows - self.first).min(most)
        self.heads = scratch(most * panels.padded_words, I32)
        self.sums = scratch(most * panels.value_columns, F32)  # of the values, by their weights so far
        self.tops = scratch(most * panels.lanes, F32)  # the largest score so far, in every lane
        self.totals = scratch(most * panels.lanes, F32)  # of the weights, lane by lane
        self.scores = scratch(self.height * _SPAN, F32)  # of one tile and one span, and then their weights

    def attend(self) -> None:
        def add_span(start: Value) -> None:
            loop(0, self.count, self.height, functools.partial(self._add_span, start))

        loop(0, round_up(self.count, self.height), 1, self._start)
        loop(0, self._keys_seen(self.count - 1), _SPAN, add_span)
        loop(0, self.count, 1, self._finish)

    def _query(self, row: Value) -> Value:
        return self.first + row.min(self.count - 1)

    def _keys_seen(self, row: Value) -> Size:
        return (self._query(row) + 1).min(self.keys) if self.attention.causal else self.keys

    def _full(self, number: float, lanes: int = 0) -> Value:
        return constant(number, vector(lanes or self.panels.lanes, F32))

    def _start(self, row: Value) -> None:
        panels, lanes = self.panels, self.panels.lanes
        source = self.stacks["query"].row_at(self.matrices["query"], self._query(row))
        self.stacks["query"].prefetch(self.buffers["query"], self.matrices["query"] + 1, self._query(row))
        self.stacks["result"].prefetch(self.buffers["result"], workgroup(1), self._query(row))
        heads, sums = self.heads.window(row * panels.padded_words), self.sums.window(row * panels.value_columns)
        loop(0, panels.head_words, lanes, lambda at: heads.store(at, panels.head(self.buffers["query"], source, at)))
        loop(0, panels.value_columns, lanes, lambda at: sums.store(at, self._full(0.0)))
        self.tops.store(row * lanes, self._full(-math.inf))
        self.totals.store(row * lanes, self._full(0.0))

    def _add_span(self, start: Value, first_row: Value) -> None:
        rows = [first_row + index for index in range(self.height)]
        length = (self._keys_seen(rows[-1]) - start).min(_SPAN)

        def add() -> None:
            self._score(rows, start, length)
            shrinks = self._exponentiate(rows, length, self._mask(rows, start, length))
            self._weigh(rows, start, length, shrinks)

        when(length > 0, add)

    def _score(self, rows: Sequence[Value], start: Value, length: Value) -> None:
        panels = self.panels
        heads, zeros = [row * panels.padded_words for row in rows], [self._full(0.0, panels.panel)] * self.height

        def score_panel(key: Value) -> None:
            keys = self.buffers["key"].window(panels.keys_at(self.matrices["key"], start + key, self.keys))
            for index, sums in enumerate(
                multiply_tile(panels.engine, zeros, self.heads, heads, keys, panels.head_words)
            ):
                self.scores.store(key + index * _SPAN, sums)

        loop(0, length, panels.panel, score_panel)

    def _mask(self, rows: Sequence[Value], start: Value, length: Value) -> list[Value]:
        """Scales and masks the scores, and returns each row's largest so far."""
        lanes = self.panels.lanes

        def step(ragged: bool, key: Value, *tops: Value) -> list[Value]:
            found = []
            for index, (row, top) in enumerate(zip(rows, tops, strict=True)):
                score = self.scores.load(key + index * _SPAN, lanes) * self.attention.scale
                if self.attention.mask:
                    score += self._bias(row, start + key, ragged)
                if ragged:
                    score = select(vectors.first_lanes(self._keys_seen(row) - start - key, lanes), score, -math.inf)
                self.scores.store(key + index * _SPAN, score)
                found.append(larger(score, top))
            return found

        whole = (self._keys_seen(rows[0]) - start).max(0).min(length) // lanes * lanes
        tops = loop(
            0, whole, lanes, functools.partial(step, False), [self.tops.load(row * lanes, lanes) for row in rows]
        )
        return list(map(largest_lane, loop(whole, length, lanes, functools.partial(step, True), tops)))

    def _bias(self, row: Value, key: Value, ragged: bool) -> Value:
        """What the mask adds to one register of scores. Eager adds a boolean one too, so a NaN shows through it."""
        assert self.attention.mask is not None
        stack, mask, lanes = self.stacks["mask"], self.buffers["mask"], self.panels.lanes
        start = stack.row_at(self.matrices["mask"], self._query(row).min(stack.rows - 1))
        if self.attention.mask.shape[-1] == 1:
            stored = vectors.splat(mask.item(start), lanes)
        else:
            stored = load_up_to(mask, start, key, lanes, stack.columns) if ragged else mask.load(start + key, lanes)
        if self.attention.mask.dtype == BOOL:
            return select(stored.to(I32).eq(0), -math.inf, self._full(0.0))
        return codecs.decode(stored, self.attention.mask.dtype)

    def _exponentiate(self, rows: Sequence[Value], length: Value, tops: Sequence[Value]) -> list[Value]:
        """Turns the scores into weights. Returns the factor by which each row's earlier sums shrink."""
        lanes, depth = self.panels.lanes, self.panels.engine.depth
        shifts = [select(top.eq(-math.inf), 0.0, top) for top in tops]  # so that a row with no key yet has no NaN
        earlier = [self.tops.load(row * lanes, lanes) for row in rows]
        shrinks = [exp_of_nonpositive(self.isa, top - shift) for top, shift in zip(earlier, shifts, strict=True)]
        for index, row in enumerate(rows):
            scores, shift = self.scores.window(index * _SPAN), shifts[index]

            def step(key: Value, total: Value, scores: Buffer = scores, shift: Value = shift) -> list[Value]:
                weights = exp_of_nonpositive(self.isa, scores.load(key, lanes) - shift)
                words = weights if depth == 1 else self.isa.to_bfloat16(weights)
                scores.store(key // depth, vectors.reinterpret(words, F32))
                return [total + weights]

            (total,) = loop(0, length, lanes, step, [self.totals.load(row * lanes, lanes) * shrinks[index]])
            self.totals.store(row * lanes, total)
            self.tops.store(row * lanes, tops[index])
        return shrinks

    def _weigh(self, rows: Sequence[Value], start: Value, length: Value, shrinks: Sequence[Value]) -> None:
        panels, weights = self.panels, range(0, self.height * _SPAN, _SPAN)
        words, zeros = ceil_div(length, panels.engine.depth), [self._full(0.0, panels.panel)] * self.height

        def add_panel(column: Value) -> None:
            values = self.buffers["value"].window(panels.values_at(self.matrices["value"], column, start, self.keys))
            tile = multiply_tile(panels.engine, zeros, self.scores, weights, values, words)
            for row, shrink, sums in zip(rows, shrinks, tile, strict=True):
                at = row * panels.value_columns + column
                self.sums.store(at, self.sums.load(at, panels.panel) * vectors.concatenate([shrink, shrink]) + sums)

        loop(0, panels.value_columns, panels.panel, add_panel)

    def _finish(self, row: Value) -> None:
        """A row that sees no key gives zeros, as in eager."""
        panels, lanes = self.panels, self.panels.lanes
        total = vectors.reduce("add", self.totals.load(row * lanes, lanes))
        factor = vectors.splat(select(total.eq(0.0), 0.0, 1.0 / total), lanes)
        start = self.stacks["result"].row_at(workgroup(1), self.first + row)

        def store(at: Value) -> None:
            mean = codecs.encode(self.sums.load(row * panels.value_columns + at, lanes) * factor, panels.dtype)
            store_clipped(self.buffers["result"], start, at, mean, panels.value_dim)

        loop(0, panels.value_dim, lanes, store)

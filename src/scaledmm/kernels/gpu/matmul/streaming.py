"""The matmul for few rows, where B must be decoded. Its time is that of reading B.

A lane loads a run of one row of B, 16 bytes at a time, decodes it in registers and gives it to the unit with the same
run of A. So B's plain rows are already in the order of the unit's fragments, and nothing passes through shared memory
but the warps' sums.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scaledmm.formats.dtypes import DType
from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import control, vectors
from scaledmm.ir.dispatch import Buffer, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, I16, I32
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels import codecs
from scaledmm.kernels.gpu import grids, threads
from scaledmm.kernels.gpu.matmul import fragments
from scaledmm.kernels.gpu.matmul.decoders import decoded_pairs, lead, six_bits_to_bytes, times_block_scales
from scaledmm.kernels.gpu.matmul.operands import DeviceOperand, storage
from scaledmm.kernels.gpu.matmul.plan import ScalePlacement
from scaledmm.kernels.gpu.matmul.product import Product
from scaledmm.kernels.kernel import Rows

_RUN, _LOAD_BYTES = 32, 16


def build(product: Product) -> Value:
    plan, tile, unit, (m, n) = product.plan, product.tile, fragments.of(product.gpu), product.sizes
    # A block's sum must be whole before it is scaled, so one step of a warp stays within a block.
    run = math.gcd(_RUN, plan.summed_block // unit.groups)
    steps = plan.padded_k // (run * unit.groups)
    splits, tokens = product.splits(steps), unit.tokens if product.rows is Rows.ONE else tile.y
    block, terms = threads.Block(product.gpu, tile.warps), [x for x in product.terms() if splits == 1 or x.leads]
    sides = [_tensors(product, side) for side in (product.a, product.b)]
    inputs = [*sides[0], *sides[1], *(term.tensor for term in terms)]

    def body(rows: Size, columns: Size, *buffers: Buffer) -> None:
        given = iter(buffers)
        a, b, rest = *([next(given) for _ in side] for side in sides), list(given)
        per_row = ceil_div(as_value(columns), tile.x).max(1)
        first = workgroup(0) // per_row * tokens, workgroup(0) % per_row * tile.x
        both = _Side(product.a, *a), _Side(product.b, *b)

        def gain(column: Value, k: Value) -> Value | None:
            if not plan.leads_with_scale:
                return None
            if plan.sums_blocks:
                return lead(both[1].scale(column, k // (plan.block or 1)))
            return lead(codecs.decode(rest[0].item(0 if terms[0].axis is None else column), terms[0].dtype))

        warp = _Warp(product, unit, block, *both, (rows, columns), first, run, gain)

        def store(row: Value, column: Value, total: Value) -> None:
            if splits == 1:
                total = product.finished(total, terms, lambda i, at: rest[i].item(at), row, column)
            rest[-1].store((workgroup(1) * rows + row) * columns + column, total)

        has_work = (first[0] < rows) & (first[1] < columns)
        control.when(has_work, lambda: warp.run(tokens, steps, splits, store))

    output = ([m, n], storage(plan.matmul.result)) if splits == 1 else ([splits, m, n], F32)
    name = grids.kernel_name("few_rows", plan, tile, tokens, splits, [value.type for value in inputs])
    grid = [grids.blocks(n, tile.x, "N") * grids.blocks(m, tokens, "M"), grids.blocks(splits)]
    (result,) = block.launch(name, grid, [m, n], inputs, [output], body)
    return result if splits == 1 else product.from_partial_sums(result)


def _tensors(product: Product, side: DeviceOperand) -> list[Value]:
    along_k = product.plan.scaling(side.operand) in (ScalePlacement.ELEMENTS, ScalePlacement.BLOCK_SUMS)
    return [side.elements, side.scales] if along_k and side.scales is not None else [side.elements]


@dataclass(frozen=True)
class _Side:
    of: DeviceOperand
    elements: Buffer
    scales: Buffer | None = None

    def words(self, row: Value, k: Value, count: int) -> list[Value]:
        """`count` values from the `k`-th on. Those of six bits come one to a byte."""
        element, width = self.of.operand.element, self.of.elements.type.shape[1] or 0
        size, first = element.stored_size(count), row * width + element.stored_size(k)
        at_once = math.gcd(size, _LOAD_BYTES * 8 // self.elements.element.bits)
        loaded = [self.elements.load_aligned(first + i, at_once) for i in range(0, size, at_once)]
        part = I32 if at_once * self.elements.element.bits >= 32 else I16
        parts = [vectors.reinterpret(each, part) for each in loaded]
        found = [vectors.lane(each, i) for each in parts for i in range(vectors.lanes_of(each))]
        return six_bits_to_bytes(found) if element.bits == 6 else found

    def stored_scale(self, row: Value, block: Value) -> tuple[Value, DType]:
        assert self.scales is not None and self.of.scales is not None and self.of.operand.scale is not None
        return self.scales.item(row * (self.of.scales.type.shape[1] or 0) + block), self.of.operand.scale.dtype

    def scale(self, row: Value, block: Value) -> Value:
        return codecs.decode(*self.stored_scale(row, block))


@dataclass(frozen=True)
class _Warp:
    product: Product
    unit: fragments.Fragments
    block: threads.Block
    a: _Side
    b: _Side
    sizes: tuple[Size, Size]
    first: tuple[Value, Value]  # the block's first rows of A and of B
    run_length: int
    gain: Callable[[Value, Value], Value | None]  # by which a row of B is decoded, at a place along K

    def run(self, tokens: int, steps: int, splits: int, store: Callable[[Value, Value, Value], None]) -> None:
        tile, lanes, thread = self.product.tile, self.block.gpu.lanes, self.block.thread()
        lane, warp, sharers = thread % lanes, thread // lanes, splits * tile.warps
        corners = [(i, j) for i in range(0, tokens, self.unit.tokens) for j in range(0, tile.x, fragments.WEIGHTS)]
        places = [(row + i, column + j) for i, j in corners for row, column in self.unit.sums(lane)]
        unrolled = min(tile.stages, ceil_div(steps, sharers))

        def advance(first: Value, *sums: Value) -> list[Value]:
            for step in (first + i * sharers for i in range(unrolled)):
                added = self._step(step.min(steps - 1), lane, corners, places, sums)
                even = steps % (sharers * unrolled) == 0
                sums = tuple(
                    new if even else select(step < steps, new, old) for new, old in zip(added, sums, strict=True)
                )
            return list(sums)

        # 1. The warps of all the splits take K's steps in turn.
        zeros = [as_value(0.0, F32)] * len(places)
        sums = control.loop(warp * splits + workgroup(1), steps, sharers * unrolled, advance, zeros)
        # 2. They leave their sums in shared memory.
        size = tokens * tile.x
        exchange = threads.shared(tile.warps * size, F32)
        for (row, column), total in zip(places, sums, strict=True):
            exchange.store(warp * size + row * tile.x + column, total)
        threads.barrier()

        # 3. Each thread adds up some results, in the order of the warps.
        def finish(place: Value) -> None:
            row, column = self.first[0] + place // tile.x, self.first[1] + place % tile.x
            total = functools.reduce(operator.add, (exchange.item(place + i * size) for i in range(tile.warps)))
            control.when((row < self.sizes[0]) & (column < self.sizes[1]), lambda: store(row, column, total))

        control.loop(thread, size, self.block.threads, finish)

    def _row(self, side: int, offset: Value) -> Value:
        """Rows past the end read the last row, which keeps branches out of the loop."""
        return (self.first[side] + offset).min(self.sizes[side] - 1)

    def _step(
        self,
        step: Value,
        lane: Value,
        corners: Sequence[tuple[int, int]],
        places: Sequence[tuple[Value, Value]],
        sums: Sequence[Value],
    ) -> list[Value]:
        plan, unit, each = self.product.plan, self.unit, len(places) // len(corners)
        assert plan.decoded is not None
        k = (step * unit.groups + unit.group(lane)) * self.run_length
        tokens = functools.cache(lambda i: self.a.words(self._row(0, unit.token(lane) + i), k, self.run_length))
        weights = functools.cache(lambda j: [self._decoded(self._row(1, row + j), k) for row in unit.weights(lane)])
        added: list[Value] = []
        for i, j in corners:
            own = [as_value(0.0, F32)] * each if plan.sums_blocks else sums[len(added) : len(added) + each]
            for first in range(0, self.run_length // 2, unit.words):
                part = slice(first, first + unit.words)
                own = unit.multiply(plan.decoded, [row[part] for row in weights(j)], tokens(i)[part], own)
            added += own
        if not plan.sums_blocks:
            return added
        block = step * (unit.groups * self.run_length) // (plan.block or 1)
        return [old + self._scaled(new, at, block) for old, new, at in zip(sums, added, places, strict=True)]

    def _decoded(self, row: Value, k: Value) -> list[Value]:
        plan, operand = self.product.plan, self.b.of.operand
        assert plan.decoded is not None
        words, block = self.b.words(row, k, self.run_length), plan.block or 1
        folds, shares = plan.scaling(operand) is ScalePlacement.ELEMENTS, math.gcd(block, self.run_length)
        scale = functools.cache(lambda offset: self.b.scale(row, (k + offset) // block) * plan.shift if folds else None)
        pairs, gain = [], self.gain(row, k)
        for offset, word in zip(range(0, self.run_length, self.run_length // len(words)), words, strict=True):
            pairs += decoded_pairs(
                word, operand.element, plan.decoded, scale(offset - offset % shares), gain, self.block.gpu.backend
            )
        return pairs

    def _scaled(self, block_sum: Value, place: tuple[Value, Value], block: Value) -> Value:
        scales = [
            side.stored_scale(self._row(axis, place[axis]), block)
            for axis, side in enumerate((self.a, self.b))
            if self.product.plan.scaling(side.of.operand) is ScalePlacement.BLOCK_SUMS
        ]
        return times_block_scales(self.product.plan, block_sum, scales)

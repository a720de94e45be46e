"""The likeliest token of each row of logits."""

from __future__ import annotations

from collections.abc import Callable

from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import control, tensors
from scaledmm.ir.dispatch import Buffer, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I32
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels.gpu import grids
from scaledmm.kernels.gpu.threads import Block
from scaledmm.targets.gpu import Gpu

_WARPS, _LOGITS_OF_A_BLOCK = 4, 2048
_HIGHEST, _INFINITY = 0x7FFFFFFF, 0x7F800000


def likeliest(logits: Value, gpu: Gpu) -> Value:
    """Of float32 [rows, vocabulary]: the index of each row's first largest, or -1 if that is NaN or infinite.

    One launch finds the best of each part of a row, so that the whole GPU reads it, and another the best of those.
    """
    rows, vocabulary = tensors.sizes(logits)
    assert isinstance(vocabulary, int)
    parts, wide, narrow = ceil_div(vocabulary, _LOGITS_OF_A_BLOCK), Block(gpu, _WARPS), Block(gpu, 1)

    def in_parts(rows: Size, logits: Buffer, ranks: Buffer, tokens: Buffer) -> None:
        row, part = workgroup(0), workgroup(1)

        def candidate(index: Value) -> tuple[Value, Value]:
            token = (part * _LOGITS_OF_A_BLOCK + index).min(vocabulary - 1)
            return _rank(logits.item(row * vocabulary + token)), token.to(I32)

        def store(rank: Value, token: Value) -> None:
            ranks.store(row * parts + part, rank)
            tokens.store(row * parts + part, token)

        control.when(row < rows, lambda: _best(wide, min(vocabulary, _LOGITS_OF_A_BLOCK), candidate, store))

    def overall(rows: Size, ranks: Buffer, tokens: Buffer, chosen: Buffer) -> None:
        row = workgroup(0)

        def candidate(index: Value) -> tuple[Value, Value]:
            at = row * parts + index.min(parts - 1)
            return ranks.item(at), tokens.item(at)

        def store(rank: Value, token: Value) -> None:
            chosen.store(row, select((rank < _INFINITY) & (rank > -_INFINITY), token, -1))

        control.when(row < rows, lambda: _best(narrow, parts, candidate, store))

    grid = [grids.blocks(rows, name="wanted"), grids.blocks(parts)]
    first, second = (grids.kernel_name(name, str(logits.type)) for name in ("greedy_parts", "greedy"))
    best = wide.launch(first, grid, [rows], [logits], [([rows, parts], I32)] * 2, in_parts)
    return narrow.launch(second, grid[:1], [rows], best, [([rows], I32)], overall)[0]


def _rank(logit: Value) -> Value:
    """An integer in the floats' order. Both zeros are equal, and NaN is the highest."""
    bits = logit.bitcast(I32)
    magnitude = bits & _HIGHEST
    return select(magnitude > _INFINITY, _HIGHEST, select(bits < 0, 0 - magnitude, magnitude))


def _best(
    block: Block, count: int, candidate: Callable[[Value], tuple[Value, Value]], store: Callable[[Value, Value], None]
) -> None:
    """Stores the highest rank, and its first token. Tokens ascend with the index, which may pass `count`."""
    thread = block.thread()
    rank, token = candidate(thread)
    for start in range(block.threads, count, block.threads):
        later_rank, later_token = candidate(thread + start)
        rank, token = rank.max(later_rank), select(later_rank > rank, later_token, token)
    highest = block.across_threads(rank, Value.max)
    first = block.across_threads(select(rank.eq(highest), token, as_value(_HIGHEST, I32)), Value.min)
    control.when(thread.eq(0), lambda: store(highest, first))

"""The first step: puts the new keys and values in the cache, and gives the scaled queries in float32."""

from __future__ import annotations

import math

from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.values import Value
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.cached_attention.layout import Layout
from scaledmm.kernels.cpu.named_buffers import Buffers, position_of, sequence_of

TOKENS = 32  # of one workgroup


def store(layout: Layout, buffers: Buffers, first: Size, last: Size) -> None:
    """Of the workgroup's head of the cache, and the queries that share it."""
    loop(first, last, 1, lambda token: _store_token(layout, buffers, token, workgroup(1)))


def _store_token(layout: Layout, buffers: Buffers, token: Value, head: Value) -> None:
    op, keys = layout.op, buffers["keys"]
    position, sequence = position_of(op, buffers, token), sequence_of(op, buffers, token)
    width = op.head_dim // 2 if op.rotates else op.head_dim
    lanes, value_lanes = math.gcd(width, layout.lanes), math.gcd(op.value_dim, layout.lanes)

    def load(name: str, at: Value, lanes: int) -> Value:
        return codecs.decode(buffers[name].load(at, lanes), op.dtype)

    def scale(which: int, like: Value) -> Value:
        return vectors.splat(buffers["scales"].item(which), vectors.lanes_of(like))

    def encoded(x: Value, which: int) -> Value:
        return codecs.encode(x / scale(which, x) if op.scaled else x, op.cache_dtype).bitcast(keys.element)

    def rotated(name: str, at: Value, index: Value) -> dict[int, Value]:
        """A vector of a head, or one from each of its halves, by its offset."""
        x = load(name, at + index, lanes)
        if not op.rotates:
            return {0: x}
        y = load(name, at + index + width, lanes)
        c, s = (load(table, position * op.head_dim + index, lanes) for table in ("cos", "sin"))
        return {0: x * c - y * s, width: y * c + x * s}

    def store_query(member: Value, index: Value) -> None:
        at = (token * op.heads + head * op.group + member) * op.head_dim
        for offset, x in rotated("query", at, index).items():
            buffers["scaled_query"].store(at + index + offset, (x * scale(0, x) if op.scaled else x) * op.scaling)

    def store_key(index: Value) -> None:
        slot = layout.slot(sequence, head, position)
        column = slot // layout.block * (layout.block * op.head_dim) + slot % layout.block
        for offset, x in rotated("key", (token * op.kv_heads + head) * op.head_dim, index).items():
            stored = encoded(x, 0)
            for lane in range(lanes):
                keys.store(column + (index + (offset + lane)) * layout.block, vectors.lane(stored, lane))

    def store_value(index: Value) -> None:
        x = load("value", (token * op.kv_heads + head) * op.value_dim + index, value_lanes)
        buffers["values"].store(layout.slot(sequence, head, position) * op.value_dim + index, encoded(x, 1))

    if op.reads:
        loop(0, op.group, 1, lambda member: loop(0, width, lanes, lambda index: store_query(member, index)))
    if op.stores:
        loop(0, width, lanes, store_key)
        loop(0, op.value_dim, value_lanes, store_value)

"""Attention on a CPU. One step rotates and fills the cache in place, and one attends with a running softmax."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import tensors
from scaledmm.ir.dispatch import workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, Type
from scaledmm.ir.values import Value, as_value
from scaledmm.kernels.cpu import isa
from scaledmm.kernels.cpu.cached_attention import attending, storing
from scaledmm.kernels.cpu.cached_attention.layout import Layout
from scaledmm.kernels.cpu.named_buffers import Buffers, Outputs, dispatch_named
from scaledmm.kernels.kernel import Inline, Kernel, Rows, Site, kernel_name
from scaledmm.ops.cached_attention import CachedAttention
from scaledmm.ops.description import Argument
from scaledmm.targets import Target

_OF_SCORES = ("sinks", "biases")


def kernel_for(op: CachedAttention, target: Target) -> Kernel:
    layout = Layout(op, isa.best_for(target))
    slots, sizes = op.rows * op.kv_heads * layout.slots, {"keys": op.head_dim, "values": op.value_dim}
    state = {name: Argument(op.cache_dtype, (slots * size,)) for name, size in sizes.items()}
    build = Inline(functools.partial(_build, layout), takes_in=False, for_few_rows=False)
    return Kernel(f"{layout.isa.name} f32", build, state=state)


def _build(layout: Layout, site: Site, given: Mapping[str, Value]) -> list[Value]:
    """For one token, both steps are one dispatch, in which each workgroup stores all that it will read."""
    op, tokens, facts = layout.op, as_value(tensors.dim(given["positions"], 0)), [x.type for x in given.values()]
    written, caches = ("keys", "values") * op.stores, [given["keys"], given["values"]]
    queries: Outputs = {"scaled_query": ([tokens, op.heads * op.head_dim], F32)}
    results: Outputs = {"result": ([tokens, op.heads * op.value_dim], Type(op.dtype.storage))}
    tiles: list[Size] = [ceil_div(tokens * op.group, attending.ROWS), op.kv_heads]

    def store(tokens: Value, buffers: Buffers) -> None:
        first = workgroup() * storing.TOKENS
        storing.store(layout, buffers, first, tokens.min(first + storing.TOKENS))

    def attend(tokens: Value, buffers: Buffers) -> None:
        attending.Tile(layout, buffers).attend(tokens)

    def both(tokens: Value, buffers: Buffers) -> None:
        storing.store(layout, buffers, 0, tokens)
        attend(tokens, buffers)

    if op.reads and site.rows.given(given["positions"].type.shape[0]) is Rows.ONE:
        name = kernel_name("scaledmm_store_and_attend", op, facts)
        _, result, *stored = dispatch_named(name, tiles, tokens, given, {**queries, **results}, both, written)
        return [result, *(stored or caches)]
    name, inputs = kernel_name("scaledmm_store", op, facts), {x: given[x] for x in given if x not in _OF_SCORES}
    grid: list[Size] = [ceil_div(tokens, storing.TOKENS), op.kv_heads]
    query, *stored = dispatch_named(name, grid, tokens, inputs, queries, store, written)
    keys, values = stored or caches
    if not op.reads:
        return [given["key"], keys, values]
    inputs = {name: given[name] for name in ("positions", "sequences", "scales", *_OF_SCORES) if name in given}
    inputs |= {"scaled_query": query, "keys": keys, "values": values}
    (result,) = dispatch_named(kernel_name("scaledmm_attend", op, facts), tiles, tokens, inputs, results, attend)
    return [result, keys, values]

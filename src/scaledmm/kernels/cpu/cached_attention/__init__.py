"""Attention as two CPU dispatches. One rotates and fills the cache in place, and one attends with a running softmax."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import tensors
from scaledmm.ir.types import F32
from scaledmm.ir.values import Value, as_value
from scaledmm.kernels.cpu import isa
from scaledmm.kernels.cpu.cached_attention import attending, storing
from scaledmm.kernels.cpu.cached_attention.layout import Layout
from scaledmm.kernels.cpu.named_buffers import dispatch_named
from scaledmm.kernels.kernel import Kernel
from scaledmm.ops.cached_attention import CachedAttention
from scaledmm.ops.description import Argument
from scaledmm.targets import Target


def kernel_for(op: CachedAttention, target: Target) -> Kernel:
    layout = Layout(op, isa.best_for(target))

    def build(symbol: str, given: Mapping[str, Value]) -> list[Value]:
        tokens = as_value(tensors.dim(given["positions"], 0))
        query, *caches = dispatch_named(
            f"{symbol}_store",
            [ceil_div(tokens, storing.TOKENS)],
            tokens,
            {name: value for name, value in given.items() if name not in ("sinks", "biases")},
            ([tokens, op.heads * op.head_dim], F32),
            lambda tokens, buffers: storing.store(layout, tokens, buffers),
            in_place=("keys", "values") * op.stores,
        )
        keys, values = caches or (given["keys"], given["values"])
        if not op.reads:
            return [given["key"], keys, values]
        inputs = {
            name: given[name] for name in ("positions", "sequences", "sinks", "scales", "biases") if name in given
        }
        (result,) = dispatch_named(
            f"{symbol}_attend",
            [ceil_div(tokens * op.group, attending.ROWS), op.kv_heads],
            tokens,
            inputs | {"query": query, "keys": keys, "values": values},
            ([tokens, op.heads * op.value_dim], given["query"].type.element),
            lambda tokens, buffers: attending.Tile(layout, buffers).attend(tokens),
        )
        return [result, keys, values]

    slots, sizes = op.rows * op.kv_heads * layout.slots, {"keys": op.head_dim, "values": op.value_dim}
    state = {name: Argument(op.cache_dtype, (slots * size,)) for name, size in sizes.items()}
    return Kernel(f"{layout.isa.name} f32", build, state=state)

"""The cached operators of a checkpoint as descriptions. Only the type of a cache is kept: its kernel lays it out."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from scaledmm.ir import dialect
from scaledmm.ir.program import Program, before, operands, replace
from scaledmm.ir.torch_ops import OPAQUE, literal, name_of
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ops.cached import Cached
from scaledmm.ops.cached_attention import CachedAttention
from scaledmm.ops.recurrences import CausalConvolution, DeltaRule


def describe_cached_ops(program: Program) -> None:
    for call in program.operations(OPAQUE):
        if describe := _DESCRIBERS.get(name_of(call)):
            given = dict(zip(inspect.signature(describe).parameters, operands(call), strict=True))
            description = describe(*(TorchTensor.of(value.raw.type) or literal(value) for value in given.values()))
            with before(call):
                replace(call, [dialect.described(description, given, call.result.type)])


# Each has its operator's parameters, and gets a tensor's type or a number's value.


def _attention(
    query: Any,
    key: Any,
    value: Any,
    positions: Any,
    sequences: Any,
    keys: Any,
    values: Any,
    cos: Any,
    sin: Any,
    sinks: Any,
    scales: Any,
    context: int,
    window: int,
    scaling: float,
    softcap: float | None,
) -> Cached:
    rows, _, kv_heads, head_dim = keys.shape
    sizes = query.shape[1] // head_dim, kv_heads, head_dim, values.shape[3]
    extras = softcap, cos is not None, sinks is not None
    return CachedAttention(rows, context, window, query.dtype, keys.dtype, *sizes, scaling, *extras)


def _convolution(x: Any, weight: Any, positions: Any, sequences: Any, history: Any, context: int) -> Cached:
    return CausalConvolution(history.shape[0], context, weight.shape[0], x.dtype, x.shape[1])


def _delta_rule(
    query: Any, key: Any, value: Any, decay: Any, beta: Any, positions: Any, sequences: Any, matrices: Any, context: int
) -> Cached:
    return DeltaRule(matrices.shape[0], context, key.shape[1], *matrices.shape[1:])


_DESCRIBERS: dict[str, Callable[..., Cached]] = {
    "scaledmm.attend": _attention,
    "scaledmm.causal_convolution": _convolution,
    "scaledmm.delta_rule": _delta_rule,
}

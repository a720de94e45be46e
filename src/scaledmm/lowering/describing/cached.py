"""The cached operators as descriptions. They refer to their caches by name, since their kernels lay those out."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, is_used, operands, origin, producer, replace
from scaledmm.ir.torch_ops import OPAQUE, literal, name_of
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.values import Value
from scaledmm.ops.cached import CACHES, Cached
from scaledmm.ops.cached_attention import CachedAttention
from scaledmm.ops.recurrences import CausalConvolution, DeltaRule
from scaledmm.ops.sparse import IndexScores, Recall


def describe_cached_ops(program: Program) -> None:
    layouts: dict[str, object] = {}  # by cache, all that its layout depends on
    for call in program.operations(OPAQUE):
        if describe := _DESCRIBERS.get(name_of(call)):
            given = dict(zip(inspect.signature(describe).parameters, operands(call), strict=False))
            description = describe(*(TorchTensor.of(value.raw.type) or literal(value) for value in given.values()))
            caches = [_cache(call, given[role]) for role in CACHES[name_of(call)]]
            for place, name in enumerate(caches):
                if layouts.setdefault(name, layout := (description.for_layout, caches, place)) != layout:
                    raise _refusal(call, f"the operators that share the cache {name!r} differ; give each its own")
            with before(call):
                replace(call, [dialect.described(description, given, call.result.type, caches=caches)])
    for access in program.operations(dialect.STATE_LOAD, dialect.STATE_STORE) if layouts else ():
        if (name := access.attributes["name"].value) in layouts:
            if access.name == dialect.STATE_STORE or is_used(access.result):
                raise _refusal(access, f"{name!r} is a cache, which only its operator may read or write")
            access.erase()


def _cache(call: mlir.Operation, operand: Value) -> str:
    if (load := producer(operand, dialect.STATE_LOAD)) is None:
        raise _refusal(call, f"the cache of {name_of(call)} must be a whole buffer of the module")
    return str(load.attributes["name"].value)


def _refusal(operation: mlir.Operation, cause: str) -> UnsupportedProgramError:
    return UnsupportedProgramError(Diagnostic(origin(operation), cause))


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


def _storing(key: Any, value: Any, positions: Any, sequences: Any, keys: Any, values: Any) -> Cached:
    return _of_whole_texts(keys, values, 1.0, only="store")


def _crossing(query: Any, positions: Any, sequences: Any, keys: Any, values: Any, scaling: float) -> Cached:
    return _of_whole_texts(keys, values, scaling, only="read")


def _with_biases(
    query: Any,
    key: Any,
    value: Any,
    positions: Any,
    sequences: Any,
    keys: Any,
    values: Any,
    biases: Any,
    scaling: float,
) -> Cached:
    return _of_whole_texts(keys, values, scaling, biased=True)


def _of_whole_texts(keys: Any, values: Any, scaling: float, **extras: Any) -> Cached:
    rows, context, heads, head_dim = keys.shape
    sizes = heads, heads, head_dim, values.shape[3]
    return CachedAttention(rows, context, context, keys.dtype, keys.dtype, *sizes, scaling, **extras)


def _convolution(x: Any, weight: Any, positions: Any, sequences: Any, history: Any, context: int) -> Cached:
    return CausalConvolution(history.shape[0], context, weight.shape[0], x.dtype, x.shape[1])


def _delta_rule(
    query: Any,
    key: Any,
    value: Any,
    decay: Any,
    beta: Any,
    positions: Any,
    sequences: Any,
    matrices: Any,
    context: int,
    corrects: bool = True,
) -> Cached:
    rows, heads, head_dim, value_dim = matrices.shape
    return DeltaRule(rows, context, key.shape[1], heads, head_dim, value_dim, bool(corrects))


def _recall(
    entry: Any, wanted: Any, positions: Any, sequences: Any, entries: Any, context: int, window: int, stride: int
) -> Cached:
    rows, _, groups, width = entries.shape
    return Recall(rows, context, window, stride, entries.dtype, groups, width, wanted.shape[2])


def _index_scores(
    entry: Any, query: Any, weights: Any, positions: Any, sequences: Any, entries: Any, context: int, stride: int
) -> Cached:
    return IndexScores(entries.shape[0], context, context, stride, entries.dtype, *query.shape[1:])


_DESCRIBERS: dict[str, Callable[..., Cached]] = {
    "scaledmm.attend": _attention,
    "scaledmm.attend_with_biases": _with_biases,
    "scaledmm.store_source": _storing,
    "scaledmm.cross_attend": _crossing,
    "scaledmm.causal_convolution": _convolution,
    "scaledmm.delta_rule": _delta_rule,
    "scaledmm.recall": _recall,
    "scaledmm.index_scores": _index_scores,
}

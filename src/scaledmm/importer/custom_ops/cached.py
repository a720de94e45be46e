"""The operators of a language model that keep a cache. Importing this registers them.

Each takes its cache as an operand, with each token's position and sequence, and writes to it in place. The schemas do
not declare that write, or export would copy the whole cache around each call. Nothing else reads an operator's cache,
so the order of the nodes does not depend on it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("scaledmm::attend", mutates_args=())
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    sequences: Tensor,
    keys: Tensor,
    values: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    sinks: Tensor | None,
    scales: Tensor | None,
    context: int,
    window: int,
    scaling: float,
    softcap: float | None,
) -> Tensor:
    """As `CachedAttention` describes. The caches `keys` and `values` are [rows, slots, kv_heads, head_dim]."""
    _, slots, kv_heads, head_dim = keys.shape
    q, k = (x.float().unflatten(1, (-1, head_dim)) for x in (query, key))
    if cos is not None and sin is not None:
        q, k = (_rotated(x, cos[positions, None], sin[positions, None]) for x in (q, k))
    key_scale, value_scale = torch.ones(2) if scales is None else scales
    keys[sequences, positions % slots] = _stored(k / key_scale, keys.dtype)
    values[sequences, positions % slots] = _stored(value.float().unflatten(1, (kv_heads, -1)) / value_scale, keys.dtype)
    results = q.new_empty(len(q), q.shape[1] * values.shape[3])
    for rows, tokens in _runs(positions, sequences):
        own = positions[tokens[0]]
        seen = torch.arange(max(0, int(own[0]) + 1 - window), int(own[-1]) + 1)
        k, v = (cache[rows[:, None], seen % slots].float() for cache in (keys, values))
        scores = torch.einsum("bthgd,bshd->bhgts", q[tokens].unflatten(2, (kv_heads, -1)), k * key_scale) * scaling
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        age = own[:, None] - seen
        scores = scores.masked_fill((age < 0) | (age >= window), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(kv_heads, -1, 1, 1).expand(*scores.shape[:4], 1)], 4)
        shares = scores.softmax(4)[..., : len(seen)]
        results[tokens] = torch.einsum("bhgts,bshd->bthgd", shares, v * value_scale).flatten(2)
    return results.to(query.dtype)


@attend.register_fake
def _attend_shape(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[1] // key.shape[1] * value.shape[1])


@torch.library.custom_op("scaledmm::causal_convolution", mutates_args=())
def causal_convolution(
    x: Tensor, weight: Tensor, positions: Tensor, sequences: Tensor, history: Tensor, context: int
) -> Tensor:
    """As `CausalConvolution` describes. `history` is [rows, slots, channels]."""
    history[sequences, positions % history.shape[1]] = x
    seen = positions[:, None] + torch.arange(1 - len(weight), 1)
    inputs = history[sequences[:, None], seen % history.shape[1]].masked_fill(seen[..., None] < 0, 0)
    return (inputs.float() * weight.float()).sum(1).to(x.dtype)


@causal_convolution.register_fake
def _convolution_shape(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("scaledmm::delta_rule", mutates_args=())
def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor,
    positions: Tensor,
    sequences: Tensor,
    matrices: Tensor,
    context: int,
    corrects: bool = True,
) -> Tensor:
    """As `DeltaRule` describes. `matrices` is [rows, heads, head_dim, value_dim]."""
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1)[..., None] for x in (query, key))
    result = value.new_empty(value.shape)
    for token, (position, sequence) in enumerate(zip(positions.tolist(), sequences.tolist(), strict=True)):
        state = matrices[sequence].mul_(decay[token, :, None, None]) if position else matrices[sequence].zero_()
        error = value[token] - (key[token] * state).sum(1) if corrects else value[token]
        state += key[token] * (beta[token, :, None] * error)[:, None]
        result[token] = (query[token] * state).sum(1)
    return result


@delta_rule.register_fake
def _delta_rule_shape(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return value.new_empty(value.shape)


@torch.library.custom_op("scaledmm::recall", mutates_args=())
def recall(
    entry: Tensor,
    wanted: Tensor,
    positions: Tensor,
    sequences: Tensor,
    entries: Tensor,
    context: int,
    window: int,
    stride: int,
) -> Tensor:
    """As `Recall` describes. `entries` is [rows, slots, groups, width]."""
    _add_entries(entry, positions, sequences, entries, stride)
    (_, slots, groups, _), complete = entries.shape, (positions[:, None, None] + 1) // stride
    found = entries[sequences[:, None, None], wanted % slots, torch.arange(groups)[:, None]].float()
    is_seen = (wanted >= 0) & (wanted < complete) & (wanted >= complete - window)
    return found.masked_fill(~is_seen[..., None], 0)


@recall.register_fake
def _recall_shape(entry: Tensor, wanted: Tensor, *_: object) -> Tensor:
    return entry.new_empty(*wanted.shape, entry.shape[2])


@torch.library.custom_op("scaledmm::index_scores", mutates_args=())
def index_scores(
    entry: Tensor,
    query: Tensor,
    weights: Tensor,
    positions: Tensor,
    sequences: Tensor,
    entries: Tensor,
    context: int,
    stride: int,
) -> Tensor:
    """As `IndexScores` describes. `entries` is [rows, slots, width]."""
    _add_entries(entry, positions, sequences, entries, stride)
    scores = query.new_full((*query.shape[:2], context // stride), -torch.inf)
    for token, (position, sequence) in enumerate(zip(positions.tolist(), sequences.tolist(), strict=True)):
        seen = entries[sequence, : (position + 1) // stride].float()
        scores[token, :, : len(seen)] = ((query[token] @ seen.T).relu() * weights[token, ..., None]).sum(1)
    return scores


@index_scores.register_fake
def _scores_shape(entry: Tensor, query: Tensor, *rest: Any) -> Tensor:
    context, stride = rest[-2:]
    return query.new_empty(*query.shape[:2], context // stride)


def _add_entries(entry: Tensor, positions: Tensor, sequences: Tensor, entries: Tensor, stride: int) -> None:
    last = (positions + 1) % stride == 0
    entries[sequences[last], positions[last] // stride % entries.shape[1]] = _stored(entry[last], entries.dtype)


def _runs(positions: Tensor, sequences: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Sequences, and the indices [sequences, tokens] of their tokens. Those that decode in step go together."""
    rows = sequences.unique()
    if len(rows) == len(sequences) and len(positions.unique()) == 1:
        return iter([(sequences, torch.arange(len(rows))[:, None])])
    return ((row[None], (sequences == row).nonzero().T) for row in rows)


def _stored(x: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf
    return x.clamp(-largest, largest).to(dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin

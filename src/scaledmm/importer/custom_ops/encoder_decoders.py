"""The forms of `attend` that an encoder-decoder needs. Importing this registers them.

Its encoder fills the caches of its source with `store_source`, and each later step reads them with `cross_attend`.
"""

from __future__ import annotations

import torch
from torch import Tensor


@torch.library.custom_op("scaledmm::store_source", mutates_args=())
def store_source(
    key: Tensor, value: Tensor, positions: Tensor, sequences: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Gives `key` again. The program must use that, or the call counts as dead."""
    for cache, new in (keys, key), (values, value):
        cache[sequences, positions] = new.unflatten(1, cache.shape[2:])
    return key.clone()


@store_source.register_fake
def _key_shape(key: Tensor, *_: object) -> Tensor:
    return key.new_empty(key.shape)


@torch.library.custom_op("scaledmm::cross_attend", mutates_args=())
def cross_attend(
    query: Tensor, positions: Tensor, sequences: Tensor, keys: Tensor, values: Tensor, scaling: float
) -> Tensor:
    """Each token attends to its sequence's source, whose last position it gives."""
    return _attended(query, positions, sequences, keys, values, scaling, None)


@torch.library.custom_op("scaledmm::attend_with_biases", mutates_args=())
def attend_with_biases(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    sequences: Tensor,
    keys: Tensor,
    values: Tensor,
    biases: Tensor,
    scaling: float,
) -> Tensor:
    """As `attend`, with T5's relative positions. `CachedAttention` gives the layout of `biases`."""
    store_source(key, value, positions, sequences, keys, values)
    return _attended(query, positions, sequences, keys, values, scaling, biases)


@cross_attend.register_fake
@attend_with_biases.register_fake
def _query_shape(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape)


def _attended(
    query: Tensor,
    positions: Tensor,
    sequences: Tensor,
    keys: Tensor,
    values: Tensor,
    scaling: float,
    biases: Tensor | None,
) -> Tensor:
    results, context = [], keys.shape[1]
    for q, last, row in zip(query.float().unflatten(1, keys.shape[2:]), positions.tolist(), sequences, strict=True):
        scores = torch.einsum("hd,shd->hs", q, keys[row, : last + 1].float()) * scaling
        scores += 0 if biases is None else biases[:, context - 1 - last : context]
        results.append(torch.einsum("hs,shd->hd", scores.softmax(1), values[row, : last + 1].float()))
    return torch.stack(results).flatten(1).to(query.dtype)

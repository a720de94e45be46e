"""The two operators that a checkpoint's program holds beside PyTorch's. Importing this registers them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from scaledmm.errors import InputError
from scaledmm.reference.linears import read_weight_only


@torch.library.custom_op("scaledmm::linear", mutates_args=())
def linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    global_scale: Tensor | None,
    bias: Tensor | None,
    block_rows: int | None,
    block_k: int | None,
) -> Tensor:
    """`x @ (weight * scales * global_scale).T + bias`. The scales are a plain matrix, one a block."""
    return read_weight_only(x, weight, scales, global_scale, bias, block_rows, block_k).result()


@linear.register_fake
def _linear_shape(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@torch.library.custom_op("scaledmm::attend", mutates_args=())
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    position: Tensor,
    window: int,
    scaling: float,
) -> Tensor:
    """Rotates the query and the key, stores the key and the value from `position` on, and attends causally.

    Tensors are [tokens, heads * head_dim], and `cos` and `sin` are [context, head_dim]. In a compiled program each call
    owns a cache of that many positions. Eager has none, so it can only start at position 0.
    """
    if position.item():
        raise InputError("position must be 0 to run a checkpoint in eager, which keeps no KV cache")
    q, k, v = (x.float().unflatten(1, (-1, cos.shape[1])).transpose(0, 1) for x in (query, key, value))
    age = torch.arange(len(query))[:, None] - torch.arange(len(query))
    q, k = _rotated(q, cos, sin), _rotated(k, cos, sin).to(key.dtype).float()
    result = F.scaled_dot_product_attention(q, k, v, (age >= 0) & (age < window), scale=scaling, enable_gqa=True)
    return result.transpose(0, 1).flatten(1).to(query.dtype).contiguous()


@attend.register_fake
def _attend_shape(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[: x.shape[1]] + torch.cat([-second, first], -1) * sin[: x.shape[1]]

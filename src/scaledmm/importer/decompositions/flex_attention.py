"""FlexAttention as eager computes it: every score, changed and masked by the call's two small graphs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention

from scaledmm.importer.decompositions.reductions import safe_softmax
from scaledmm.importer.decompositions.rules import in_float32, rule


@rule(flex_attention)
@in_float32
def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: object,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> list[Tensor]:
    """The result, and each row's log-sum-exp and largest score in base 2. The mask's blocks only save work."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.transpose(-2, -1) * scale

    def changed(score: Tensor, *place: Tensor) -> Tensor:
        kept = block_mask[-1](*place, *mask_buffers)
        return torch.where(kept, score_mod(score, *place, *score_buffers), -math.inf)

    places = (torch.arange(size).view([-1] + [1] * (3 - axis)) for axis, size in enumerate(scores.shape))
    flat = [x.expand(scores.shape).reshape(scores.numel()) for x in (scores, *places)]
    scores = torch.vmap(changed)(*flat).reshape(scores.shape)
    return [safe_softmax(scores, -1) @ value, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)]

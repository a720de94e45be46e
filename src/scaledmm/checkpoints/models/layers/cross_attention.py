"""Makes an encoder-decoder's attention keep its caches: one for the tokens so far, and one for their source."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from scaledmm.checkpoints.models.layers.caches import Cache, unwritten
from scaledmm.errors import UnsupportedProgramError
from scaledmm.importer.custom_ops.cached import attend
from scaledmm.importer.custom_ops.encoder_decoders import attend_with_biases, cross_attend, store_source
from scaledmm.quantisation.lazy import Lazy

NAME = "scaledmm_encoder_decoder"
_PASSING_THROUGH = ("use_cache", "return_dict", "position_ids")


@dataclass
class Call:
    """The tokens that are being computed. With no `positions`, this is the survey."""

    positions: Tensor | None = None
    sequences: Tensor | None = None
    source_ends: Tensor | None = None  # the last position of each one's source; None while that is being stored
    result: Tensor | None = None  # of the latest attention


class AttentionCache(Cache):
    """A decoder's attention module has one as `kv_cache`. The survey gives it its sizes."""

    keys: Tensor
    values: Tensor
    dtype: torch.dtype
    sizes: tuple[int, int]  # the heads, and the size of one

    def __init__(self, call: Call, source: int | None) -> None:
        """`source` is the longest, for cross-attention."""
        super().__init__()
        self.call, self.source = call, source

    def state(self, rows: int, context: int) -> dict[str, Lazy]:
        return {name: unwritten(self.dtype, rows, self.source or context, *self.sizes) for name in ("keys", "values")}

    def rewind(self, context: int) -> int:
        return context


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The heads are [1, heads, tokens, head_dim]. In a decoder, `position_bias` is the table that the op takes."""
    for name, given in (others | {"attention_mask": attention_mask}).items():
        if name not in _PASSING_THROUGH and (isinstance(given, Tensor) or given):
            raise UnsupportedProgramError(f"scaledmm does not run {type(module).__name__} with the keyword {name}")
    scaling = float(query.shape[3] ** -0.5 if scaling is None else scaling)
    if (cache := getattr(module, "kv_cache", None)) is None:
        return F.scaled_dot_product_attention(query, key, value, position_bias, scale=scaling).transpose(1, 2), None
    if (call := cache.call).positions is None:
        cache.dtype, cache.sizes = key.dtype, (key.shape[1], key.shape[3])
        return query.transpose(1, 2), None
    q, k, v = (heads.transpose(1, 2).flatten(2).squeeze(0) for heads in (query, key, value))
    held, context = (call.sequences, cache.keys, cache.values), cache.keys.shape[1]
    if call.source_ends is None:
        result = store_source(k, v, call.positions, *held)[:1]
    elif cache.source:
        result = cross_attend(q, call.source_ends, *held, scaling)
    elif position_bias is not None:
        result = attend_with_biases(q, k, v, call.positions, *held, position_bias, scaling)
    else:
        result = attend(q, k, v, call.positions, *held, None, None, None, None, context, context, scaling, None)
    call.result = result
    return result.unsqueeze(0).unflatten(2, (query.shape[1], -1)), None


transformers.AttentionInterface.register(NAME, _attend)

"""Makes transformers' attention call `scaledmm.attend`, which rotates, caches and attends in one operator."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from scaledmm import patches
from scaledmm.importer.custom_ops.checkpoints import attend

NAME = "scaledmm"


class Angles(torch.nn.Module):
    """Takes the place of a model's rotary embedding, and holds its results for every position of the context."""

    def __init__(self, rotary: torch.nn.Module, context: int, dtype: torch.dtype) -> None:
        super().__init__()
        tables = rotary(torch.empty(0, dtype=dtype), torch.arange(context)[None])
        self.cos, self.sin = (torch.nn.Buffer(table[0]) for table in tables)

    def forward(self, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return self.cos, self.sin


class _Unrotated(NamedTuple):
    query: Tensor
    cos: Tensor
    sin: Tensor


def rotation_deferred(model: Any) -> contextlib.AbstractContextManager[None]:
    """While the model runs, its rotation only passes the angles on to our attention."""
    return patches.rotation_replaced(model, lambda query, key, *angles, **_: (_Unrotated(query, *angles), key))


def _attend(
    module: Any,
    unrotated: _Unrotated,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    position_ids: Tensor,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    query, cos, sin = unrotated
    window = min(sliding_window or len(cos), len(cos))
    # The model runs without a batch axis. Undoing its transpose gives [tokens, heads, head_dim].
    rows = (heads.transpose(1, 2).flatten(1) for heads in (query, key, value))
    return attend(*rows, cos, sin, position_ids, window, scaling), None


transformers.AttentionInterface.register(NAME, _attend)

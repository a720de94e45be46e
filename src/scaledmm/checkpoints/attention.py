"""Makes transformers' attention call `scaledmm.attend`, which rotates, caches and attends in one operator."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from torch import Tensor

from scaledmm.checkpoints import ops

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


@contextlib.contextmanager
def rotation_deferred(model: Any) -> Iterator[None]:
    """transformers has no hook for the rotation, so while the model runs, its function only passes the angles on."""
    home = sys.modules[type(model).__module__]
    rotate, thread = home.apply_rotary_pos_emb, threading.get_ident()

    def defer(query: Tensor, key: Tensor, *angles: Any, **options: Any) -> Any:
        if threading.get_ident() != thread:  # another model of this architecture
            return rotate(query, key, *angles, **options)
        return _Unrotated(query, *angles), key

    with mock.patch.object(home, "apply_rotary_pos_emb", defer):
        yield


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
    # The model runs without a batch axis. Undoing its transpose gives [tokens, heads, width].
    rows = (heads.transpose(1, 2).flatten(1) for heads in (query, key, value))
    return ops.attend(*rows, cos, sin, position_ids, window, scaling), None


transformers.AttentionInterface.register(NAME, _attend)

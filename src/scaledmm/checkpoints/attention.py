"""Makes transformers' attention call `scaledmm.attend`, which rotates, caches and attends in one operator."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import transformers
from torch import Tensor

from scaledmm.checkpoints import ops

NAME = "scaledmm"


class Cache(NamedTuple):
    """Passed down through the model as a keyword."""

    position: Tensor
    context: int


class _Unrotated(NamedTuple):
    query: Tensor
    cos: Tensor
    sin: Tensor


@contextlib.contextmanager
def rotation_deferred(model: Any) -> Iterator[None]:
    """transformers has no hook for the rotation, so while the model runs, its function only passes the angles on."""
    home = sys.modules[type(model).__module__]
    with mock.patch.object(
        home, "apply_rotary_pos_emb", lambda query, key, cos, sin: (_Unrotated(query, cos, sin), key)
    ):
        yield


def _attend(
    module: Any,
    unrotated: _Unrotated,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    scaledmm_cache: Cache,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    query, cos, sin = unrotated
    position, context = scaledmm_cache
    # The model runs without a batch axis. Undoing its transpose gives [tokens, heads, width].
    rows = (heads.transpose(1, 2).flatten(1) for heads in (query, key, value))
    return ops.attend(*rows, cos, sin, position, context, min(sliding_window or context, context), scaling), None


transformers.AttentionInterface.register(NAME, _attend)

"""Tables of the buckets of relative positions.

Models find a bucket by cutting off a logarithm, so a last bit that differs from PyTorch's would choose another.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_FARTHEST = 1 << 14  # farther tokens share the bucket of this distance, in every model


def tabulate(model: torch.nn.Module) -> None:
    module: Any
    for module in model.modules():
        if hasattr(module, "_relative_position_bucket"):  # T5 and its relatives
            sizes = module.relative_attention_num_buckets, module.relative_attention_max_distance
            module._relative_position_bucket = _table(module._relative_position_bucket, not module.is_decoder, *sizes)
        elif type(module).__name__ == "MPNetEncoder":
            module.relative_position_bucket = _table(module.relative_position_bucket)
        elif type(module).__name__ == "DebertaV2Encoder" and module.relative_attention and module.position_buckets > 0:
            from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

            table = _table(make_log_bucket_position, module.position_buckets, module.max_relative_positions)
            module.get_rel_pos = functools.partial(_of_deberta, table)


def _table(function: Callable[..., Tensor], *settings: object) -> Callable[..., Tensor]:
    table = _buckets(function, settings)
    return lambda distances, **_: torch.ops.aten._unsafe_index(table, [_index(distances)])


@functools.cache  # so that layers share one
def _buckets(function: Callable[..., Tensor], settings: tuple[object, ...]) -> Tensor:
    return function(torch.arange(-_FARTHEST, _FARTHEST + 1), *settings).long()


def _index(distances: Tensor) -> Tensor:
    return distances.clamp(-_FARTHEST, _FARTHEST) + _FARTHEST


def _of_deberta(table: Callable[..., Tensor], states: Tensor, *_: object) -> Tensor:
    positions = torch.arange(states.shape[-2])
    return table(positions[:, None] - positions).unsqueeze(0)

"""Llama 4's layers, where transformers uses complex numbers, counts positions itself and runs every expert."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.moe import _default_apply_gate

from scaledmm.checkpoints.models.layers import attention
from scaledmm.checkpoints.models.layers.caches import Places, adopt


class Attention(torch.nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        adopt(self, original)
        self.config, self.layer_idx = original.config, original.layer_idx
        self.head_dim, self.rotates = original.head_dim, original.use_rope

    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: Any, places: Places | None, **_: object
    ) -> tuple[Tensor, None]:
        linears, config = (self.q_proj, self.k_proj, self.v_proj), self.config
        query, key, value = (linear(hidden_states).unflatten(2, (-1, self.head_dim)) for linear in linears)
        if places and self.rotates:
            query, key = (_rotated(heads, *position_embeddings) for heads in (query, key))
            query, key = map(self.qk_norm, (query, key)) if config.use_qk_norm else (query, key)
        elif places and config.attn_temperature_tuning:
            temperature = ((places.positions + 1) // config.floor_scale).float().log1p() * config.attn_scale + 1
            query = (query * temperature[:, None, None]).to(query.dtype)
        query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
        result = attention.cached(self, query, key, value, None, places=places)[0]
        return self.o_proj(result.flatten(2)), None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (x, y), cos, sin = heads.float().unflatten(3, (-1, 2)).unbind(4), cos.unsqueeze(2), sin.unsqueeze(2)
    return torch.stack([x * cos - y * sin, x * sin + y * cos], 4).flatten(3).to(heads.dtype)


class _Experts(torch.nn.Module):
    """With what transformers' interface for experts would say of them."""

    has_gate = is_transposed = is_concatenated = True
    has_bias = has_post_expert_norm = False
    _apply_gate = _default_apply_gate


class Mixture(torch.nn.Module):
    """The router's score multiplies an expert's input, so each choice is a token of its own."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        adopt(self, original)
        self.experts, self.top_k = _Experts(), original.top_k
        adopt(self.experts, original.experts)

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, None]:
        x = hidden_states.flatten(0, -2)
        logits, chosen = F.linear(x, self.router.weight).topk(self.top_k)
        inputs = (x.unsqueeze(1) * logits.float().sigmoid().to(x.dtype).unsqueeze(2)).flatten(0, 1)
        results = self.experts(inputs, chosen.reshape(-1, 1), torch.ones_like(inputs[:, :1]))
        return self.shared_expert(x) + results.unflatten(0, (-1, self.top_k)).sum(1), None

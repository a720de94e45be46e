"""Qwen3.5's gated DeltaNet on our two recurrent operators. transformers has no interface for this, as for attention."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from scaledmm.checkpoints.models.layers.caches import Cache, Places, unwritten
from scaledmm.importer.custom_ops.cached import causal_convolution, delta_rule
from scaledmm.ops.cached import slots_for
from scaledmm.quantisation.lazy import Lazy

REPLACES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
_EPSILON = 1e-6  # of the norm of a query or a key


class DeltaNet(Cache):
    """Takes over the original's layers and parameters, under their names."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        for name, part in (*original.named_children(), *original.named_parameters(recurse=False)):
            setattr(self, name, part)
        self.activation, self.dtype = ACT2FN[original.activation], original.conv1d.weight.dtype
        self.channels, self.window = original.conv_dim, original.conv_kernel_size
        self.key_shape = original.num_k_heads, original.head_k_dim
        self.value_shape = original.num_v_heads, original.head_v_dim
        self.widths = [original.key_dim, original.key_dim, original.value_dim]

    def state(self, rows: int, context: int) -> dict[str, Lazy]:
        (heads, value_dim), head_dim = self.value_shape, self.key_shape[1]
        return {
            "history": unwritten(self.dtype, rows, slots_for(context, self.window), self.channels),
            "matrices": unwritten(torch.float32, rows, heads, head_dim, value_dim),
        }

    def rewind(self, context: int) -> int:
        return 0

    def forward(self: Any, hidden_states: Tensor, *, places: Places | None, **_: object) -> Tensor:
        if places is None:  # the survey
            return hidden_states
        x, where = hidden_states.squeeze(0), (places.positions, places.sequences)
        weight = self.conv1d.weight.squeeze(1).t().contiguous()
        mixed = self.activation(causal_convolution(self.in_proj_qkv(x), weight, *where, self.history, places.context))
        query, key, value = mixed.float().split(self.widths, 1)
        query, key = (_normalised(heads.unflatten(1, self.key_shape)) for heads in (query, key))
        decay = (-self.A_log.float().exp() * F.softplus(self.in_proj_a(x).float() + self.dt_bias.float())).exp()
        gates = decay, self.in_proj_b(x).sigmoid().float()
        query, value = query / self.key_shape[1] ** 0.5, value.unflatten(1, self.value_shape)
        result = delta_rule(query, key, value, *gates, *where, self.matrices, places.context).to(x.dtype)
        gated = self.norm(result, self.in_proj_z(x).unflatten(1, self.value_shape))
        output: Tensor = self.out_proj(gated.flatten(1))
        return output.unsqueeze(0)


def _normalised(heads: Tensor) -> Tensor:
    return heads * torch.rsqrt((heads * heads).sum(-1, keepdim=True) + _EPSILON)

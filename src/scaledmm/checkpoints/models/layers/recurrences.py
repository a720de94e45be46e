"""Gated DeltaNet and Mamba-2 on our two recurrent operators. transformers has no interface for these layers."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from scaledmm.checkpoints.models.layers.caches import Cache, Places, adopt, unwritten
from scaledmm.importer.custom_ops.cached import causal_convolution, delta_rule
from scaledmm.ops.cached import slots_for
from scaledmm.quantisation.lazy import Lazy

_EPSILON = 1e-6  # of the norm of a query or a key


class _Recurrence(Cache):
    """A convolution, and then a matrix for each head. A shape is a number of heads and the size of one."""

    def __init__(self, original: Any, key_shape: tuple[int, int], value_shape: tuple[int, int]) -> None:
        super().__init__()
        adopt(self, original)
        self.activation, self.dtype = ACT2FN[original.activation], original.conv1d.weight.dtype
        self.channels, self.window = original.conv_dim, original.conv_kernel_size
        self.key_shape, self.value_shape = key_shape, value_shape
        self.key_width, self.value_width = key_shape[0] * key_shape[1], value_shape[0] * value_shape[1]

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
        output: Tensor = self.out_proj(self.mixed(hidden_states.squeeze(0), places))
        return output.unsqueeze(0)

    def convolved(self: Any, x: Tensor, places: Places) -> Tensor:
        weight, bias = self.conv1d.weight.squeeze(1).t().contiguous(), self.conv1d.bias
        result = causal_convolution(x, weight, places.positions, places.sequences, self.history, places.context)
        activated: Tensor = self.activation(result if bias is None else result + bias)
        return activated.float()

    def decay(self: Any, step: Tensor) -> Tensor:
        decay: Tensor = (-self.A_log.float().exp() * step).exp()
        return decay


class DeltaNet(_Recurrence):
    """Qwen3.5's."""

    def __init__(self, original: Any) -> None:
        shapes = (original.num_k_heads, original.head_k_dim), (original.num_v_heads, original.head_v_dim)
        super().__init__(original, *shapes)

    def projected(self: Any, x: Tensor) -> list[Tensor]:
        """What is convolved, the gate of the result, and the inputs of beta and of the decay."""
        return [each(x) for each in (self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)]

    def mixed(self: Any, x: Tensor, places: Places) -> Tensor:
        inputs, gate, b, a = self.projected(x)
        query, key, value = self.convolved(inputs, places).split([self.key_width, self.key_width, self.value_width], 1)
        query, key = (_normalised(heads.unflatten(1, self.key_shape)) for heads in (query, key))
        gates = self.decay(F.softplus(a.float() + self.dt_bias.float())), b.sigmoid().float()
        query, value = query / self.key_shape[1] ** 0.5, value.unflatten(1, self.value_shape)
        where = places.positions, places.sequences, self.matrices, places.context
        result = delta_rule(query, key, value, *gates, *where).to(x.dtype)
        gated: Tensor = self.norm(result, gate.unflatten(1, self.value_shape))
        return gated.flatten(1)


class InterleavedDeltaNet(DeltaNet):
    """Qwen3-Next's, whose two linears give all that belongs to one head of keys, and then the next."""

    def projected(self: Any, x: Tensor) -> list[Tensor]:
        heads, size = self.key_shape
        sizes = [size, size, self.value_width // heads, self.value_width // heads]
        *inputs, gate = (each.flatten(1) for each in self.in_proj_qkvz(x).unflatten(1, (heads, -1)).split(sizes, 2))
        b, a = (each.flatten(1) for each in self.in_proj_ba(x).unflatten(1, (heads, -1)).chunk(2, 2))
        return [torch.cat(inputs, 1), gate, b, a]


class Mamba2(_Recurrence):
    """Nemotron-H's. Its B is a key, its C a query, and its time step the beta."""

    def __init__(self, original: Any) -> None:
        super().__init__(
            original, (original.n_groups, original.ssm_state_size), (original.num_heads, original.head_dim)
        )
        least, most = original.time_step_limit
        self.limits = least, min(most, torch.finfo(torch.float32).max)

    def mixed(self: Any, x: Tensor, places: Places) -> Tensor:
        gate, inputs, step = self.in_proj(x).split([self.value_width, self.channels, self.value_shape[0]], 1)
        value, key, query = self.convolved(inputs, places).split([self.value_width, self.key_width, self.key_width], 1)
        query, key = (heads.unflatten(1, self.key_shape) for heads in (query, key))
        value = value.unflatten(1, self.value_shape)
        step = F.softplus(step.float() + self.dt_bias.float()).clamp(*self.limits)
        where = places.positions, places.sequences, self.matrices, places.context
        result = delta_rule(query, key, value, self.decay(step), step, *where, False) + self.D.float()[:, None] * value
        gated: Tensor = self.norm(result.flatten(1), gate)
        return gated.to(x.dtype)


def _normalised(heads: Tensor) -> Tensor:
    return heads * torch.rsqrt((heads * heads).sum(-1, keepdim=True) + _EPSILON)

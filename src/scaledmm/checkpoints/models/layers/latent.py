"""DeepSeek's attention on its cached latent: `kv_b_proj` moves to the queries and to the results."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from scaledmm.checkpoints.models.layers import attention, stored_linears
from scaledmm.checkpoints.models.layers.caches import Places, adopt
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.errors import InputError
from scaledmm.formats.dtypes import E2M1
from scaledmm.quantisation import layers, linears
from scaledmm.quantisation.embeddings import Embedding
from scaledmm.quantisation.lazy import Lazy, torch_dtype

if TYPE_CHECKING:
    from scaledmm.checkpoints.models.reader import Reader

_FP4_ONE = 0b0010


class Attention(torch.nn.Module):
    """All heads attend to one: the latent, and the rotated part of the key. An indexer may choose its tokens."""

    def __init__(self, original: Any, shares_choices: bool = False) -> None:
        super().__init__()
        adopt(self, original)
        self.kv_b_proj, self.scaling, self.shares_choices = _Expansion(original), original.scaling, shares_choices
        home, interleaved = sys.modules[type(original).__module__], getattr(original.config, "rope_interleave", True)
        self.rotate = home.apply_rotary_pos_emb_interleave if interleaved else home.apply_rotary_pos_emb

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Any,
        places: Places | None,
        prev_topk_indices: Any = None,
        **_: object,
    ) -> tuple[Any, ...]:
        x, expansion = hidden_states, self.kv_b_proj
        low = self.q_a_layernorm(self.q_a_proj(x)) if hasattr(self, "q_a_proj") else None
        query = (self.q_proj(x) if low is None else self.q_b_proj(low)).unflatten(2, (expansion.heads, -1))
        query, key = query.transpose(1, 2), self.kv_a_proj_with_mqa(x).unsqueeze(1)
        latent = expansion.rounding(self.kv_a_layernorm(key[..., : expansion.rank]))
        rotated = self.rotate(query[..., expansion.key_dim :], key[..., expansion.rank :], *position_embeddings)
        query = torch.cat([expansion.absorbed(query[..., : expansion.key_dim]), rotated[0]], 3)
        chosen = self.indexer(x, low, position_embeddings, places) if hasattr(self, "indexer") else prev_topk_indices
        if self.shares_choices and chosen is None:
            raise InputError("the config's indexer_types must start with a full indexer")
        options = {"places": places, "scaling": self.scaling, "indices": chosen, "is_latent": True}
        means = attention.cached(self, query, torch.cat([latent, rotated[1]], 3), latent, None, **options)[0]
        return self.o_proj(expansion.expanded(means)), None, *[chosen] * self.shares_choices


class _Expansion(torch.nn.Module):
    """Takes the place of `kv_b_proj`. Its two halves are dequantised, since the one for keys sums along its rows."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.heads, self.rank, weight = original.num_heads, original.kv_lora_rank, original.kv_b_proj.weight
        self.key_dim, self.value_dim = original.qk_nope_head_dim, original.v_head_dim
        self.to_keys = weight.new_empty(self.heads, self.key_dim, self.rank)
        self.to_values = weight.new_empty(self.heads, self.rank, self.value_dim)
        self.rounding: torch.nn.Module = torch.nn.Identity()

    def absorbed(self, query: Tensor) -> Tensor:
        """From [1, heads, tokens, key_dim], the queries whose products with the latent are the scores."""
        return torch.bmm(query.squeeze(0), self.to_keys).unsqueeze(0)

    def expanded(self, means: Tensor) -> Tensor:
        """From [1, tokens, heads, rank], the input of `o_proj`."""
        return torch.bmm(means.squeeze(0).transpose(0, 1), self.to_values).transpose(0, 1).flatten(1).unsqueeze(0)

    def read_from(self, reader: Reader, name: str) -> dict[str, Lazy]:
        shape, found = (self.heads * (self.key_dim + self.value_dim), self.rank), {}
        if scheme := reader.scheme_of(name):
            stored = stored_linears.plain(reader.tensors, reader.stored(name), *shape, scheme)
            weight = Lazy(torch.float32, shape, functools.partial(_dequantised, scheme, stored))
            identity = _identity(scheme, self.rank, stored)
            if isinstance(identity.module, layers.ScaledLinear):
                self.rounding, found = identity.module, {f"rounding.{key}": x for key, x in identity.tensors.items()}
        else:
            weight = reader.unquantised(f"{name}.weight", shape)
        by_head = weight.to(reader.dtype).map(lambda x: x.unflatten(0, (self.heads, -1)))
        return found | {
            "to_keys": by_head.map(lambda x: x[:, : self.key_dim].contiguous()),
            "to_values": by_head.map(lambda x: x[:, self.key_dim :].mT.contiguous()),
        }


def _dequantised(scheme: Scheme, stored: dict[str, Lazy]) -> Tensor:
    rows = Embedding(scheme.format, torch.float32)
    for key in stored.keys() & Embedding.__annotations__:
        setattr(rows, key, stored[key].load())
    return rows.forward(torch.arange(len(rows.weight)))


def _identity(scheme: Scheme, size: int, stored: dict[str, Lazy]) -> linears.Layer:
    """A linear that only rounds its input, as the stored one would."""
    format, ones = scheme.format, torch.eye(size, dtype=torch.uint8)
    if format.element == E2M1:
        elements = (ones[:, ::2] * _FP4_ONE + ones[:, 1::2] * (_FP4_ONE << 4)).view(torch_dtype(E2M1))
    else:
        elements = ones.to(torch_dtype(format.element))
    own = {"weight": elements, "scales": torch.ones(format.scale.grid(size, size)).to(torch_dtype(format.scale.dtype))}
    own |= {"global_scale": torch.ones(1)} if format.global_scale else {}
    return stored_linears.layer_of(stored | {key: Lazy.of(tensor) for key, tensor in own.items()}, scheme)

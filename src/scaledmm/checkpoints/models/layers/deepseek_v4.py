"""DeepSeek-V4's attention: a short window of tokens, and entries that each sum up several of the earlier ones."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from scaledmm.checkpoints.models.layers import sparse
from scaledmm.checkpoints.models.layers.caches import Places, adopt
from scaledmm.checkpoints.models.layers.experts import StackReader
from scaledmm.quantisation.lazy import Lazy

if TYPE_CHECKING:
    from scaledmm.checkpoints.models.reader import Reader

_Angles = tuple[Tensor, Tensor]  # each [tokens, rotated columns]


class _Rotating(torch.nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        adopt(self, original, but="rotary_emb")  # the model's own serves
        self.rotate, self.head_dim = sys.modules[type(original).__module__].apply_rotary_pos_emb, original.head_dim


class Attention(_Rotating):
    """All heads share one vector a token, which is both its key and its value."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self.kind, self.scaling, self.window = original.rope_layer_type, original.scaling, original.sliding_window
        self.latest = sparse.Entries(original.kv_proj.weight.dtype, (1, self.head_dim), self.window)
        self.compressor = original.compressor and _Compressor(original.compressor)
        self.o_a_proj = _GroupedOutput(original.o_a_proj)

    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: Any, places: Places | None, **_: object
    ) -> tuple[Tensor, None]:
        if places is None:  # the survey
            return hidden_states, None
        x, (cos, sin) = hidden_states.squeeze(0), (each.squeeze(0) for each in position_embeddings[self.kind])
        latent = self.q_a_norm(self.q_a_proj(x))
        query = self.rotate(self.q_b_norm(self.q_b_proj(latent).unflatten(1, (-1, self.head_dim))), cos, sin)
        entry, wanted = self.rotate(self.kv_norm(self.kv_proj(x)).unsqueeze(1), cos, sin), _last(self.window, places)
        entries, seen = self.latest.recall(entry, wanted, places), wanted >= 0
        if self.compressor and places.context >= self.compressor.rate:
            older, older_seen = self.compressor(x, latent, (cos, sin), places)
            entries, seen = torch.cat([entries, older], 2), torch.cat([seen, older_seen], 2)
        means = sparse.attended(query.float() * self.scaling, entries, entries, seen, self.sinks.float())
        return self.o_b_proj(self.o_a_proj(self.rotate(means.to(x.dtype), cos, -sin).flatten(1))).unsqueeze(0), None


def _last(count: int, places: Places) -> Tensor:
    """The positions [tokens, 1, count] that end with each token's own."""
    return places.positions[:, None, None] + torch.arange(1 - count, 1)


class _Pooling(_Rotating):
    """Every token pools the last `rate`, and with an overlap those before them. The cache keeps one in `rate`."""

    def __init__(self, original: Any, overlaps: bool, entry_shape: tuple[int, ...]) -> None:
        super().__init__(original)
        self.rate, self.overlaps = original.compress_rate, overlaps
        self.span, dtype = self.rate * (1 + overlaps), original.kv_proj.weight.dtype
        self.widths = [original.kv_proj.out_features] * 2 + [original.rotary_emb.config.qk_rope_head_dim] * 2
        self.inputs = sparse.Entries(dtype, (1, sum(self.widths)), self.span)
        self.pooled = sparse.Entries(dtype, entry_shape, stride=self.rate)

    def entry(self: Any, x: Tensor, angles: _Angles, places: Places) -> Tensor:
        """[tokens, 1, head_dim], rotated as the first token of its group is."""
        own, wanted = torch.cat([self.kv_proj(x), self.gate_proj(x), *angles], 1), _last(self.span, places)
        values, gates, cos, sin = self.inputs.recall(own.unsqueeze(1), wanted, places).squeeze(1).split(self.widths, 2)
        gates = gates + self.position_bias.repeat(1 + self.overlaps, 1)
        if self.overlaps:  # a token gives its second half to its own group, and its first to the next
            values, gates = (
                torch.cat([each[:, : self.rate, : self.head_dim], each[:, self.rate :, self.head_dim :]], 1)
                for each in (values, gates)
            )
        pooled = (values * gates.masked_fill(wanted.mT < 0, -torch.inf).softmax(1)).sum(1, keepdim=True)
        rotated: Tensor = self.rotate(self.kv_norm(pooled), cos[:, -self.rate], sin[:, -self.rate])
        return rotated


class _Compressor(_Pooling):
    def __init__(self, original: Any) -> None:
        super().__init__(original, bool(original.overlap_groups), (1, original.head_dim))
        self.indexer = original.indexer and _Indexer(original.indexer)

    def forward(self, x: Tensor, latent: Tensor, angles: _Angles, places: Places) -> tuple[Tensor, Tensor]:
        """The entries that each token attends to, and whether they exist yet."""
        count = places.context // self.rate
        wanted = torch.arange(count).expand(x.shape[0], 1, count)
        if self.indexer and self.indexer.budget < count:
            wanted = self.indexer(x, latent, angles, places)
        entries = self.pooled.recall(self.entry(x, angles, places), wanted, places)
        return entries, wanted < (places.positions[:, None, None] + 1) // self.rate


class _Indexer(_Pooling):
    def __init__(self, original: Any) -> None:
        super().__init__(original, True, (original.head_dim,))
        self.budget = original.index_topk

    def forward(self: Any, x: Tensor, latent: Tensor, angles: _Angles, places: Places) -> Tensor:
        query = self.rotate(self.q_b_proj(latent).unflatten(1, (-1, self.head_dim)), *angles).unsqueeze(1)
        weights = self.scorer.weights_proj(x).unsqueeze(1)  # their positive factors change no choice
        scores: Tensor = self.pooled.scores(self.entry(x, angles, places).squeeze(1), query, weights, places)
        return scores.topk(self.budget).indices


class _GroupedOutput(torch.nn.Module):
    """Each group of heads has its own rows of the weight, so the groups run as experts do."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.count, self.shape = original.n_groups, (original.out_features // original.n_groups, original.in_features)

    def read_from(self, reader: Reader, name: str) -> dict[str, Lazy]:
        self.groups, found = StackReader(reader, self.count).stacked(f"{name}.groups", f"{name}.weight", *self.shape)
        reader.rearranged.update(f"{name}.groups.{index}" for index in range(self.count))
        return {f"groups.{key}": tensor for key, tensor in found.items()}

    def forward(self, x: Tensor) -> Tensor:
        rows = x.unflatten(1, (self.count, -1)).transpose(0, 1)
        owners = torch.arange(self.count, dtype=torch.int32)[:, None].expand(rows.shape[:2])
        ends = torch.ones_like(owners).sum(1).cumsum(0).int()
        result: Tensor = self.groups(rows.flatten(0, 1), ends, owners.flatten())
        return result.unflatten(0, (self.count, -1)).transpose(0, 1).flatten(1)

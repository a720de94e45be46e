"""Attention to a choice of the earlier tokens, and the indexers of DeepSeek-V3.2, GLM-5 and MiniMax-M3 that make it."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from scaledmm.checkpoints.models.layers.caches import Cache, Places, adopt, unwritten
from scaledmm.importer.custom_ops.cached import index_scores, recall
from scaledmm.ops.cached import rewind_for
from scaledmm.ops.sparse import entry_slots
from scaledmm.quantisation.lazy import Lazy

MOST_TOKENS = 128  # in a step, since each gets its own copy of what it attends to


class Chosen(NamedTuple):
    """An indexer's result. Where the budget covers the context, attention is dense, and nothing is chosen."""

    budget: int
    positions: Tensor | None = None  # [tokens, groups of heads, budget]; those after a token's own do not count


class Entries(Cache):
    """A cache of one entry for each `stride` tokens."""

    entries: Tensor

    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...], window: int | None = None, stride: int = 1) -> None:
        super().__init__()
        self.dtype, self.shape, self.sliding_window, self.stride = dtype, shape, window, stride

    def state(self, rows: int, context: int) -> dict[str, Lazy]:
        return {
            "entries": unwritten(
                self.dtype, rows, entry_slots(context, self._window(context), self.stride), *self.shape
            )
        }

    def rewind(self, context: int) -> int:
        return rewind_for(context, self._window(context))

    def most_tokens(self, context: int) -> int:
        return MOST_TOKENS

    def recall(self, entry: Tensor, wanted: Tensor, places: Places) -> Tensor:
        where, window = (places.positions, places.sequences), self._window(places.context)
        found: Tensor = recall(entry.float(), wanted, *where, self.entries, places.context, window, self.stride)
        return found

    def scores(self, entry: Tensor, query: Tensor, weights: Tensor, places: Places) -> Tensor:
        given = entry.float(), query.float(), weights.float(), places.positions, places.sequences
        scores: Tensor = index_scores(*given, self.entries, places.context, self.stride)
        return scores

    def _window(self, context: int) -> int:
        return min(self.sliding_window or context, context)


def attended(query: Tensor, keys: Tensor, values: Tensor, seen: Tensor, sinks: Tensor | None = None) -> Tensor:
    """From scaled queries [tokens, heads, head_dim], and each token's keys and values [tokens, groups, count, _]."""
    scores = (query.unflatten(1, (keys.shape[1], -1)) @ keys.mT).masked_fill(~seen.unsqueeze(2), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(keys.shape[1], -1, 1).expand(*scores.shape[:3], 1)], 3)
    return (scores.softmax(3)[..., : keys.shape[2]] @ values).flatten(1, 2)


class _Indexer(torch.nn.Module):
    def __init__(self, original: Any, key_projection: torch.nn.Linear, budget: int) -> None:
        super().__init__()
        adopt(self, original)
        self.home, self.head_dim, self.budget = sys.modules[type(original).__module__], original.head_dim, budget
        self.cache = Entries(key_projection.weight.dtype, (self.head_dim,))


class TokenIndexer(_Indexer):
    """DeepSeek-V3.2's and GLM-5's, which choose tokens for all heads together."""

    def __init__(self, original: Any, interleaved: bool) -> None:
        super().__init__(original, original.wk, original.index_topk)
        self.rotated, self.interleaved = original.qk_rope_head_dim, interleaved

    def forward(
        self: Any, hidden_states: Tensor, q_resid: Tensor, position_embeddings: Any, places: Places | None
    ) -> Chosen:
        if places is None or places.context <= self.budget:
            return Chosen(self.budget)
        rotate = self.home.apply_rotary_pos_emb_interleave if self.interleaved else self.home.apply_rotary_pos_emb
        heads = self.wq_b(q_resid).unflatten(2, (-1, self.head_dim)), self.k_norm(self.wk(hidden_states)).unsqueeze(2)
        rotated = rotate(*(x[..., : self.rotated] for x in heads), *position_embeddings, unsqueeze_dim=2)
        query, key = (torch.cat([r, x[..., self.rotated :]], 3)[0] for r, x in zip(rotated, heads, strict=True))
        weights = self.weights_proj(hidden_states).transpose(0, 1)  # their positive factors change no choice
        scores = self.cache.scores(key.squeeze(1), query.unsqueeze(1), weights, places)
        return Chosen(self.budget, scores.topk(self.budget).indices)


class BlockIndexer(_Indexer):
    """MiniMax-M3's. Each group of heads takes the latest blocks of tokens, then those with the best single score."""

    def __init__(self, original: Any) -> None:
        super().__init__(original, original.k_proj, original.topk_blocks * original.block_size)
        self.block, self.latest = original.block_size, original.local_blocks

    def forward(
        self: Any, hidden_states: Tensor, position_embeddings: Any, *_: object, places: Places | None, **__: object
    ) -> tuple[Chosen, None]:
        if places is None or places.context <= self.budget:
            return Chosen(self.budget), None
        query = self.q_norm(self.q_proj(hidden_states).unflatten(2, (-1, self.head_dim)))
        key = self.k_norm(self.k_proj(hidden_states).unsqueeze(2))
        angles = (each[..., : self.head_dim] for each in position_embeddings)
        query, key = (x[0] for x in self.home.apply_rotary_pos_emb(query, key, *angles, unsqueeze_dim=2))
        signs = (1.0 - 2.0 * torch.arange(2)).expand(*query.shape[:2], 2)  # x is relu(x) - relu(-x)
        scores = self.cache.scores(key.squeeze(1), query.unsqueeze(2) * signs.unsqueeze(3), signs, places)
        best = F.pad(scores, (0, -places.context % self.block), value=-torch.inf).unflatten(2, (-1, self.block)).amax(3)
        age = places.positions[:, None, None] // self.block - torch.arange(best.shape[2])
        blocks = best.masked_fill((age >= 0) & (age < self.latest), torch.inf).topk(self.budget // self.block).indices
        return Chosen(self.budget, (blocks.unsqueeze(3) * self.block + torch.arange(self.block)).flatten(2)), None

"""Makes transformers' attention call our cached operators, and refuses whatever those would leave out."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor

from scaledmm.checkpoints.models.layers import sparse
from scaledmm.checkpoints.models.layers.caches import Cache, Places, unwritten
from scaledmm.checkpoints.models.layers.rotation import Unrotated
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.importer.custom_ops.cached import attend, recall
from scaledmm.ops.cached import MOST_TOKENS, rewind_for, slots_for
from scaledmm.quantisation.lazy import Lazy

NAME = "scaledmm"
# Keywords that a model passes to every layer, and that change no attention.
_PASSING_THROUGH = {"position_ids", "use_cache", "return_dict", "logits_to_keep", "output_router_logits"}
_PASSING_THROUGH |= {"cache_position"}
# A chunk's mark, in a key and in a query. Their product hides a key, even once an FP8 cache has saturated it.
_KEY_MARK, _QUERY_MARK, _MARK_WIDTH = 256.0, -32768.0, 16


class KVCache(Cache):
    """An attention module gets one as `kv_cache`, on the run that surveys the model."""

    keys: Tensor
    values: Tensor
    scales: Tensor | None

    def __init__(self, key: Tensor, value: Tensor, window: int | None) -> None:
        super().__init__()
        self.dtype, self.kv_heads, self.sizes = key.dtype, key.shape[1], (key.shape[3], value.shape[3])
        self.sliding_window, self.scales = window, None
        self.in_chunks = False  # whether the window stays in place until it is full, and then starts anew
        self.is_latent = False  # whether the values are the start of the keys
        self.budget: int | None = None  # how many tokens an indexer chooses

    def most_tokens(self, context: int) -> int:
        return sparse.MOST_TOKENS if self.is_sparse(context) else MOST_TOKENS

    def window(self, context: int) -> int:
        return min(self.sliding_window or context, context)

    def is_marked(self, context: int) -> bool:
        return self.in_chunks and self.window(context) < context

    def is_sparse(self, context: int) -> bool:
        return self.budget is not None and self.budget < context

    def state(self, rows: int, context: int) -> dict[str, Lazy]:
        sizes = {"keys": self.sizes[0] + _MARK_WIDTH * self.is_marked(context), "values": self.sizes[1]}
        if self.is_latent and self.is_sparse(context):
            del sizes["values"]
        slots = slots_for(context, self.window(context))
        return {name: unwritten(self.dtype, rows, slots, self.kv_heads, size) for name, size in sizes.items()}

    def rewind(self, context: int) -> int:
        return rewind_for(context, self.window(context))


def cached(
    module: Any,
    query: Any,
    key: Any,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    places: Places | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_latent: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """The heads are [1, heads, tokens, head_dim]. Without `places`, this is the survey."""
    chosen = next((each for each in others.values() if isinstance(each, sparse.Chosen)), None)
    if places is None:
        _refuse_unimplemented(module, others | {"attention_mask": attention_mask})
        module.kv_cache = cache = KVCache(key, value, _window(module, sliding_window))
        cache.in_chunks, cache.is_latent = _kind(module) == "chunked_attention", is_latent
        cache.budget = chosen.budget if chosen else None
        return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3]), None
    cos = sin = None
    if isinstance(query, Unrotated):
        (query, cos, sin), key = query, key.heads
    cache, sinks = module.kv_cache, None if s_aux is None else s_aux.float()
    scaling = float(query.shape[3] ** -0.5 if scaling is None else scaling)
    if cache.is_marked(places.context):
        query, key = _marked(query, key, places.positions // cache.sliding_window)
    if chosen and chosen.positions is not None:
        query, key, value = (heads.squeeze(0).transpose(0, 1) for heads in (query, key, value))
        result = _sparsely(cache, query.float() * scaling, key, value, chosen.positions, places).to(query.dtype)
    else:
        result = attend(
            *(heads.transpose(1, 2).flatten(2).squeeze(0) for heads in (query, key, value)),
            *(places.positions, places.sequences, cache.keys, cache.values, cos, sin, sinks, cache.scales),
            places.context,
            cache.window(places.context),
            scaling,
            None if softcap is None else float(softcap),
        ).unflatten(1, (query.shape[1], -1))
    return result.unsqueeze(0), None


def _marked(query: Tensor, key: Tensor, chunks: Tensor) -> tuple[Tensor, Tensor]:
    """A window as long as a chunk reaches into the last chunk only. So each head gains columns that hide that one."""
    columns = torch.arange(_MARK_WIDTH)
    marks = ((columns == (chunks[:, None] + 1) % 2) * _QUERY_MARK, (columns == chunks[:, None] % 2) * _KEY_MARK)
    query, key = (
        torch.cat([heads, mark.to(heads.dtype).expand(*heads.shape[:3], -1)], 3)
        for heads, mark in zip((query, key), marks, strict=True)
    )
    return query, key


def _sparsely(cache: KVCache, query: Tensor, key: Tensor, value: Tensor, chosen: Tensor, places: Places) -> Tensor:
    def recalled(entry: Tensor, entries: Tensor, which: int) -> Tensor:
        where = places.positions, places.sequences, entries, places.context, places.context, 1
        if cache.scales is None:
            found: Tensor = recall(entry.float(), chosen, *where)
            return found
        scaled: Tensor = recall(entry.float() / cache.scales[which], chosen, *where) * cache.scales[which]
        return scaled

    keys = recalled(key, cache.keys, 0)
    values = keys[..., : value.shape[2]] if cache.is_latent else recalled(value, cache.values, 1)
    return sparse.attended(query, keys, values, chosen <= places.positions[:, None, None])


def _kind(module: Any) -> str | None:
    kinds, index = getattr(getattr(module, "config", None), "layer_types", None), getattr(module, "layer_idx", None)
    return kinds[index] if kinds and index is not None and index < len(kinds) else None


def _window(module: Any, given: int | None) -> int | None:
    """A config may have a window of 0 where no layer uses one. transformers takes it literally where one does."""
    if _kind(module) == "chunked_attention":
        given = module.config.attention_chunk_size
    if given == 0 and _kind(module) != "full_attention":
        raise InputError("the config's sliding_window is 0, which hides every token; for no window, set it to null")
    return given or None


def _refuse_unimplemented(module: Any, keywords: dict[str, Any]) -> None:
    faults = {
        f"takes the keyword {name}": value is not None and not (isinstance(value, int | float) and not value)
        for name, value in keywords.items()
        if name not in (*_PASSING_THROUGH, "is_causal") and not isinstance(value, sparse.Chosen)
    }
    faults["is not causal"] = keywords.get("is_causal") is False or not getattr(module, "is_causal", True)
    faults["runs twice on each token"] = hasattr(module, "kv_cache")
    for fault, found in faults.items():
        if found:
            raise UnsupportedProgramError(f"scaledmm does not run {type(module).__name__} here, because it {fault}")


transformers.AttentionInterface.register(NAME, cached)

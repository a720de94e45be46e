"""Makes transformers' attention call `scaledmm.attend`, and refuses whatever that operator would leave out."""

from __future__ import annotations

from typing import Any

import transformers
from torch import Tensor

from scaledmm.checkpoints.models.layers.caches import Cache, Places, unwritten
from scaledmm.checkpoints.models.layers.rotation import Unrotated
from scaledmm.errors import UnsupportedProgramError
from scaledmm.importer.custom_ops.cached import attend
from scaledmm.ops.cached import rewind_for, slots_for
from scaledmm.quantisation.lazy import Lazy

NAME = "scaledmm"
# Keywords that a model passes to every layer, and that change no attention.
_PASSING_THROUGH = {"position_ids", "use_cache", "return_dict", "logits_to_keep", "output_router_logits"}


class KVCache(Cache):
    """An attention module gets one as `kv_cache`, on the run that surveys the model."""

    keys: Tensor
    values: Tensor
    scales: Tensor | None

    def __init__(self, key: Tensor, value: Tensor, window: int | None) -> None:
        super().__init__()
        self.dtype, self.kv_heads, self.sizes = key.dtype, key.shape[1], (key.shape[3], value.shape[3])
        self.sliding_window, self.scales = window, None

    def window(self, context: int) -> int:
        return min(self.sliding_window or context, context)

    def state(self, rows: int, context: int) -> dict[str, Lazy]:
        slots = slots_for(context, self.window(context))
        keys, values = (unwritten(self.dtype, rows, slots, self.kv_heads, size) for size in self.sizes)
        return {"keys": keys, "values": values}

    def rewind(self, context: int) -> int:
        return rewind_for(context, self.window(context))


def _attend(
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
    **others: Any,
) -> tuple[Tensor, None]:
    """The heads are [1, heads, tokens, head_dim]. Without `places`, this is the survey."""
    if places is None:
        _refuse_unimplemented(module, others | {"attention_mask": attention_mask})
        module.kv_cache = KVCache(key, value, sliding_window)
        return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3]), None
    cos = sin = None
    if isinstance(query, Unrotated):
        (query, cos, sin), key = query, key.heads
    cache, sinks = module.kv_cache, None if s_aux is None else s_aux.float()
    result = attend(
        *(heads.transpose(1, 2).flatten(2).squeeze(0) for heads in (query, key, value)),
        *(places.positions, places.sequences, cache.keys, cache.values, cos, sin, sinks, cache.scales),
        places.context,
        cache.window(places.context),
        float(query.shape[3] ** -0.5 if scaling is None else scaling),
        None if softcap is None else float(softcap),
    )
    return result.unsqueeze(0).unflatten(2, (query.shape[1], -1)), None


def _refuse_unimplemented(module: Any, keywords: dict[str, Any]) -> None:
    faults = {
        f"takes the keyword {name}": value is not None and not (isinstance(value, int | float) and not value)
        for name, value in keywords.items()
        if name not in (*_PASSING_THROUGH, "is_causal")
    }
    faults["is not causal"] = keywords.get("is_causal") is False or not getattr(module, "is_causal", True)
    faults["runs twice on each token"] = hasattr(module, "kv_cache")
    for fault, found in faults.items():
        if found:
            raise UnsupportedProgramError(f"scaledmm does not run {type(module).__name__} here, because it {fault}")


transformers.AttentionInterface.register(NAME, _attend)

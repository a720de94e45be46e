"""The description of a checkpoint's attention, which rotates its queries and keys and keeps a KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from scaledmm.core.dtypes import I64, DType
from scaledmm.ops.description import Argument, Description


@dataclass(frozen=True)
class CachedAttention(Description):
    """Causal attention with rotary positions, over a cache."""

    dtype: DType  # of the inputs, the cache and the result; the arithmetic is in float32
    heads: int
    kv_heads: int
    head_dim: int  # of one head
    context: int  # how many positions the cache holds
    window: int  # how many positions a token sees, its own included
    scaling: float

    @property
    def group(self) -> int:
        """How many query heads share one head of the cache."""
        return self.heads // self.kv_heads

    @property
    def arguments(self) -> dict[str, Argument]:
        """Kernels also get the caches `keys` and `values`, whose positions past the last token hold anything."""
        new = Argument(self.dtype, (None, self.kv_heads * self.head_dim))
        angles = Argument(self.dtype, (self.context, self.head_dim))  # with two equal halves
        return {
            "query": Argument(self.dtype, (None, self.heads * self.head_dim)),
            "key": new,
            "value": new,
            "cos": angles,
            "sin": angles,
            # Of the first new token. As a number, it would keep IREE from reusing a command buffer.
            "position": Argument(I64, (1,)),
        }

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("heads", "kv_heads", "head_dim", "context", "window")}

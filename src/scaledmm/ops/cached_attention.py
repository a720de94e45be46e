"""The description of a checkpoint's attention, which keeps a KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from scaledmm.formats.dtypes import F32, DType
from scaledmm.ops.cached import PLACES, Windowed
from scaledmm.ops.description import Argument


@dataclass(frozen=True)
class CachedAttention(Windowed):
    """Causal attention over a cache. The arithmetic is in float32."""

    dtype: DType  # of the inputs and the result
    cache_dtype: DType  # `dtype`, or a low-precision type with one scale for the keys and one for the values
    heads: int
    kv_heads: int
    head_dim: int  # of the queries and the keys
    value_dim: int
    scaling: float
    softcap: float | None = None  # a score becomes `softcap * tanh(score / softcap)`
    rotates: bool = False  # whether it first rotates the halves of each query and key against each other
    sinks: bool = False  # whether each head has one more score, with no value

    @property
    def group(self) -> int:
        """How many query heads share one head of the cache."""
        return self.heads // self.kv_heads

    @property
    def scaled(self) -> bool:
        return self.cache_dtype != self.dtype

    @property
    def arguments(self) -> dict[str, Argument]:
        angles = Argument(self.dtype, (self.context, self.head_dim))  # with two equal halves
        return {
            "query": Argument(self.dtype, (None, self.heads * self.head_dim)),
            "key": Argument(self.dtype, (None, self.kv_heads * self.head_dim)),
            "value": Argument(self.dtype, (None, self.kv_heads * self.value_dim)),
            **PLACES,
            **({"cos": angles, "sin": angles} if self.rotates else {}),
            **({"sinks": Argument(F32, (self.heads,))} if self.sinks else {}),
            **({"scales": Argument(F32, (2,))} if self.scaled else {}),
        }

    def summary(self) -> dict[str, Any]:
        sizes = ("heads", "kv_heads", "head_dim", "rows", "context", "window")
        return {name: getattr(self, name) for name in sizes} | {"cache": self.cache_dtype.name}

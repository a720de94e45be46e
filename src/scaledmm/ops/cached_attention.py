"""The description of a checkpoint's attention, which keeps a KV cache."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from scaledmm.formats.dtypes import F32, DType
from scaledmm.ops.cached import PLACES, Windowed
from scaledmm.ops.description import Argument

SPARE_BIASES = 256  # so that a kernel can load whole vectors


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
    # Whether `biases[head, context - 1 - age]` is added to the score of a key that is `age` positions back.
    biased: bool = False
    # Cross-attention is two ops on one cache. One gives its keys back, and the other takes a source's last position.
    only: Literal["store", "read"] | None = None

    @property
    def stores(self) -> bool:
        return self.only != "read"

    @property
    def reads(self) -> bool:
        return self.only != "store"

    @property
    def for_layout(self) -> CachedAttention:
        return replace(self, only="store", scaling=1.0) if self.only else self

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
        new = {
            "key": Argument(self.dtype, (None, self.kv_heads * self.head_dim)),
            "value": Argument(self.dtype, (None, self.kv_heads * self.value_dim)),
        }
        return {
            **({"query": Argument(self.dtype, (None, self.heads * self.head_dim))} if self.reads else {}),
            **(new if self.stores else {}),
            **PLACES,
            **({"biases": Argument(F32, (self.heads, self.context + SPARE_BIASES))} if self.biased else {}),
            **({"cos": angles, "sin": angles} if self.rotates else {}),
            **({"sinks": Argument(F32, (self.heads,))} if self.sinks else {}),
            **({"scales": Argument(F32, (2,))} if self.scaled else {}),
        }

    def summary(self) -> dict[str, Any]:
        sizes = ("heads", "kv_heads", "head_dim", "rows", "context", "window")
        return {name: getattr(self, name) for name in sizes} | {"cache": self.cache_dtype.name, "only": self.only or ""}

"""A `scaledmm.attend` call, as each form of attention sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from scaledmm.dtypes import DType
from scaledmm.ir.values import Value


@dataclass(frozen=True)
class Attention:
    """Causal attention with rotary positions, over a cache. Layers with equal ones share their code."""

    dtype: DType  # of the inputs, the cache and the result; the arithmetic is in float32
    heads: int
    kv_heads: int
    width: int  # of one head
    context: int  # how many positions the cache holds
    window: int  # how many positions a token sees, its own included
    scaling: float

    @property
    def group(self) -> int:
        """How many query heads share one head of the cache."""
        return self.heads // self.kv_heads


class Arguments(NamedTuple):
    """Tensors of storage types."""

    query: Value  # [tokens, heads * width]
    key: Value  # [tokens, kv_heads * width]
    value: Value
    cos: Value  # [context, width], with two equal halves
    sin: Value
    position: Value  # [1], of the first new token. As a number it would keep IREE from reusing a command buffer
    keys: Value  # the cache, whose positions past the last token hold anything
    values: Value


@dataclass(frozen=True)
class Form:
    """`build(symbol, arguments)` returns the result, shaped like the query, and the updated keys and values."""

    cache_shape: tuple[int, ...]
    build: Callable[[str, Arguments], list[Value]]

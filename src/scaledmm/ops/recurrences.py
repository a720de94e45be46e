"""The descriptions of the two ops of a gated DeltaNet or Mamba-2 layer that carry state from token to token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from scaledmm.formats.dtypes import F32, DType
from scaledmm.ops.cached import PLACES, Cached, Windowed
from scaledmm.ops.description import Argument


@dataclass(frozen=True)
class CausalConvolution(Windowed):
    """Each channel's weighted sum over its window, in float32. The last weight is the token's own."""

    dtype: DType
    channels: int

    @property
    def arguments(self) -> dict[str, Argument]:
        weight = Argument(self.dtype, (self.window, self.channels))
        return {"x": Argument(self.dtype, (None, self.channels)), "weight": weight, **PLACES}

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("channels", "rows", "window")}


@dataclass(frozen=True)
class DeltaRule(Cached):
    """Each head has a matrix S [head_dim, value_dim], which is zero before position 0.

    A token does `S *= decay`, then `S += outer(key, beta * (value - key @ S))`, and gives `query @ S`.
    Unless it `corrects`, it leaves out `key @ S`, which makes this the recurrence of Mamba-2.
    """

    key_heads: int
    heads: int
    head_dim: int
    value_dim: int
    corrects: bool = True

    @property
    def group(self) -> int:
        """How many heads share one query and one key."""
        return self.heads // self.key_heads

    @property
    def arguments(self) -> dict[str, Argument]:
        key, gate = Argument(F32, (None, self.key_heads, self.head_dim)), Argument(F32, (None, self.heads))
        value = Argument(F32, (None, self.heads, self.value_dim))
        return {"query": key, "key": key, "value": value, "decay": gate, "beta": gate, **PLACES}

    @property
    def state(self) -> dict[str, Argument]:
        return {"matrices": Argument(F32, (self.rows, self.heads, self.head_dim, self.value_dim))}

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("heads", "key_heads", "head_dim", "value_dim", "rows")}

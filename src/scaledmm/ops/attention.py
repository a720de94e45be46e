"""The description of `F.scaled_dot_product_attention`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from scaledmm.formats.dtypes import DType
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ops.description import Argument, Description


@dataclass(frozen=True)
class Attention(Description):
    """Shapes are PyTorch's, [..., heads, tokens, head_dim]. Leading axes broadcast, and heads may be grouped."""

    dtype: DType
    query: Shape
    key: Shape
    value: Shape
    scale: float
    mask: Argument | None = None  # booleans that keep a score, or numbers that are added to it
    causal: bool = False
    tokens_first: tuple[str, ...] = ()  # the arguments, or "result", that are stored as [..., tokens, heads, head_dim]

    @property
    def head_dim(self) -> int:
        return self.query[-1] or 0

    @property
    def value_dim(self) -> int:
        return self.value[-1] or 0

    @property
    def arguments(self) -> dict[str, Argument]:
        shapes = {"query": self.query, "key": self.key, "value": self.value}
        found = {name: Argument(self.dtype, self.reordered(name, shape)) for name, shape in shapes.items()}
        return found | ({"mask": self.mask} if self.mask else {})

    def reordered(self, name: str, sizes: Any) -> tuple[Any, ...]:
        """The stored order of a tensor's sizes from PyTorch's, or the reverse."""
        return (*sizes[:-3], sizes[-2], sizes[-3], sizes[-1]) if name in self.tokens_first else tuple(sizes)

    def summary(self) -> dict[str, Any]:
        mask = "causal" if self.causal else self.mask.dtype.name if self.mask else ""
        heads, queries, head_dim = (1, *self.query)[-3:]
        return {"heads": heads, "queries": queries, "keys": self.key[-2], "head_dim": head_dim, "mask": mask}

"""What a dialect reads from a config: how each linear is stored, and how the KV cache is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scaledmm.checkpoints.files.stored import Tensors
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.formats.dtypes import E2M1, HIGH_PRECISION

SchemeOf = Callable[[str], Scheme | None]  # from a linear's stored name; None if it is not quantised


@dataclass(frozen=True)
class CacheScheme:
    """A KV cache in E4M3, with one static scale for a layer's keys and one for its values."""

    names: tuple[tuple[str, str], ...]  # of the two scales within an attention module, in each spelling of the tool
    may_be_unscaled: bool = False  # whether a checkpoint that stores no such scale at all means scales of 1

    def scales(self, tensors: Tensors, attention: str) -> tuple[Tensor, Tensor]:
        """Those of the keys and of the values, each float32 [1]. The cache holds `fp8(x / scale)`."""
        endings = tuple(f".{name}" for pair in self.names for name in pair)
        if self.may_be_unscaled and not any(name.endswith(endings) for name in tensors):
            return torch.ones(1), torch.ones(1)
        names = next((pair for pair in self.names if f"{attention}.{pair[0]}" in tensors), self.names[0])
        keys, values = (tensors.take_scale(f"{attention}.{name}", HIGH_PRECISION) for name in names)
        return keys, values


@dataclass(frozen=True)
class Quantisation:
    scheme_of: SchemeOf
    cache: CacheScheme | None = None  # None keeps the KV cache in the activations' type

    def with_int8_activations(self) -> Quantisation:
        """Changes only the linears whose weights have 4 bits."""

        def scheme_of(name: str) -> Scheme | None:
            scheme = self.scheme_of(name)
            return scheme.with_int8_activations if scheme and scheme.format.element == E2M1 else scheme

        return replace(self, scheme_of=scheme_of)

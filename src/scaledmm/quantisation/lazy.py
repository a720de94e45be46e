"""Tensors that are read or computed only when needed, so that memory holds one weight at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from scaledmm.formats.dtypes import DType


@dataclass(frozen=True, eq=False)
class Lazy:
    """A tensor that has not been read or computed yet."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    load: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Lazy:
        return cls(tensor.dtype, tuple(tensor.shape), lambda: tensor)

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Lazy:
        example = function(torch.empty(self.shape, dtype=self.dtype, device="meta"))
        return Lazy(example.dtype, tuple(example.shape), lambda: function(self.load()))

    def to(self, dtype: torch.dtype) -> Lazy:
        return self if dtype == self.dtype else self.map(lambda tensor: tensor.to(dtype))


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found

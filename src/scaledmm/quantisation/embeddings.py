"""The module that takes the place of an embedding. It is written in ordinary ops, so it runs wherever they do."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scaledmm.core.weights import number_type
from scaledmm.formats.dtypes import DType
from scaledmm.formats.formats import Format


class Embedding(torch.nn.Module):
    """Gives dequantised rows in `dtype`. Without a format, the weight is unquantised, in any float type.

    Its tensors become buffers once it is part of a model, and a tied head may hold the same ones.
    """

    weight: Tensor
    scales: Tensor  # a plain matrix, or any reshape of it
    global_scale: Tensor

    def __init__(self, format: Format | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.format, self.dtype = format, dtype
        for name in Embedding.__annotations__:
            setattr(self, name, None)

    def forward(self, input: Tensor) -> Tensor:
        if self.format is None:
            return F.embedding(input, self.weight).to(self.dtype)
        values = _decoded_rows(input, self.weight, self.format.element)
        values = values * self._factors(input, self.format, values.shape[-1])
        return (values * self.global_scale.reshape(()) if self.format.global_scale else values).to(self.dtype)

    def _factors(self, ids: Tensor, format: Format, k: int) -> Tensor:
        """Each value's scale, or one that broadcasts along its row."""
        n, scale = self.weight.shape[0], format.scale
        rows = ids if scale.block_rows == 1 else ids // (scale.block_rows or n)
        factors = _decoded_rows(rows, self.scales.reshape(scale.grid(n, k)), scale.dtype)
        if scale.block_k is None:
            return factors
        return factors.unsqueeze(-1).expand(*factors.shape, scale.block_k).flatten(-2)[..., :k]


def _decoded_rows(ids: Tensor, matrix: Tensor, dtype: DType) -> Tensor:
    """In float32. Neither torch nor TOSA gathers or casts every low-precision float, so those are read as bytes."""
    if not dtype.low_precision:
        values = F.embedding(ids, matrix).float()
        return values if dtype.step in (None, 1) else values * dtype.step
    codes = _unpacked(F.embedding(ids, matrix.view(torch.uint8)).int(), dtype)
    meanings = np.arange(1 << dtype.bits, dtype=np.uint8).view(number_type(dtype)).astype(np.float32)
    table = torch.tensor(meanings.tolist(), dtype=torch.float32, device=matrix.device)
    decoded: Tensor = torch.ops.aten._unsafe_index(table, [codes])  # no code is out of range, so none is checked
    return decoded


def _unpacked(stored: Tensor, dtype: DType) -> Tensor:
    """One code an element, from one byte an element."""
    if dtype.group == 1:
        return stored
    size = dtype.stored_size(dtype.group)
    groups = stored.unflatten(-1, (stored.shape[-1] // size, size))
    words = sum((groups[..., i : i + 1] * 256**i for i in range(1, size)), groups[..., :1])
    shifts = torch.arange(0, 8 * size, dtype.bits, dtype=torch.int32, device=stored.device)
    return torch.bitwise_and(torch.bitwise_right_shift(words, shifts), (1 << dtype.bits) - 1).flatten(-2)

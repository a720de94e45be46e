"""PyTorch leaves the order of equal elements open. A comparison has eager take the order that compiled models take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return torch.sort(x, dim=dim, descending=descending, stable=True)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
    return tuple(each.narrow(dim, 0, k).contiguous() if x.dim() else each for each in _sort(x, dim, largest))


STABLE: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.sort.default: _sort,
    torch.ops.aten.sort.stable: _sort,
    torch.ops.aten.topk.default: _topk,
}

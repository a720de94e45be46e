"""Statistics, norms and order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scaledmm.importer.decompositions.rules import in_float32, is_static, rule
from scaledmm.importer.graphs.editing import aten

Axes = int | Sequence[int] | None
prims = torch.ops.prims


def _axes(x: Tensor, dim: Axes) -> list[int]:
    """None and an empty list both name every axis."""
    return [dim] if isinstance(dim, int) else list(dim or range(x.dim()))


@rule(aten.any)
def _any(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return x.bool() if dim in ([], ()) else x.bool().amax(_axes(x, dim), keepdim)


@rule(aten.all)
def _all(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return ~_any(~x.bool(), dim, keepdim)


rule(aten.max.other)(torch.maximum)
rule(aten.min.other)(torch.minimum)


@rule(aten.var_mean.correction)
@in_float32
def _var_mean(x: Tensor, dim: Axes = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    axes = _axes(x, dim)
    mean, count = x.mean(axes, keepdim=True), math.prod(x.shape[axis] for axis in axes if x.dim())
    lost = 1 if correction is None else correction
    is_known = is_static(count) and isinstance(lost, (int, float))
    freedom = max(count - lost, 0) if is_known else (x.new_full((), count) - lost).clamp(min=0)
    squares = ((x - mean) ** 2).sum(axes, keepdim)
    return squares / freedom, mean.reshape(squares.shape)


rule(aten.var.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
rule(aten.std.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0].sqrt())
rule(prims.var)(lambda x, dims, correction=1, **_: _var_mean(x, dims, correction=correction)[0])


@rule(aten.topk)
def _topk(x: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    return [aten.slice.Tensor(part, dim, 0, k) if x.dim() else part for part in x.sort(dim, largest)]


@rule(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return [part.select(dim, k - 1) if x.dim() else part for part in x.sort(dim)]


@rule(aten.median.default)
def _median(x: Tensor) -> Tensor:
    flat = x.reshape(x.numel())
    return torch.where(flat.isnan().any(), flat.amax(), flat.sort()[0][(x.numel() - 1) // 2])


@rule(aten._softmax, aten.softmax.int)
def _softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    powers = _below_largest(x, dim, dtype).exp()
    return powers / powers.sum(dim, keepdim=True)


@rule(aten._log_softmax, aten.log_softmax.int)
def _log_softmax(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    shifted = _below_largest(x, dim, dtype)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _below_largest(x: Tensor, dim: int, dtype: Any) -> Tensor:
    x = x.to(dtype) if isinstance(dtype, torch.dtype) else x
    x = x if x.dtype == torch.float64 else x.float()
    return x - x.amax(dim, keepdim=True)


@rule(aten._safe_softmax)
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros for a row that is all -inf."""
    return torch.where(x.amax(dim, keepdim=True) == -math.inf, 0.0, _softmax(x, dim, dtype))


@rule(aten._cdist_forward, aten.cdist)
@in_float32
def _cdist(x: Tensor, y: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


@rule(aten._pdist_forward, aten.pdist)
@in_float32
def _pdist(x: Tensor, p: float = 2) -> Any:
    if not is_static(x.shape[0]):
        return NotImplemented
    pairs = [(i, j) for i in range(x.shape[0]) for j in range(i + 1, x.shape[0])]
    first, second = (x[torch.tensor(side)] for side in zip(*pairs, strict=True))
    return torch.linalg.vector_norm(first - second, p, -1)

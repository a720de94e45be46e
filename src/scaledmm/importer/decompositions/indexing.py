"""Scatters, searches and counts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scaledmm.importer.decompositions.rules import along, in_float32, is_static, require, rule, trailing
from scaledmm.importer.graphs.editing import aten

_FEW = 64  # values, with each of which another is compared sooner than it is searched for


@rule(aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None = None) -> Tensor:
    values = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    if reduce is None:
        return x.scatter(dim, index, values)
    return x.scatter_reduce(dim, index, values, "sum" if reduce == "add" else "prod")


@rule(aten.scatter_reduce.two)
@in_float32
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    start = x if include_self else x.scatter(dim, index, _identity(reduce, x.dtype))
    if reduce != "mean":
        return start.scatter_reduce(dim, index, source, reduce)
    counts = torch.full(x.shape, int(include_self)).scatter_add(dim, index, torch.ones_like(index, dtype=torch.int64))
    mode = None if x.is_floating_point() else "floor"
    return start.scatter_add(dim, index, source).div(counts.clamp(min=1), rounding_mode=mode)


def _identity(reduce: str, dtype: torch.dtype) -> float:
    if reduce not in ("amax", "amin") or dtype == torch.bool:
        return reduce in ("prod", "amin")
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if reduce == "amax" else high


@rule(aten.index_reduce)
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    spread = trailing(index.long(), max(0, x.dim() - 1 - dim % max(1, x.dim()))).expand(source.shape)
    return x.scatter_reduce(dim, spread, source, reduce, include_self=include_self)


@rule(aten.index_add.default)
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    return x.index_add(dim, index, (source * alpha).to(x.dtype))


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    target, fill = x if x.dim() else x[None], value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    return aten.index_put(target, [*[None] * (dim % target.dim()), index], fill)


@rule(aten._unsafe_index_put, aten._index_put_impl)
def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False, *_: Any) -> Tensor:
    return aten.index_put(x, indices, values, accumulate)


@rule(aten._unsafe_masked_index)
def _masked_index(x: Tensor, mask: Tensor, indices: Sequence[Any], fill: Any) -> Tensor:
    return torch.where(mask, aten._unsafe_index(x, indices), fill)


@rule(aten.take)
def _take(x: Tensor, index: Tensor) -> Tensor:
    return x.reshape(x.numel())[index.reshape(index.numel())]


@rule(aten.masked_scatter)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    require(mask.sum() <= source.numel(), "the mask of masked_scatter selects more elements than its source has")
    places = mask.reshape(mask.numel()).cumsum(0).reshape(mask.shape) - 1
    return x if is_static(source.numel(), 0) else torch.where(mask, along(0, source.reshape(source.numel()), places), x)


@rule(aten.one_hot)
def _one_hot(index: Tensor, classes: Any = -1) -> Any:
    if is_static(classes, -1):
        return NotImplemented
    require((index >= 0) & (index < classes), "a class of one_hot is out of range; check the inputs' values")
    return index.unsqueeze(-1) == torch.arange(classes)


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    ordered: Tensor,
    values: Any,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Brings a call into the form of its row. One that has that form is on its way to TOSA, and counts."""
    if isinstance(values, Tensor) and values.dtype == ordered.dtype and side is None and sorter is None:
        ordered, values = ordered.unsqueeze(-2) if ordered.dim() > 1 else ordered, values.unsqueeze(-1)
        return (~(ordered > values if right else ordered >= values)).sum(-1)
    ordered = ordered if sorter is None else ordered.gather(-1, sorter)
    return _search(ordered, values, right or side == "right")


def _search(ordered: Tensor, values: Any, right: bool) -> Tensor:
    ordered, values = _of_one_type(ordered, values)
    return aten.searchsorted.Tensor(ordered, values, right=right)


def _of_one_type(*given: Any) -> list[Tensor]:
    dtype = torch.result_type(*given)
    return [x.to(dtype) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype) for x in given]


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(values: Any, boundaries: Tensor, *, right: bool = False, **_: Any) -> Tensor:
    return _search(boundaries, values, right)


@rule(aten.isin.Tensor_Tensor)
def _isin(x: Tensor, members: Tensor, *, invert: bool = False, **_: Any) -> Tensor:
    x, members = _of_one_type(x, members)
    members = members.reshape(members.numel())
    if any(is_static(count) and count <= _FEW for count in (x.numel(), members.numel())):
        found = (x.unsqueeze(-1) == members).any(-1)
    else:
        # A search needs an order, so NaN counts as infinity there.
        ordered = (torch.where(members.isnan(), math.inf, members) if x.is_floating_point() else members).sort()[0]
        found = _search(ordered, x, True) > _search(ordered, x, False)
        found = found & ((x != math.inf) | (members == math.inf).any()) if x.is_floating_point() else found
    return ~found if invert else found


@rule(aten.repeat_interleave.Tensor)
def _repeat_interleave(counts: Tensor, output_size: Any = None) -> Any:
    if output_size is None:
        return NotImplemented
    require(
        (counts >= 0).all() & (counts.sum() == output_size), "the repeats are negative, or do not sum to output_size"
    )
    return _search(counts.cumsum(0), torch.arange(output_size), True)


@rule(aten.histc)
@in_float32
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = x.reshape(x.numel())
    low, high = (x.amin(), x.amax()) if min == max else (x.new_full((), min), x.new_full((), max))
    if min == max:
        require(low.isfinite() & high.isfinite(), "the range of histc's input is not finite")
        low, high = low - (low == high).to(x.dtype), high + (low == high).to(x.dtype)
    places = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return torch.zeros(bins, dtype=torch.int32).scatter_add(0, places, ((x >= low) & (x <= high)).int())


@rule(aten._embedding_bag, aten._embedding_bag_forward_only)
@in_float32
def _embedding_bag(
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_index: int = -1,
) -> list[Tensor]:
    """The other results serve only gradients."""
    ends = torch.cat([offsets[1:], offsets.new_full((1,), index.shape[0])])
    require(
        (offsets[0] == 0) & (offsets <= ends).all(), "the offsets of embedding_bag must rise from 0 to at most its size"
    )
    bags = offsets.shape[0] - include_last_offset
    rows = torch.embedding(table, index)
    rows = rows if weights is None else rows * weights[:, None]
    # What belongs to no bag goes to one more.
    bag = torch.where(index == padding_index, bags, _search(offsets, torch.arange(index.shape[0]), True) - 1)
    start, reduce = rows.new_zeros(bags + 1, table.shape[1]), ("sum", "mean", "amax")[mode]
    return [start.scatter_reduce(0, bag[:, None].expand(rows.shape), rows, reduce, include_self=False)[:bags]]

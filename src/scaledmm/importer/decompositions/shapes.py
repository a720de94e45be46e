"""Ops that make tensors, or move their elements. PyTorch's rules for these go through strides, or branch on sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scaledmm.importer.decompositions.rules import RefusedError, along, is_static, rule, trailing
from scaledmm.importer.graphs.editing import aten

prims = torch.ops.prims


def _register_fills() -> None:
    for name, value in ("zeros", 0), ("ones", 1), ("empty", 0):
        rule(getattr(aten, name))(lambda size, value=value, **how: _full(size, value, torch.float32, how))
        rule(getattr(aten, f"{name}_like"))(lambda x, value=value, **how: _full(x.shape, value, x.dtype, how))
        rule(getattr(aten, f"new_{name}"))(lambda x, size, value=value, **how: _full(size, value, x.dtype, how))
    rule(aten.empty_strided, aten.empty_permuted)(lambda size, _, **how: _full(size, 0, torch.float32, how))
    rule(aten.new_empty_strided)(lambda x, size, _, **how: _full(size, 0, x.dtype, how))
    rule(aten.full_like, aten.fill.Scalar)(lambda x, value, **how: _full(x.shape, value, x.dtype, how))
    rule(aten.new_full)(lambda x, size, value, **how: _full(size, value, x.dtype, how))
    rule(aten.zero)(lambda x: _full(x.shape, 0, x.dtype, {}))


def _full(size: Sequence[Any], value: Any, dtype: torch.dtype, how: dict[str, Any]) -> Tensor:
    return torch.full(list(size), value, dtype=how.get("dtype") or dtype)


_register_fills()


@rule(aten.arange)
def _arange(*bounds: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if all(isinstance(bound, (int, torch.SymInt)) and not isinstance(bound, bool) for bound in (start, end, step)):
        return aten.arange.start_step(start, end, step, dtype=dtype)
    count = aten.arange.start_step(start, end, step, dtype=dtype).shape[0]
    if dtype is not None and not dtype.is_floating_point:
        start, step = int(start), int(step)
    return torch.arange(count, dtype=torch.float64 if dtype == torch.float64 else None) * step + start


@rule(aten.eye.default, aten.eye.m)
def _eye(rows: Any, columns: Any = None, **_: Any) -> Tensor:
    """PyTorch's rule counts in uint16 from 256 on. The recorder gives the result its op's type."""
    return torch.arange(rows)[:, None] == torch.arange(rows if columns is None else columns)


@rule(aten._to_copy, aten.to.dtype)
def _same_type(x: Tensor, dtype: torch.dtype | None = None, *_: Any, **__: Any) -> Any:
    return x if dtype in (None, x.dtype) else NotImplemented


@rule(aten.copy.default, aten.fill.Tensor)
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.reshape(source.shape[max(0, source.dim() - x.dim()) :]).to(x.dtype).expand(x.shape)


@rule(aten.permute, aten.transpose.int, aten.t)
def _transpose_of_few_axes(x: Tensor, *_: Any) -> Any:
    return x if x.dim() < 2 else NotImplemented


@rule(aten.squeeze, prims.squeeze)
def _squeeze(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    """Export has a guard for each dynamic size that it has kept."""
    named = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {axis % max(1, x.dim()) for axis in named}
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes or not is_static(size, 1)])


@rule(aten.flatten.using_ints, aten.unflatten.int, aten.view_as, aten.reshape_as, aten.view_copy.default)
@rule(aten.lift_fresh_copy, aten.lift_fresh, aten.detach_, aten.resolve_conj, aten.resolve_neg, prims.view_of)
def _same_elements(x: Tensor, *_: Any, **__: Any) -> Tensor:
    """The recorder gives a result its op's shape."""
    return x


@rule(aten.split_with_sizes, aten.split_with_sizes_copy)
def _split_with_sizes(x: Tensor, sizes: Sequence[Any], dim: int = 0) -> list[Tensor]:
    ends = list(itertools.accumulate(sizes))
    return [aten.slice.Tensor(x, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)]


@rule(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(x: Tensor, size: Any, dim: int = 0) -> list[Tensor]:
    """Export has a guard on the number of parts."""
    return _split_with_sizes(x, [part.shape[dim] for part in aten.split.Tensor(x, size, dim)], dim)


@rule(aten.cat)
def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = aten.cat(parts, dim).dtype
    return torch.cat([part.to(dtype) for part in parts if not any(is_static(size, 0) for size in part.shape)], dim)


@rule(aten.stack)
def _stack(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([part.unsqueeze(dim) for part in parts], dim)


@rule(aten.slice_scatter)
def _slice_scatter(x: Tensor, source: Tensor, *where: Any, **named: Any) -> Tensor:
    is_empty = any(is_static(size, 0) for size in source.shape)
    return x if is_empty else aten.slice_scatter(x, source.to(x.dtype), *where, **named)


@rule(aten.select_scatter)
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    start = index % x.shape[dim] if not is_static(index) or index < 0 else index
    return aten.slice_scatter(x, source.unsqueeze(dim), dim, start, start + 1)


@rule(aten.repeat)
def _repeat(x: Tensor, counts: Sequence[Any]) -> Tensor:
    pairs = list(zip(counts, [*[1] * (len(counts) - x.dim()), *x.shape], strict=True))
    spaced = x.reshape([size for _, own in pairs for size in (1, own)])
    return spaced.expand([size for pair in pairs for size in pair]).reshape([count * own for count, own in pairs])


@rule(aten.flip, prims.rev)
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.dim() else ():
        x = along(dim, x, x.shape[dim] - 1 - torch.arange(x.shape[dim]))
    return x


@rule(aten.roll)
def _roll(x: Tensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.reshape(x.numel()), shifts, [0])
    for shift, dim in zip(shifts, dims, strict=True):
        if is_static(shift) and is_static(x.shape[dim]):
            x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim)
        else:
            x = along(dim, x, torch.arange(x.shape[dim]) - shift % torch.sym_max(x.shape[dim], 1))
    return x


@rule(aten.unfold, aten.unfold_copy)
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.dim():
        return x
    starts = torch.arange((x.shape[dim] - size) // step + 1) * step
    return along(dim, x, starts[:, None] + torch.arange(size)).movedim(dim % x.dim() + 1, -1)


@rule(aten.diagonal.default, aten.diagonal_copy)
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    moved, places = _diagonal_places(x, offset, dim1, dim2)
    return aten._unsafe_index.Tensor(moved, places)


@rule(aten.diagonal_scatter)
def _diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    moved, places = _diagonal_places(x, offset, dim1, dim2)
    return aten.index_put(moved, places, source.to(x.dtype)).movedim((-2, -1), (dim1, dim2))


def _diagonal_places(x: Tensor, offset: int, dim1: int, dim2: int) -> tuple[Tensor, list[Tensor | None]]:
    row, column = max(0, -offset), max(0, offset)
    steps = torch.arange(torch.sym_max(0, torch.sym_min(x.shape[dim1] - row, x.shape[dim2] - column)))
    return x.movedim((dim1, dim2), (-2, -1)), [*[None] * (x.dim() - 2), steps + row, steps + column]


@rule(aten.as_strided, aten.as_strided_copy, prims.as_strided)
def _as_strided(x: Tensor, size: Sequence[Any], stride: Sequence[Any], offset: Any = None) -> Tensor:
    return along(0, x.reshape(x.numel()), _strided_places(x, size, stride, offset))


@rule(aten.as_strided_scatter)
def _as_strided_scatter(x: Tensor, source: Tensor, size: Any, stride: Any, offset: Any = None) -> Tensor:
    return x.reshape(x.numel()).index_put((_strided_places(x, size, stride, offset),), source)


def _strided_places(x: Tensor, size: Sequence[Any], stride: Sequence[Any], offset: Any) -> Tensor:
    last = sum((count - 1) * step for count, step in zip(size, stride, strict=True)) + (offset or 0)
    if not x.is_contiguous() or (offset is not None and x.storage_offset() != 0) or last >= x.numel():
        raise RefusedError("reads memory by a layout that a compiled model lacks", "apply it to a contiguous copy")
    if not is_static(last) or not is_static(x.numel()):
        aten._assert_scalar(last < x.numel(), "as_strided reaches past the end of its tensor")
    places = torch.full((), offset or 0)
    for count, step in zip(size, stride, strict=True):
        places = trailing(places, 1) + torch.arange(count) * step
    return places


@rule(aten.pad)
def _pad(x: Tensor, widths: Sequence[Any], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode == "constant":
        return aten.constant_pad_nd(x, widths, 0 if value is None else value)
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        size = x.shape[-axis]
        places = torch.arange(size + before + after) - before
        if mode == "circular":
            first, last = -torch.sym_min(before, 0), size + torch.sym_min(after, 0)
            places = torch.where(
                places < first, places + (last - first), torch.where(places >= last, places - (last - first), places)
            )
        x = along(
            -axis,
            x,
            {"reflect": size - 1 - (size - 1 - places.abs()).abs(), "replicate": places.clamp(0, size - 1)}.get(
                mode, places
            ),
        )
    return x


for _mode, _name in ("reflect", "reflection"), ("replicate", "replication"):
    rule(*(getattr(aten, f"{_name}_pad{rank}d") for rank in (1, 2, 3)))(
        lambda x, widths, mode=_mode: _pad(x, widths, mode)
    )


@rule(aten.sym_numel, aten.numel)
def _numel(x: Tensor) -> Any:
    return math.prod(x.shape)

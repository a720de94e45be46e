"""Pooling and resampling, one axis at a time. Each result has a window of places, of which some may not count."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scaledmm.importer.decompositions.rules import RefusedError, along, in_float32, is_static, rule, trailing
from scaledmm.importer.graphs.editing import aten


@dataclass(frozen=True)
class _Windows:
    """Along one axis, which counts from the end."""

    axis: int
    places: Tensor  # [window, result]
    inside: Tensor  # of the same shape
    divisors: Tensor  # [result]

    def of(self, x: Tensor, outside: Any) -> Tensor:
        """The windows' axis goes before this one."""
        return torch.where(trailing(self.inside, -1 - self.axis), along(self.axis, x, self.places), outside)


def _sliding(
    rank: int, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, count_padding: bool
) -> list[_Windows]:
    lists = (
        [given] if isinstance(given, int) else list(given) for given in (kernel, stride or kernel, padding, dilation)
    )
    found = []
    for axis, width, step, margin, gap in zip(range(-rank, 0), *(each * rank for each in lists), strict=False):
        size = x.shape[axis]
        count = (size + 2 * margin - gap * (width - 1) - 1 + (step - 1) * ceil_mode) // step + 1
        if ceil_mode:  # the last window must start before the padding
            count = torch.sym_min(count, (size + margin - 1) // step + 1)
        places = torch.arange(width)[:, None] * gap + (torch.arange(count) * step - margin)
        inside, starts = (places >= 0) & (places < size), places[0]
        low, high = (-margin, size + margin) if count_padding else (0, size)
        found.append(_Windows(axis, places, inside, (starts + width).clamp(max=high) - starts.clamp(min=low)))
    return found


def _adaptive(x: Tensor, counts: Sequence[Any]) -> list[_Windows]:
    found = []
    for axis, count in zip(range(-len(counts), 0), counts, strict=True):
        size, steps = x.shape[axis], torch.arange(count)
        starts, ends = steps * size // count, ((steps + 1) * size + (count - 1)) // count
        even = is_static(count, 1) or is_static(size % count, 0)
        places = torch.arange(size // count if even else size // count + 2)[:, None] + starts
        found.append(_Windows(axis, places, places < ends, ends - starts))
    return found


@in_float32
def _means(x: Tensor, windows: Sequence[_Windows], divisor: Any = None) -> Tensor:
    for each in windows:
        x = each.of(x, 0).sum(each.axis - 1)
    divisor = divisor or math.prod(trailing(each.divisors, -1 - each.axis) for each in windows)
    return x.div(divisor, rounding_mode=None if x.is_floating_point() else "trunc")


def _maxima(x: Tensor, windows: Sequence[_Windows]) -> tuple[Tensor, Tensor]:
    """And their places in the pooled axes, flattened. Of equals the first is taken, and of NaNs the last."""
    sizes = x.shape[-len(windows) :]
    least = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    places = torch.arange(math.prod(sizes)).reshape(sizes).expand(x.shape)
    for each in reversed(windows):
        candidates, theirs = each.of(x, least), each.of(places, math.prod(sizes))
        x = candidates.amax(each.axis - 1)
        first = torch.where(candidates == x.unsqueeze(each.axis - 1), theirs, math.prod(sizes)).amin(each.axis - 1)
        places = torch.where(x.isnan(), torch.where(candidates.isnan(), theirs, 0).amax(each.axis - 1), first)
    return x, places


def _max_pool(
    rank: int, x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[Tensor, Tensor]:
    return _maxima(x, _sliding(rank, x, kernel, stride, padding, dilation, ceil_mode, False))


def _avg_pool(
    rank: int,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    return _means(x, _sliding(rank, x, kernel, stride, padding, 1, ceil_mode, count_include_pad), divisor_override)


for _rank in 1, 2, 3:
    rule(getattr(aten, f"max_pool{_rank}d_with_indices"))(functools.partial(_max_pool, _rank))
    rule(getattr(aten, f"max_pool{_rank}d"))(lambda *args, rank=_rank, **kwargs: _max_pool(rank, *args, **kwargs)[0])
    rule(getattr(aten, f"avg_pool{_rank}d"))(functools.partial(_avg_pool, _rank))


@rule(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d)
@rule(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def _adaptive_avg_pool(x: Tensor, counts: Sequence[Any]) -> Tensor:
    if all(is_static(count, 1) for count in counts):
        return x.mean(list(range(-len(counts), 0)), keepdim=True)
    return _means(x, _adaptive(x, counts))


@rule(aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def _adaptive_max_pool(x: Tensor, counts: Sequence[Any]) -> tuple[Tensor, Tensor]:
    return _maxima(x, _adaptive(x, counts))


@rule(aten.im2col)
def _im2col(x: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    """The recorder gives the result its op's shape."""
    rows, columns = _sliding(2, x, kernel, stride, padding, dilation, False, False)
    places = [rows.places[:, None, :, None], columns.places[:, None]]
    inside = rows.inside[:, None, :, None] & columns.inside[:, None]
    return torch.where(inside, aten._unsafe_index(x, [*[None] * (x.dim() - 2), *places]), x.new_zeros(()))


@rule(aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa)
def _interpolate(x: Tensor, *_: object, **__: object) -> object:
    if not x.is_floating_point():
        cause = "of integers rounds in fixed point, in a way that differs among PyTorch's own kernels"
        raise RefusedError(cause, "convert the image to float32 first")
    return NotImplemented

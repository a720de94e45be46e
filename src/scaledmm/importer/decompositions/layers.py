"""Products, convolutions and attention, in terms of `mm`, `bmm` and a plain convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scaledmm.importer.decompositions.reductions import safe_softmax
from scaledmm.importer.decompositions.rules import along, in_float32, rule, trailing
from scaledmm.importer.graphs.editing import aten


@rule(aten.matmul, aten.mv)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """The recorder gives the result its op's shape."""
    if a.dim() == b.dim() == 1:
        return a.dot(b)
    a, b = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    if b.dim() == 2:
        return a.reshape(math.prod(a.shape[:-1]), a.shape[-1]).mm(b)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (x.expand(*batch, *x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return left.bmm(right)


@rule(aten.mm.default)
def _mm(a: Tensor, b: Tensor) -> Tensor:
    """IREE would sum a long K one term after another. The kernel of `bmm` sums it in blocks."""
    return a[None].bmm(b[None]) if a.is_floating_point() else _product_of_integers(a, b)


@rule(aten.bmm.default, aten._int_mm)
def _product_of_integers(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.int64 if a.dtype == torch.int64 else torch.int32
    return (a.to(dtype).unsqueeze(-1) * b.to(dtype).unsqueeze(-3)).sum(-2, dtype=dtype)


@rule(aten.dot, aten.vdot)
@in_float32
def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum()


@rule(aten.linear)
@in_float32
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.t() if bias is None else x @ weight.t() + bias


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv)
@in_float32
def _add_product(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """A beta of 0 ignores `x`, even its NaN."""
    number = float if x.is_floating_point() else int
    product = a @ b * number(alpha)
    return product if beta == 0 else product + x * number(beta)


@rule(aten.bilinear)
@in_float32
def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear((x.unsqueeze(-1) * y.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


@rule(aten.scaled_dot_product_attention)
@in_float32
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    factor = query.new_full((), query.shape[-1]).rsqrt() if scale is None else scale
    scores = query @ key.transpose(-2, -1) * factor
    if is_causal:
        attn_mask = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
    if attn_mask is not None:
        scores = scores + (torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask)
    return safe_softmax(scores, -1) @ value


def _per_axis(given: Sequence[Any], rank: int) -> list[Any]:
    return list(given) * rank if len(given) == 1 else list(given)


@rule(aten.conv1d, aten.conv2d, aten.conv3d)
def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Any = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    rank = weight.dim() - 2
    x, dilation = x if x.dim() == weight.dim() else x[None], _per_axis(dilation, rank)
    if padding == "same":
        spans = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        if any(span % 2 for span in spans):
            x = F.pad(x, [width for span in reversed(spans) for width in (0, span % 2)])
        padding = [span // 2 for span in spans]
    padding = _per_axis([0] if padding == "valid" else padding, rank)
    return aten.convolution(x, weight, bias, _per_axis(stride, rank), padding, dilation, False, [0] * rank, groups)


@rule(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> Tensor:
    x = x if x.dim() == weight.dim() else x[None]
    return _convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)


@rule(aten.convolution.default)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    rank = weight.dim() - 2
    given = stride, padding, dilation, output_padding
    stride, padding, dilation, output_padding = (_per_axis(each, rank) for each in given)
    if transposed:
        for axis in range(rank):
            margin = dilation[axis] * (weight.shape[axis + 2] - 1) - padding[axis]
            x = _spread(x, axis + 2, stride[axis], margin, margin + output_padding[axis])
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, rank + 2)))
        stride, padding = [1] * rank, [0] * rank
    if not x.is_floating_point():
        result = _convolution_of_integers(x, weight, stride, padding, dilation, groups)
        return result if bias is None else result + trailing(bias, rank)
    static = all(isinstance(size, int) for size in weight.shape)  # IREE fails on groups of other filters
    if groups == 1 or (rank == 2 and static):
        return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0] * rank, groups)
    if rank == 1 and static:
        return F.conv2d(
            x.unsqueeze(2), weight.unsqueeze(2), bias, [1, *stride], [0, *padding], [1, *dilation], groups
        ).squeeze(2)
    parts = x.chunk(groups, 1), weight.chunk(groups), [None] * groups if bias is None else bias.chunk(groups)
    geometry = stride, padding, dilation, False, [0] * rank, 1
    return torch.cat([aten.convolution(*group, *geometry) for group in zip(*parts, strict=True)], 1)


def _convolution_of_integers(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> Tensor:
    """Each spatial axis becomes two, of a window and of the results, and the windows' are summed."""
    x = F.pad(x, [width for margin in reversed(padding) for width in (margin, margin)])
    for axis in reversed(range(len(stride))):
        offsets = torch.arange(weight.shape[axis + 2]) * dilation[axis]
        count = (x.shape[axis + 2] - dilation[axis] * (weight.shape[axis + 2] - 1) - 1) // stride[axis] + 1
        x = along(axis + 2, x, offsets[:, None] + torch.arange(count) * stride[axis])
        weight = weight.unsqueeze(axis + 3)
    products = x.unflatten(1, (groups, 1, -1)) * weight.unflatten(0, (groups, -1))
    return products.sum([3, *range(4, products.dim(), 2)]).flatten(1, 2)


def _spread(x: Tensor, axis: int, stride: int, before: Any, after: Any) -> Tensor:
    """With zeros between the elements of an axis, and around them."""
    span = (x.shape[axis] - 1) * stride + 1
    places = torch.arange(before + span + after) - before
    present = (places >= 0) & (places < span) & (places % stride == 0)
    return torch.where(trailing(present, x.dim() - 1 - axis), along(axis, x, places // stride), 0)


@rule(aten._native_batch_norm_legit_no_training)
@in_float32
def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> list[Tensor]:
    """The other results serve only gradients."""
    factor = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
    scaled = (x - trailing(mean, x.dim() - 2)) * trailing(factor, x.dim() - 2)
    return [scaled if bias is None else scaled + trailing(bias, x.dim() - 2)]

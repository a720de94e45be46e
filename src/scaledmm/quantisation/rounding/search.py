"""Each block takes the scale, of those near its usual one, that leaves it the least squared error."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from scaledmm.formats.dtypes import E8M0
from scaledmm.formats.formats import Format
from scaledmm.quantisation import weights
from scaledmm.quantisation.conversions import Conversion
from scaledmm.quantisation.statistics import Statistics
from scaledmm.quantisation.weights import QuantisedWeight

# What a block's largest value becomes, as a share of the largest element. FP4's values are densest well below that.
_SHARES = (1, 13 / 12, 7 / 6, 11 / 12, 5 / 6, 3 / 4, 17 / 24, 2 / 3, 5 / 8)
_LEAST_POWER = -126


def rounded(values: Tensor, conversion: Conversion, statistics: Statistics | None = None) -> QuantisedWeight:
    format, outer = conversion.format, outer_scale(values, conversion.format)

    def piece(rows: Tensor) -> tuple[Tensor, Tensor]:
        scales = best_scales(rows := rows.float() / outer, format)
        divisors = weights.for_each_element(scales, format, rows.shape[1])
        return weights.packed(weights.nearest_values(rows / divisors, format.element), scales, format)

    elements, scales = zip(*map(piece, weights.in_pieces(values)), strict=True)
    return QuantisedWeight(weights.joined(elements), weights.joined(scales))


def outer_scale(values: Tensor, format: Format) -> Tensor:
    return weights.global_scale(values) if format.global_scale else torch.ones(1, device=values.device)


def best_scales(rows: Tensor, format: Format, importance: Tensor | None = None) -> Tensor:
    """As float32 [rows, blocks]. `importance` weighs the error of each column."""
    block = format.scale.block_k or rows.shape[1]
    blocks, importance = _in_blocks(rows, block), None if importance is None else _in_blocks(importance, block)

    def error(scales: Tensor) -> Tensor:
        squares = weights.nearest_values(blocks / scales, format.element).mul_(scales).sub_(blocks).square_()
        return (squares if importance is None else squares.mul_(importance)).sum(2, keepdim=True)

    candidates = _candidates(blocks.abs().amax(2, keepdim=True) / format.element.largest, format)
    best, least = candidates[0], error(candidates[0])
    for scales in candidates[1:]:
        found = error(scales)
        best, least = torch.where(found < least, scales, best), torch.minimum(found, least)
    return best.squeeze(2)


def _in_blocks(x: Tensor, block: int) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % block)).unflatten(-1, (-1, block))


def _candidates(fitting: Tensor, format: Format) -> list[Tensor]:
    """`fitting` is the scale that makes each block's largest value the largest element."""
    dtype = format.scale.dtype
    if dtype == E8M0:
        power = fitting.log2().ceil()
        return [(power - lower).clamp(min=_LEAST_POWER).exp2() for lower in (0, 1)]
    if not dtype.low_precision:
        return [fitting.clamp(min=2.0**_LEAST_POWER)]
    return [weights.nearest_values(fitting / share, dtype).clamp(min=dtype.least) for share in _SHARES]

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
        scales = _best_scales(rows := rows.float() / outer, format)
        divisors = weights.for_each_element(scales, format, rows.shape[1])
        return weights.packed(weights.nearest_values(rows / divisors, format.element), scales, format)

    elements, scales = zip(*map(piece, weights.in_pieces(values)), strict=True)
    return QuantisedWeight(weights.joined(elements), weights.joined(scales))


def outer_scale(values: Tensor, format: Format) -> Tensor:
    return weights.global_scale(values) if format.global_scale else torch.ones(1, device=values.device)


def _best_scales(rows: Tensor, format: Format) -> Tensor:
    """As float32 [rows, blocks]."""
    block = format.scale.block_k or rows.shape[1]
    blocks = F.pad(rows, (0, -rows.shape[1] % block)).unflatten(1, (-1, block))

    def error(scales: Tensor) -> Tensor:
        nearest = weights.nearest_values(blocks / scales[..., None], format.element)
        return nearest.mul_(scales[..., None]).sub_(blocks).square_().sum(2)

    tried = candidates(blocks.abs().amax(2), format)
    best = torch.stack(list(map(error, tried))).min(0, keepdim=True).indices
    return torch.stack(tried).gather(0, best)[0]


def candidates(largest: Tensor, format: Format) -> list[Tensor]:
    """The scales to try for blocks with these largest magnitudes."""
    fitting, dtype = largest / format.element.largest, format.scale.dtype
    if dtype == E8M0:
        power = fitting.log2().ceil()
        return [(power - lower).clamp(min=_LEAST_POWER).exp2() for lower in (0, 1)]
    if not dtype.low_precision:
        return [fitting.clamp(min=2.0**_LEAST_POWER)]
    return [weights.nearest_values(fitting / share, dtype).clamp(min=dtype.least) for share in _SHARES]

"""A quantised weight."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from scaledmm.formats.dtypes import E2M1, E4M3

NV_RANGE = E2M1.largest * E4M3.largest  # the largest element times the largest block scale


@dataclass(frozen=True)
class QuantisedWeight:
    elements: Tensor  # [N, stored K]
    scales: Tensor  # a plain matrix, one a block


def global_scale(values: Tensor) -> Tensor:
    """The float32 over the blocks' scales, for a format that has one."""
    return values.abs().amax().float().clamp(min=2.0**-100).reshape(1) / NV_RANGE

"""Each scale by the rule of the format's usual tool, and each element to its nearest value."""

from __future__ import annotations

import torch
from torch import Tensor

from scaledmm.importer.custom_ops.quantisers import quantise
from scaledmm.quantisation.conversions import Conversion
from scaledmm.quantisation.weights import QuantisedWeight, global_scale

_VALUES_AT_ONCE = 1 << 20


def rounded(values: Tensor, conversion: Conversion) -> QuantisedWeight:
    calibration = global_scale(values) if conversion.format.global_scale else None
    pieces = values.split(max(1, _VALUES_AT_ONCE // values.shape[1]))
    elements, scales = zip(*(quantise(rows, conversion.weight_rule, calibration) for rows in pieces), strict=True)
    return QuantisedWeight(_joined(elements), _joined(scales))


def _joined(pieces: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """PyTorch concatenates FP4 only as bytes."""
    return torch.cat([piece.view(torch.uint8) for piece in pieces]).view(pieces[0].dtype)

"""Each scale by the rule of the format's usual tool, and each element to its nearest value."""

from __future__ import annotations

from torch import Tensor

from scaledmm.importer.custom_ops.quantisers import quantise
from scaledmm.quantisation import weights
from scaledmm.quantisation.conversions import Conversion
from scaledmm.quantisation.statistics import Statistics
from scaledmm.quantisation.weights import QuantisedWeight


def rounded(values: Tensor, conversion: Conversion, statistics: Statistics | None = None) -> QuantisedWeight:
    calibration = weights.global_scale(values) if conversion.format.global_scale else None
    pieces = (quantise(rows, conversion.weight_rule, calibration) for rows in weights.in_pieces(values, 1 << 20))
    elements, scales = zip(*pieces, strict=True)
    return QuantisedWeight(weights.joined(elements), weights.joined(scales))

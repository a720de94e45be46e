"""Error feedback: the columns are rounded one by one, and those that are left make up for each one's error.

It follows GPTQ (arXiv 2210.17323). As in GPTAQ (arXiv 2504.02692), the aim is the original model's output of the layer,
so a layer also makes up for the errors of those before it.
"""

from __future__ import annotations

import torch
from torch import Tensor

from scaledmm.formats.dtypes import DType
from scaledmm.quantisation import weights
from scaledmm.quantisation.conversions import Conversion
from scaledmm.quantisation.rounding import search
from scaledmm.quantisation.statistics import Statistics
from scaledmm.quantisation.weights import QuantisedWeight

_COLUMNS_AT_ONCE = 64
_MADE_UP = 1.0


def rounded(values: Tensor, conversion: Conversion, statistics: Statistics | None = None) -> QuantisedWeight:
    assert statistics is not None
    format, outer = conversion.format, search.outer_scale(values, conversion.format)
    order, factor, importance = statistics.order, statistics.factor, statistics.hessian.diagonal()
    weight = values.float() / outer
    # 1. The weight that best gives the original's outputs from the inputs that the layer will get.
    weight[:, order] += _MADE_UP * (weight @ statistics.drift)[:, order] @ factor.T @ factor
    # 2. The scales are fixed first, so that the columns can go by importance and not by block.
    importance = importance / importance.max().clamp(min=2.0**-100) + 2.0**-30
    scales = torch.cat([search.best_scales(rows, format, importance) for rows in weights.in_pieces(weight)])
    divisors = weights.for_each_element(scales, format, weight.shape[1])
    # 3. The columns.
    elements = _fed_back(weight.T[order], divisors.T[order], factor, format.element)[order.argsort()].T.contiguous()
    return QuantisedWeight(*weights.packed(elements, scales, format), elements * divisors * outer)


def _fed_back(columns: Tensor, divisors: Tensor, factor: Tensor, element: DType) -> Tensor:
    """The elements of `columns` [K, N], which become their errors on the way."""
    spread, elements = (factor / factor.diagonal()[:, None]).T.contiguous(), torch.empty_like(columns)
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(columns))
        columns[start:end].addmm_(spread[start:end, :start], columns[:start], alpha=-1)
        for i, column, divisor in zip(range(start, end), columns[start:end], divisors[start:end], strict=True):
            column.addmv_(columns[start:i].T, spread[i, start:i], alpha=-1)
            elements[i] = element_values = weights.nearest_values(column / divisor, element)
            column.addcmul_(element_values, divisor, value=-1)
    return elements

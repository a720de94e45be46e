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
_MADE_UP = 0.5  # the share of earlier layers' errors; all of it would fit the samples' noise too


def rounded(values: Tensor, conversion: Conversion, statistics: Statistics | None = None) -> QuantisedWeight:
    assert statistics is not None
    format, outer = conversion.format, search.outer_scale(values, conversion.format)
    block, weight = format.scale.block_k or values.shape[1], values.float() / outer
    order, factor = statistics.factored(block)
    # 1. Towards the weight that best gives the original's outputs from the inputs that the layer will get.
    columns = (weight[:, order] + _MADE_UP * (weight @ statistics.drift)[:, order] @ factor.T @ factor).T.contiguous()
    spread, importance = (factor / factor.diagonal()[:, None]).T.contiguous(), factor.diagonal() ** -2
    elements, scales = torch.empty_like(columns), columns.new_empty(format.scale.grid(*values.shape)[::-1])
    for start in range(0, len(columns), block):
        # 2. A block takes in the errors of those before it.
        own = slice(start, start + block)
        columns[own].addmm_(spread[own, :start], columns[:start], alpha=-1)
        # 3. It is rounded under each scale that it might have, and each row keeps the one that leaves the least error.
        candidates = torch.stack(search.candidates(columns[own].abs().amax(0), format))
        errors = columns[own].repeat(1, len(candidates))
        tried = _fed_back(errors, candidates.flatten(), spread[own, own], format.element)
        best = (importance[own] @ errors.square()).view_as(candidates).min(0).indices
        chosen = best * len(values) + torch.arange(len(values), device=best.device)
        elements[order[own]], columns[own] = tried[:, chosen], errors[:, chosen]
        scales[order[start] // block] = candidates.flatten()[chosen]
    # `contiguous` would leave a single column its stride, and it could then not be viewed as bytes.
    elements, scales = elements.T.contiguous(), scales.T.clone(memory_format=torch.contiguous_format)
    stood_for = elements * weights.for_each_element(scales, format, values.shape[1]) * outer
    return QuantisedWeight(*weights.packed(elements, scales, format), stood_for)


def _fed_back(columns: Tensor, scales: Tensor, spread: Tensor, element: DType) -> Tensor:
    """The elements of `columns` [block, N], which become their errors on the way."""
    elements = torch.empty_like(columns)
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        some = slice(start, start + _COLUMNS_AT_ONCE)
        columns[some].addmm_(spread[some, :start], columns[:start], alpha=-1)
        for i, column in enumerate(columns[some], start):
            column.addmv_(columns[start:i].T, spread[i, start:i], alpha=-1)
            elements[i] = nearest = weights.nearest_values(column / scales, element)
            column.addcmul_(nearest, scales, value=-1)
    return elements

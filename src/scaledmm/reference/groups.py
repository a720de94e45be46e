"""The exact value of a grouped matmul: a Product for each group, and zeros elsewhere."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scaledmm.errors import InputError
from scaledmm.reference.linears import quantised, read_weight_only
from scaledmm.reference.product import Product

Place = tuple[int | slice, ...]  # of a group in the result


@dataclass(frozen=True)
class GroupedProduct:
    shape: tuple[int, ...]
    dtype: torch.dtype
    sizes: dict[str, int]  # groups, m, n and k
    parts: Callable[[], Iterator[tuple[Place, Product]]]  # made one at a time, since their scales are float64

    def result(self) -> Tensor:
        result = torch.zeros(self.shape, dtype=self.dtype)
        for place, product in self.parts():
            result[place] = product.result()
        return result

    def errors(self, got: Tensor, sum_error: float = 0.0) -> Tensor:
        """Each element's error as a share of its bound."""
        errors = torch.where(got == 0, 0.0, math.inf).double()
        for place, product in self.parts():
            errors[place] = product.exact(sum_error).errors(got[place])
        return errors


def spans(offsets: Tensor, size: int, axis: str) -> list[slice]:
    """Each group's part of an axis."""
    ends = offsets.tolist()
    pairs = list(itertools.pairwise([0, *ends]))
    if any(not start <= end <= size for start, end in pairs):
        raise InputError(f"the offsets are {ends}; they must not fall, and must lie from 0 to {axis} = {size}")
    return [slice(*pair) for pair in pairs]


def read_experts(
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    scales: Tensor | None,
    global_scale: Tensor | None,
    bias: Tensor | None,
    block_rows: int | None,
    block_k: int | None,
    rule: str | None,
    calibration: Tensor | None,
    input_global_scale: Tensor | None,
    element: str | None = None,
) -> GroupedProduct:
    """Takes the arguments of `scaledmm.experts`."""
    groups = spans(ends, len(x), "M")

    def parts() -> Iterator[tuple[Place, Product]]:
        for index, rows in enumerate(groups):
            if rows.stop > rows.start:
                stacked = scales, global_scale, bias, calibration, input_global_scale
                own = [None if tensor is None else tensor[index] for tensor in stacked]
                product = read_weight_only(
                    x[rows], weight[index], own[0], own[1], own[2], block_rows, block_k, None, element
                )
                yield (rows,), replace(product, a=quantised(x[rows], rule, own[3], own[4])) if rule else product

    (m, k), n = x.shape, weight.shape[1]
    return GroupedProduct((m, n), x.dtype, {"groups": len(groups), "m": m, "n": n, "k": k}, parts)

"""The exact value of a matmul, and how far from it a result may be."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from scaledmm.reference import floats

_VALUES_AT_ONCE = 1 << 22  # of B, so that a large weight never exists whole in float64


@dataclass(frozen=True)
class Factor:
    """A [rows, stored K] operand, with a float64 scale for each row and each `block` values along K."""

    elements: Tensor
    scales: Tensor | None = None
    block: int | None = None  # None spans K
    element: str | None = None  # as `floats.widen` takes it

    @property
    def k(self) -> int:
        return floats.count(self.elements, self.element)

    def values(self, rows: slice = slice(None)) -> Tensor:
        values = floats.widen(self.elements[rows].detach(), self.element)
        if self.scales is None:
            return values
        scales = self.scales[rows].detach()
        return values * (scales.repeat_interleave(self.block, 1)[:, : self.k] if self.block else scales)


@dataclass(frozen=True)
class Exact:
    value: Tensor  # float64, not rounded
    slack: Tensor  # what summing in float32 may cost each element
    dtype: torch.dtype

    @property
    def bound(self) -> Tensor:
        """How far each element of a result may be from `value`."""
        return floats.last_place(self.value, self.dtype) + self.slack

    def errors(self, got: Tensor) -> Tensor:
        """Each element's error as a share of its bound. A NaN or an infinity is right (0) or wrong (infinite)."""
        got = floats.widen(got.detach())
        errors = ((got - floats.saturate(self.value, self.dtype)).abs() / self.bound).nan_to_num(math.inf, math.inf)
        for edge in (self.value - self.slack, self.value + self.slack):
            allowed = floats.round_once(edge, self.dtype).double()
            errors[(got.isnan() & allowed.isnan()) | (got.isinf() & (got == allowed))] = 0
        return errors


@dataclass(frozen=True)
class Product:
    """`a @ b.T + bias`, rounded to `dtype`."""

    a: Factor
    b: Factor
    bias: Tensor | None
    dtype: torch.dtype

    def result(self) -> Tensor:
        a = self.a.values()
        return floats.round_once(torch.cat([a @ b.T for b in self._panels()], 1) + self._bias(), self.dtype)

    def exact(self, sum_error: float = 0.0) -> Exact:
        """`sum_error` is what an accumulator narrower than float32 may lose, as a share of the terms' magnitudes."""
        a = self.a.values()
        sums, magnitudes = zip(*((a @ b.T, a.abs() @ b.abs().T) for b in self._panels()), strict=True)
        magnitude = (torch.cat(magnitudes, 1) + self._bias().abs()).nan_to_num(0, 0)
        slack = max(sum_error, 2.0**-18 * max(1, math.sqrt(self.a.k / 1024))) * magnitude
        return Exact(torch.cat(sums, 1) + self._bias(), slack, self.dtype)

    def _panels(self) -> Iterator[Tensor]:
        step = max(1, _VALUES_AT_ONCE // max(1, self.b.k))
        for start in range(0, max(1, len(self.b.elements)), step):
            yield self.b.values(slice(start, start + step))

    def _bias(self) -> Tensor:
        return (
            torch.zeros((), device=self.a.elements.device)
            if self.bias is None
            else self.bias.detach().double().reshape(-1)
        )

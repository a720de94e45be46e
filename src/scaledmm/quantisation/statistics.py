"""What calibration learns of a layer's inputs."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

_DAMPING = 0.1


@dataclass
class Statistics:
    """Below, `x` is an input of the layer in the model that is quantised so far, and `o` that in the original."""

    hessian: Tensor  # the sum of x.T @ x
    drift: Tensor  # the sum of (o - x).T @ x
    rows: int = 0
    largest: float = 0.0  # magnitude in any input

    @classmethod
    def empty(cls, k: int, device: torch.device) -> Statistics:
        return cls(torch.zeros(k, k, device=device), torch.zeros(k, k, device=device))

    def add(self, x: Tensor, original: Tensor | None) -> None:
        self.hessian.addmm_(x.T, x)
        if original is not None:
            self.drift.addmm_((original - x).T, x)
        self.rows += len(x)

    @functools.cached_property
    def order(self) -> Tensor:
        """The inputs, by falling importance."""
        return self.hessian.diagonal().argsort(descending=True, stable=True)

    @functools.cached_property
    def factor(self) -> Tensor:
        """The upper triangle U for which U.T @ U is the inverse of the Hessian, in that order.

        The fewer the rows, the less their correlations are trusted, so that a method cannot fit their noise.
        """
        backwards, diagonal = self.order.flip(0), self.hessian.diagonal()
        damping = (0.01 + _DAMPING * len(diagonal) / self.rows) * (diagonal + diagonal.median())
        damped = self.hessian + torch.diag(damping + (diagonal == 0))
        lower = torch.linalg.cholesky(damped[backwards][:, backwards])
        identity = torch.eye(len(lower), device=lower.device)
        factor: Tensor = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
        return factor

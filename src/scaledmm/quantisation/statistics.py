"""What calibration learns of a layer's inputs."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

_LEAST_DAMPING = 0.01  # as a share of the Hessian's diagonal
_LONGEST_ROW = 1.5  # in medians


@dataclass
class Statistics:
    """Below, `x` is an input of the layer in the model that is quantised so far, and `o` that in the original."""

    hessian: Tensor  # the sum of x.T @ x
    drift: Tensor  # the sum of (o - x).T @ x
    rows: int = 0
    largest: float = 0.0  # magnitude in any input
    _factored: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @classmethod
    def empty(cls, k: int, device: torch.device) -> Statistics:
        return cls(torch.zeros(k, k, device=device), torch.zeros(k, k, device=device))

    def add(self, x: Tensor, original: Tensor | None) -> None:
        """No row counts for much more than a usual one. A language model's first token would drown all the others."""
        norms = x.norm(dim=1, keepdim=True)
        shares = (_LONGEST_ROW * norms.where(norms > 0, torch.nan).nanmedian() / norms).nan_to_num(1).clamp(max=1)
        weighted = x * shares.square()
        self.hessian.addmm_(x.T, weighted)
        if original is not None:
            self.drift.addmm_((original - x).T, weighted)
        self.rows += len(x)

    def factored(self, block: int) -> tuple[Tensor, Tensor]:
        """An order of the inputs, and the upper triangle U for which U.T @ U is the Hessian's inverse in that order.

        Blocks stay together, with a partial one last. They, and the inputs in each, go by falling importance.
        """
        if block not in self._factored:
            diagonal = self.hessian.diagonal()
            whole, rest = diagonal.tensor_split([len(diagonal) // block * block])
            importance, inside = whole.view(-1, block).sort(dim=1, descending=True, stable=True)
            blocks = importance[:, 0].argsort(descending=True, stable=True)
            order = torch.cat([(blocks[:, None] * block + inside[blocks]).flatten(), len(whole) + rest.argsort()])
            self._factored[block] = order, self._inverse_factor(order)
        return self._factored[block]

    def _inverse_factor(self, order: Tensor) -> Tensor:
        """The fewer the rows, the less their correlations are trusted, so that a method cannot fit their noise."""
        backwards, diagonal = order.flip(0), self.hessian.diagonal()
        damping = (_LEAST_DAMPING + len(diagonal) / self.rows) * (diagonal + diagonal.median())
        damped = self.hessian + torch.diag(damping + (diagonal == 0))
        lower = torch.linalg.cholesky(damped[backwards][:, backwards])
        identity = torch.eye(len(lower), device=lower.device)
        factor: Tensor = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
        return factor

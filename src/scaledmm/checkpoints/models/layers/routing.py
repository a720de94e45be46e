"""The modules that take the place of a model's experts. The model's own router still chooses them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scaledmm.formats.operands import Scale
from scaledmm.importer.custom_ops.experts import experts
from scaledmm.quantisation.layers import Linear
from scaledmm.quantisation.weights import row_steps


class GroupedLinear(torch.nn.Module):
    """One linear of every expert. Its tensors are those of a `Linear`, stacked, with the scales in the plain layout."""

    def __init__(
        self, scale: Scale | None, rule: str | None, uncalibrated: bool = False, element: str | None = None
    ) -> None:
        super().__init__()
        for name in Linear.__annotations__:
            setattr(self, name, None)
        self.block = (scale.block_rows, scale.block_k) if scale else (None, None)
        self.rule, self.uncalibrated, self.element = rule, uncalibrated, element

    def forward(self: Any, x: Tensor, ends: Tensor, owners: Tensor) -> Tensor:
        """The rows of `x` are sorted by expert. `ends` has where each expert's end, and `owners` each row's expert."""
        if not self.uncalibrated:
            return self._product(x, ends, self.bias)
        wide, step = x.float(), row_steps(x)
        result = self._product(wide / step, ends, None) * step
        return (result if self.bias is None else result + self.bias.index_select(0, owners)).to(x.dtype)

    def _product(self, x: Tensor, ends: Tensor, bias: object) -> Tensor:
        rest = *self.block, self.rule, self.calibration, self.input_global_scale, self.element
        result: Tensor = experts(x, self.weight, ends, self.scales, self.global_scale, bias, *rest)
        return result


class Experts(torch.nn.Module):
    """`gate` takes the results of all the linears but the last, and gives the last one's input."""

    def __init__(self, count: int, linears: dict[str, GroupedLinear], gate: Callable[..., Tensor]) -> None:
        super().__init__()
        for name, linear in linears.items():
            self.add_module(name, linear)
        self.count, self.names, self.gate = count, list(linears), gate

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen, top_k = top_k_index.flatten().int(), top_k_index.shape[1]
        # Sorting by counting needs no loop: a choice's row is the number of choices that go before it.
        index = torch.arange(chosen.shape[0], dtype=torch.int32)
        earlier = (chosen < chosen[:, None]) | ((chosen == chosen[:, None]) & (index < index[:, None]))
        rows = earlier.sum(1, dtype=torch.int32)
        choices = torch.where(rows == index[:, None], index, 0).sum(1, dtype=torch.int32)
        ends = (chosen <= torch.arange(self.count, dtype=torch.int32)[:, None]).sum(1, dtype=torch.int32)
        owners = (ends <= index[:, None]).sum(1, dtype=torch.int32)

        *firsts, last = (self.get_submodule(name) for name in self.names)
        x = hidden_states.index_select(0, choices // top_k)
        results = last(self.gate(*(linear(x, ends, owners) for linear in firsts)), ends, owners)
        weighted = results.index_select(0, rows).unflatten(0, (-1, top_k)) * top_k_weights[..., None]
        total: Tensor = weighted.sum(1)
        return total.to(hidden_states.dtype)

"""Calls the user's module on a flat list of tensors, and leaves it as it was."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from scaledmm.reference.emulation import emulate


def example_tensors(exported: ExportedProgram) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(exported.example_inputs) if isinstance(leaf, Tensor)]


def arguments(exported: ExportedProgram, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The exported call, with other tensors."""
    given = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(given), exported.example_inputs)


def module_results(
    module: torch.nn.Module,
    exported: ExportedProgram,
    tensors: Sequence[Tensor],
    state: dict[str, Tensor],
    v1_scales: str,
) -> list[Any]:
    """The leaves of the result. The call uses and changes `state` in place of the module's tensors of those names."""
    copies = [
        tensor.to(example.device, copy=True) for tensor, example in zip(tensors, example_tensors(exported), strict=True)
    ]
    with torch.no_grad(), emulate(v1_scales=v1_scales):
        return pytree.tree_leaves(torch.func.functional_call(module, state, *arguments(exported, copies)))

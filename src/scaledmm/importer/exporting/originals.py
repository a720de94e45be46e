"""Calls the user's module or program on a flat list of tensors, and leaves it as it was."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from scaledmm.importer.exporting import snapshots
from scaledmm.reference.emulation import emulate


def example_tensors(exported: ExportedProgram) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(exported.example_inputs) if isinstance(leaf, Tensor)]


def arguments(exported: ExportedProgram, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The exported call, with other tensors."""
    given = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(given), exported.example_inputs)


def results(
    module: torch.nn.Module | None,
    exported: ExportedProgram,
    tensors: Sequence[Tensor],
    state: dict[str, Tensor],
    v1_scales: str,
) -> list[Any]:
    """The leaves of the module's result, or with no module the program's.

    The call uses and changes `state` in place of the original's tensors of those names.
    """
    if module is None:
        with torch.no_grad(), emulate(v1_scales=v1_scales):
            return _program_results(exported, tensors, state)
    with snapshots.kept(module):
        leaves = called(module, exported, tensors, state, v1_scales)
        return [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]  # one may be an attribute


def called(
    module: torch.nn.Module,
    exported: ExportedProgram,
    tensors: Sequence[Tensor],
    state: dict[str, Tensor],
    v1_scales: str,
) -> list[Any]:
    """As `results`, but the module keeps any other change that the call makes to it."""
    pairs = zip(tensors, example_tensors(exported), strict=True)
    copies = [tensor.to(example.device, copy=True) for tensor, example in pairs]
    with torch.no_grad(), emulate(v1_scales=v1_scales):
        return pytree.tree_leaves(torch.func.functional_call(module, state, *arguments(exported, copies)))


def _program_results(program: ExportedProgram, inputs: Sequence[Tensor], state: dict[str, Tensor]) -> list[Any]:
    """`program.module()` would change the user's buffers."""
    stored, given = {**program.state_dict, **program.constants, **state}, iter(inputs)
    arguments: list[object] = []
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind is not InputKind.USER_INPUT:
            arguments.append(stored[str(spec.target)])
        elif isinstance(spec.arg, ConstantArgument):
            arguments.append(spec.arg.value)
        else:
            arguments.append(next(given).to(node.meta["val"].device, copy=True))
    returned = torch.fx.Interpreter(program.graph_module).run(*arguments, enable_io_processing=False)
    outputs = list(zip(program.graph_signature.output_specs, returned, strict=True))
    state.update({spec.target: value for spec, value in outputs if spec.target in state})
    return [value for spec, value in outputs if spec.kind is OutputKind.USER_OUTPUT]

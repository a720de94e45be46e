"""From a module to an exported program, and from that to a trace."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export._trace import _export
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.utils._pytree import tree_map_only

from scaledmm import patches
from scaledmm.core.progress import compile_stage
from scaledmm.errors import Error, UnsupportedProgramError
from scaledmm.importer.exporting import export_failures, out_overloads, signatures, snapshots, writes
from scaledmm.importer.exporting.repeats import Repeats
from scaledmm.importer.graphs.editing import outputs_of
from scaledmm.importer.graphs.sharing import constant_of
from scaledmm.importer.graphs.trace import Constant, Trace, copy_graph

_CONSTANTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
_UNTRACKED_SUBCLASS = "NotImplemented"  # all that torch says of a tensor subclass that is made during the call


@compile_stage("tracing")
def export(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> ExportedProgram:
    inputs = tuple(args), dict(kwargs or {})
    with _tracing(), Repeats() as repeats, out_overloads.rewritten():
        if isinstance(dynamic_shapes, torch.export.ShapesCollection):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, *inputs)
        # Export takes one tensor given twice for a single input, and fails on an input that is a view of another.
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, inputs)
        try:
            return repeats.around(lambda: torch.export.export(module, *inputs, dynamic_shapes=dynamic_shapes))
        except (RuntimeError, TypeError) as error:
            if _UNTRACKED_SUBCLASS not in str(error):
                raise
        # torchao's training linears make such tensors. Below the dispatcher, the trace has only the ops inside them.
        with torch.no_grad():
            return repeats.around(lambda: _export(module, *inputs, dynamic_shapes, strict=False, pre_dispatch=False))


def trace(original: ExportedProgram, functional: bool = False) -> Trace:
    """`functional` vouches that nothing is mutated and no tensor is a subclass, which saves a second, slow trace."""
    writes.refuse_broadcast_targets(original.graph_module)
    rewritten = out_overloads.rewritten(original.graph_module)
    with _tracing(), patches.export_keeping_copies(), patches.composite_ops_found_once(), rewritten:
        # This also makes the graph functional, and opens tensor subclasses: torchao's matmuls hide inside them.
        exported = original if functional else original.run_decompositions({})
    graph, _ = copy_graph(exported.graph)
    constants = _constants(exported, graph)
    targets = {spec.target: spec.arg.name for spec in exported.graph_signature.input_specs}
    placeholders = {node.name: node for node in constants}
    outputs, state = [], {}
    for spec, result in zip(exported.graph_signature.output_specs, outputs_of(graph), strict=True):
        if spec.kind in _MUTATIONS:
            state[placeholders[targets[spec.target]]] = result
        elif spec.kind is OutputKind.USER_INPUT_MUTATION:
            raise UnsupportedProgramError(
                f"the program changes its input {spec.target!r} in place, which a compiled model cannot do; "
                "return the new value, or keep the tensor in a buffer"
            )
        elif spec.kind is not OutputKind.USER_OUTPUT:
            raise UnsupportedProgramError(
                f"the program has an output of kind {spec.kind.name}; export it for inference"
            )
        elif isinstance(result, Node) and isinstance(result.meta["val"], torch.Tensor):
            outputs.append(result)
    graph.output_node().args = (tuple(outputs),)
    _share_tied(constants, state)
    return Trace(exported, graph, constants, state, signatures.from_exported(exported, original))


def _constants(exported: ExportedProgram, graph: Graph) -> dict[Node, Constant]:
    tensors: dict[str, Any] = {**exported.state_dict, **exported.constants}
    constants = {}
    for spec, node in zip(exported.graph_signature.input_specs, graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind in _CONSTANTS and spec.target is not None:
            if (layout := tensors[spec.target].layout) != torch.strided:
                raise UnsupportedProgramError(f"the weight {spec.target!r} is a {layout} tensor; make it dense")
            constants[node] = constant_of(spec.target, tensors[spec.target])
        elif spec.kind is not InputKind.USER_INPUT:
            raise UnsupportedProgramError(f"the program holds a {spec.kind.name} ({spec.arg.name}), which is no tensor")
    return constants


def _share_tied(constants: dict[Node, Constant], state: Mapping[Node, Node]) -> None:
    """Gives one name to constants that are one tensor, so that it is stored once."""
    first: dict[str, Constant] = {}
    constants |= {node: first.setdefault(each.identity, each) for node, each in constants.items() if node not in state}


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Turns whatever tracing raises into our errors, and hides torch's warnings about its own internals."""
    try:
        with snapshots.LOCK, warnings.catch_warnings(), patches.export_failures_hidden():
            warnings.simplefilter("ignore", FutureWarning)
            # Export would write and compile the graph's Python again after each of its passes.
            with _use_lazy_graph_module(True), patches.losses_taking_their_schemas(), patches.sizes_remembered():
                yield
    except Error:
        raise
    except Exception as error:
        raise export_failures.explained(error) from error

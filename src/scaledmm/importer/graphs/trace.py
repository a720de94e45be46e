"""An exported program as a flat FX graph that rewrites may edit, with its constants beside it."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.export import ExportedProgram

from scaledmm.core.signature import Signature
from scaledmm.runtime.llm.settings import Settings


@dataclass(frozen=True)
class Constant:
    name: str  # its name in the module, such as `layers.0.weight`
    load: Callable[[], torch.Tensor]
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)  # equal for the same tensor, in any trace
    memory: range = range(0)  # the addresses of a module's own tensor


@dataclass
class Trace:
    """Every node of `graph` has `meta["val"]`. The graph returns a flat tuple of the signature's outputs."""

    exported: ExportedProgram | None  # functional, and never edited, so eager can run it; None under torch.compile
    graph: torch.fx.Graph  # a copy of its graph, with the same node names
    constants: dict[torch.fx.Node, Constant]  # the placeholders that are not inputs
    state: dict[torch.fx.Node, torch.fx.Node]  # for each constant that any function changes, its value after this one
    signature: Signature
    generation: Settings | None = None  # of a checkpoint

    @property
    def changed(self) -> dict[torch.fx.Node, torch.fx.Node]:
        """The part of `state` that this function changes."""
        return {node: value for node, value in self.state.items() if value is not node}

    def copy(self) -> Trace:
        graph, copies = copy_graph(self.graph)
        constants = {copies[node]: constant for node, constant in self.constants.items() if node in copies}
        state = {copies[node]: copies[value] for node, value in self.state.items()}
        return Trace(self.exported, graph, constants, state, self.signature, self.generation)


def copy_graph(source: torch.fx.Graph) -> tuple[torch.fx.Graph, dict[torch.fx.Node, torch.fx.Node]]:
    """A copy with the same node names, and the copy of each node."""
    graph, copies = torch.fx.Graph(source.owning_module), dict[torch.fx.Node, torch.fx.Node]()
    graph.output(graph.graph_copy(source, copies))
    for original, copy in copies.items():
        copy.name = original.name
    return graph, copies

"""Divides a graph into stages that alternate between PyTorch and IREE."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Set

import torch
from torch.fx import GraphModule, Node

from scaledmm.dynamo import coverage, devices
from scaledmm.importer.graphs.editing import has_kernels


class Partition:
    """Even stages are PyTorch's, and odd ones are IREE's.

    Views, sizes and what follows from weights alone are *floating*: they belong to no stage, and each stage that
    needs one computes it. So a weight reaches its matmul as a constant, and a result aliases what it does in eager.
    """

    def __init__(self, module: GraphModule, weights: Set[Node], matmuls_only: bool = False) -> None:
        self.module, self.weights, self.matmuls_only = module, weights, matmuls_only
        self.floating: set[Node] = set()
        self.obstacles: dict[Node, str] = {}
        self._stages: dict[Node, int] = {}
        self._devices: dict[int, set[torch.device]] = {}
        self._from_weights = set(weights)
        self._latest = 0  # of PyTorch's stages: its operations keep their order, as collectives must
        for node in module.graph.nodes:
            if node.op != "output":
                self._stages[node] = self._place(node)

    def stages(self) -> list[tuple[bool, list[Node]]]:
        """In order, whether each stage is compiled, and its nodes. One without a matmul is not worth compiling."""
        members: dict[int, list[Node]] = {}
        for node, stage in self._stages.items():
            if node not in self.floating:
                members.setdefault(stage, []).append(node)
        return [
            (stage % 2 == 1 and any(has_kernels(node) for node in members[stage]), members[stage])
            for stage in sorted(members)
        ]

    def needed_by(self, nodes: Iterable[Node]) -> set[Node]:
        """What these nodes take, directly or through floating nodes, the floating ones included."""
        needed: set[Node] = set()
        pending = list(nodes)
        while pending:
            sources = [source for source in pending.pop().all_input_nodes if source not in needed]
            needed.update(sources)
            pending += self.floating.intersection(sources)
        return needed

    def _place(self, node: Node) -> int:
        sources = node.all_input_nodes
        stage = max((self._stages[source] for source in sources), default=0)
        if node.op in ("placeholder", "get_attr"):
            return 0
        if node.target is operator.getitem:
            for kind in (self.floating, self._from_weights):
                if sources[0] in kind:
                    kind.add(node)
            return stage
        if obstacle := coverage.obstacle(node) or self._number_from_pytorch(sources):
            self.obstacles[node] = obstacle
        elif self._floats(node):
            self.floating.add(node)
            return stage
        elif has_kernels(node) or not self.matmuls_only:
            return self._compiled_stage(stage | 1, devices.of_node(node))
        self._latest = max(self._latest, stage + stage % 2)
        return self._latest

    def _compiled_stage(self, stage: int, places: set[torch.device]) -> int:
        """The first from `stage` on that is not another device's."""
        while self._devices.setdefault(stage, places) != places:
            stage += 2
        return stage

    def _floats(self, node: Node) -> bool:
        tensors = [source for source in node.all_input_nodes if not _is_number(source)]
        if not has_kernels(node) and self._from_weights.issuperset(tensors):
            self._from_weights.add(node)
            return True
        return _is_number(node) or getattr(node.target, "is_view", False)

    def _number_from_pytorch(self, sources: Iterable[Node]) -> str | None:
        if any(_is_number(source) and source not in self.floating for source in sources):
            return "it takes a number that is no size of a tensor"
        return None


def _is_number(node: Node) -> bool:
    return not isinstance(node.meta.get("val"), (torch.Tensor, list, tuple))

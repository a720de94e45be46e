"""Inside a GPU's kernel: one row of a graph's nodes, which the threads of a block reduce together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scaledmm.ir import control
from scaledmm.ir.dispatch import Buffer
from scaledmm.ir.values import Value, emit
from scaledmm.kernels.gpu.threads import Block, Combine
from scaledmm.kernels.rows.graph import Graph, Reduction
from scaledmm.kernels.rows.reading import Elements


@dataclass(frozen=True)
class Bound:
    """A graph, with the kernel's arguments for it."""

    graph: Graph
    block: Block
    tensors: Sequence[Buffer]
    sizes: Sequence[Value]


class Row(Elements):
    """Making one computes the graph's reductions, so every thread of the block must do it."""

    def __init__(self, bound: Bound, index: Value) -> None:
        super().__init__(bound.graph, bound.tensors, bound.sizes, index)
        self._block = bound.block
        for number, node in enumerate(bound.graph.nodes):
            if isinstance(node, Reduction):
                self.reduced[number] = self._reduce(node)

    def fold(self, width: int, start: Value, combine: Combine, term: Callable[[Value], Value]) -> Value:
        """This thread's share of the columns, combined."""
        block = self._block
        return control.loop(block.thread(), width, block.threads, lambda at, x: [combine(x, term(at))], [start])[0]

    def _reduce(self, node: Reduction) -> Value:
        def combine(first: Value, second: Value) -> Value:
            return emit(node.combiner, [first, second], first.type)

        start = emit("arith.constant", [], node.start.type, value=node.start)
        share = self.fold(node.width, start, combine, lambda column: self.element(node.source, column))
        return self._block.across_threads(share, combine)

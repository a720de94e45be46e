"""Inside a kernel: the elements of one row of a graph's nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scaledmm.ir import control
from scaledmm.ir.dispatch import Buffer
from scaledmm.ir.types import I1, Type
from scaledmm.ir.values import Value, as_value, emit
from scaledmm.kernels.gpu.rows import graph as rows
from scaledmm.kernels.gpu.threads import Block, Combine


@dataclass(frozen=True)
class Bound:
    """A graph, with the kernel's arguments for it."""

    graph: rows.Graph
    block: Block
    tensors: Sequence[Buffer]
    sizes: Sequence[Value]


class Row:
    """Making one computes the graph's reductions, so every thread of the block must do it."""

    def __init__(self, bound: Bound, index: Value) -> None:
        self._bound, self.index = bound, index
        self._reduced: dict[int, Value] = {}
        for number, node in enumerate(bound.graph.nodes):
            if isinstance(node, rows.Reduction):
                self._reduced[number] = self._reduce(node)

    def element(self, node: int, column: Value) -> Value:
        return self._element(node, column, {})

    def fold(self, width: int, start: Value, combine: Combine, term: Callable[[Value], Value]) -> Value:
        """This thread's share of the columns, combined."""
        block = self._bound.block
        return control.loop(block.thread(), width, block.threads, lambda at, x: [combine(x, term(at))], [start])[0]

    def _reduce(self, node: rows.Reduction) -> Value:
        def combine(first: Value, second: Value) -> Value:
            return emit(node.combiner, [first, second], first.type)

        start = emit("arith.constant", [], node.start.type, value=node.start)
        share = self.fold(node.width, start, combine, lambda column: self.element(node.source, column))
        return self._bound.block.across_threads(share, combine)

    def _element(self, number: int, column: Value, known: dict[object, Value]) -> Value:
        if (key := (number, column.raw)) not in known:
            match self._bound.graph.nodes[number]:
                case rows.Load(tensor, form):
                    known[key] = self._load(tensor, self.index * form.width + column if form.by_row else column)
                case rows.Slice(source, start):
                    known[key] = self._element(source, column + start, known)
                case rows.Map(inputs, steps, result):
                    values = [self._element(node, _own_column(column, axes), known) for node, axes in inputs]
                    for step in steps:
                        values.append(self._step(step, [values[operand] for operand in step.operands], column))
                    known[key] = values[result]
                case rows.Reduction():
                    known[key] = self._reduced[number]
        return known[key]

    def _step(self, step: rows.Step, given: list[Value], column: Value) -> Value:
        match step.name:
            case rows.ROW:
                return self.index
            case rows.COLUMN:
                return column // step.detail.stride % step.detail.size
            case rows.SIZE:
                return self._bound.sizes[step.detail]
            case rows.EXTRACT:
                rank = (len(given) + 1) // 2
                at = given[0] if given else as_value(0)
                for index, size in zip(given[1:rank], given[rank:], strict=True):
                    at = at * size + index
                return self._load(step.detail, at)
        return emit(step.name, given, step.type, **dict(step.detail))

    def _load(self, tensor: int, at: Value) -> Value:
        element: Type = self._bound.graph.tensors[tensor].type.element
        stored = self._bound.tensors[tensor].item(at)
        return stored.to(I1) if element == I1 else stored.bitcast(element)


def _own_column(column: Value, axes: Sequence[rows.Axis]) -> Value:
    if len(axes) == 1 and axes[0].whole:
        return column
    own = as_value(0)
    for axis in axes:
        own = own * axis.size + column // axis.stride % axis.size
    return own

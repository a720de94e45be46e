"""Inside a CPU's kernel: the operations before it, computed for one row, a vector of columns at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, stored_as
from scaledmm.ir.types import I1, vector
from scaledmm.ir.values import Value, as_value, emit
from scaledmm.kernels.cpu.isa import Isa
from scaledmm.kernels.rows.graph import Limits, Reduction, Step
from scaledmm.kernels.rows.reading import Elements
from scaledmm.kernels.rows.tracing import Traced

_MOST_TENSORS = 16


def limits(isa: Isa) -> Limits:
    return Limits(_MOST_TENSORS, sum_bits=64, lanes=isa.lanes)


class Row(Elements):
    """Making one computes the graph's reductions, and stores what later operations need."""

    def __init__(self, isa: Isa, traced: Traced, buffers: Sequence[Buffer], sizes: Sequence[Value], index: Value):
        """`buffers` are those of the graph's tensors, and then those of the nodes that are stored."""
        super().__init__(traced.graph, buffers, sizes, index)
        self._lanes = isa.lanes
        stored = dict(zip(traced.stored, buffers[len(self.graph.tensors) :], strict=True))
        widths = {export.node: export.width for export in traced.exports}
        for number, node in enumerate(self.graph.nodes):
            if isinstance(node, Reduction):
                self.reduced[number] = self._reduce(node)
            if number in stored:
                self.store(number, widths[number], row := stored[number].window(index * widths[number]))
                self.kept[number] = row

    def store(self, node: int, width: int, row: Buffer) -> None:
        def store(column: Value, values: Value) -> list[Value]:
            row.store(column, values.to(stored_as(I1)) if values.type.element == I1 else values)
            return []

        self._each(node, width, store)

    def _reduce(self, node: Reduction) -> Value:
        def combine(first: Value, second: Value) -> Value:
            return emit(node.combiner, [first, second], first.type)

        lanes = self._lanes_for(node.width)
        start = vectors.splat(emit("arith.constant", [], node.start.type, value=node.start), lanes)
        (total,) = self._each(node.source, node.width, lambda _, terms, total: [combine(total, terms)], start)
        while lanes := lanes // 2:
            total = combine(*vectors.split(total, lanes))
        return vectors.lane(total, 0)

    def _each(self, node: int, width: int, body: Callable[..., list[Value]], *carried: Value) -> list[Value]:
        """`body` takes a column, the vector of elements from there on, and what the loop carries."""
        lanes = self._lanes_for(width)

        def step(column: Value, *carried: Value) -> list[Value]:
            return body(column, _in_lanes(self.element(node, column, lanes), lanes), *carried)

        return step(as_value(0), *carried) if width == lanes else loop(0, width, lanes, step, carried)

    def _lanes_for(self, width: int) -> int:
        return 1 if width % self._lanes else self._lanes

    def _operation(self, step: Step, given: list[Value]) -> Value:
        if not any(value.type.shape for value in given):
            return super()._operation(step, given)
        given = [_in_lanes(value, self._lanes) for value in given]
        return emit(step.name, given, vector(self._lanes, step.type), **dict(step.detail))


def _in_lanes(value: Value, lanes: int) -> Value:
    return value if value.type.shape else vectors.splat(value, lanes)

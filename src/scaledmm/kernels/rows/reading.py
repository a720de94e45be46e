"""Inside a kernel: the elements of one row of a graph's nodes."""

from __future__ import annotations

from collections.abc import Sequence

from scaledmm.ir.dispatch import Buffer
from scaledmm.ir.types import I1, Type
from scaledmm.ir.values import Value, as_value, emit
from scaledmm.kernels.rows import graph as rows


class Elements:
    """A back end derives from it, and fills in `reduced`, in the order of the nodes, before it reads what follows."""

    def __init__(self, graph: rows.Graph, tensors: Sequence[Buffer], sizes: Sequence[Value], index: Value) -> None:
        self.graph, self._tensors, self._sizes, self.index = graph, tensors, sizes, index
        self.reduced: dict[int, Value] = {}
        self.kept: dict[int, Buffer] = {}  # the row of each node that is read back, and not computed again

    def element(self, node: int, column: Value, lanes: int = 1) -> Value:
        """With several lanes, a vector of the columns from this one on, or a scalar if it is the same for all."""
        return self._element(node, column, lanes, {})

    def _element(self, number: int, column: Value, lanes: int, known: dict[object, Value]) -> Value:
        if number in self.kept:
            return self._read(self.kept[number], column, lanes, self.graph.element_of(number))
        if (key := (number, column.raw, lanes)) not in known:
            match self.graph.nodes[number]:
                case rows.Load(tensor, form):
                    known[key] = self._load(tensor, self.index * form.width + column if form.by_row else column, lanes)
                case rows.Slice(source, start):
                    known[key] = self._element(source, column + start, lanes, known)
                case rows.Map(inputs, steps, result):
                    values = [self._element(node, *_own_run(column, lanes, axes), known) for node, axes in inputs]
                    for step in steps:
                        values.append(self._step(step, [values[operand] for operand in step.operands], column))
                    known[key] = values[result]
                case rows.Reduction():
                    known[key] = self.reduced[number]
        return known[key]

    def _step(self, step: rows.Step, given: list[Value], column: Value) -> Value:
        match step.name:
            case rows.ROW:
                return self.index
            case rows.COLUMN:
                return column // step.detail.stride % step.detail.size
            case rows.SIZE:
                return self._sizes[step.detail]
            case rows.EXTRACT:
                rank = (len(given) + 1) // 2
                at = given[0] if given else as_value(0)
                for index, size in zip(given[1:rank], given[rank:], strict=True):
                    at = at * size + index
                return self._load(step.detail, at, 1)
        return self._operation(step, given)

    def _operation(self, step: rows.Step, given: list[Value]) -> Value:
        return emit(step.name, given, step.type, **dict(step.detail))

    def _load(self, tensor: int, at: Value, lanes: int) -> Value:
        return self._read(self._tensors[tensor], at, lanes, self.graph.tensors[tensor].type.element)

    def _read(self, buffer: Buffer, at: Value, lanes: int, element: Type) -> Value:
        stored = buffer.item(at) if lanes == 1 else buffer.load(at, lanes)
        return stored.to(I1) if element == I1 else stored.bitcast(element)


def _own_run(column: Value, lanes: int, axes: Sequence[rows.Axis]) -> tuple[Value, int]:
    """An input's column and lanes."""
    if len(axes) == 1 and axes[0].whole:
        return column, lanes
    own = as_value(0)
    for axis in axes:
        own = own * axis.size + column // axis.stride % axis.size
    return own, lanes if axes and axes[-1].stride == 1 else 1

"""Reads a `linalg.generic` as a node of a graph, if each of its rows depends only on the same row of its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, producer
from scaledmm.ir.types import INDEX
from scaledmm.ir.values import Value, scalar_attribute
from scaledmm.kernels.rows.graph import COLUMN, EXTRACT, ROW, SIZE, Axis, Form, Graph, Limits, Map, Reduction, Step

_SCALAR_DIALECTS = ("arith.", "math.")
# Those for which each thread may begin with the reduction's start. For a sum, that must be 0.
_SUMS, _EXTREMES = ("arith.addf", "arith.addi"), ("arith.maximumf", "arith.minimumf", "arith.maxsi", "arith.minsi")


class NotByRowsError(Exception):
    pass


@dataclass(frozen=True)
class _Loops:
    """Those of size 1 are left out."""

    of_rows: list[int]
    of_columns: dict[int, Axis]


def add_generic(
    graph: Graph, generic: mlir.Operation, form: Form, limits: Limits, add_input: Callable[[Value, Form], int]
) -> int:
    *inputs, output = operands(generic)
    *maps, output_map = map(_loops_of, generic.attributes["indexing_maps"])
    rank, block = len(output.type.shape), generic.regions[0].blocks[0]
    _require(len(generic.results) == 1 and output_map == list(range(rank)))
    indexed = [pair for loops, x in zip(maps, inputs, strict=True) for pair in zip(loops, x.type.shape, strict=True)]
    reduced = [dict(indexed)[loop] for loop in range(rank, len(generic.attributes["iterator_types"]))]
    _require(not reduced or (form == Form(1) and all(reduced)))
    width = math.prod(size or 0 for size in reduced) if reduced else form.width
    loops = _divided([*output.type.shape, *reduced], width)
    body, result = _Body(graph, loops, block), block.operations[len(block.operations) - 1].operands[0]
    combiner = _combiner(Value(result), block, output, limits) if reduced else None
    if combiner:
        result = next(each for each in combiner.operands if each != block.arguments[len(inputs)])
    found, start = body.number(Value(result)), combiner and _start(output)
    forms = [_input_form(loops, own, form.by_row) for own in maps]
    if limits.lanes > 1:
        _require_runs(loops, [axes for _, axes in forms], body.steps, limits.lanes)
    # Nothing may be refused from here on, since the inputs' nodes would stay in the graph.
    nodes = tuple((add_input(x, own), axes) for x, (own, axes) in zip(inputs, forms, strict=True))
    node = graph.add(Map(nodes, tuple(body.steps), found))
    return graph.add(Reduction(node, width, combiner.name, start)) if combiner else node


def _require(condition: object) -> None:
    if not condition:
        raise NotByRowsError


def _require_runs(loops: _Loops, inputs: list[tuple[Axis, ...]], steps: list[Step], lanes: int) -> None:
    """Each input gives a vector of columns one element, or a run of them."""
    _require(all(axis.size % lanes == 0 for axis in loops.of_columns.values() if axis.stride == 1))
    _require(all(axis.stride > 1 for axes in inputs for axis in axes[:-1]))
    _require(all(step.name not in (COLUMN, EXTRACT) for step in steps))


def _loops_of(attribute: mlir.Attribute) -> list[int]:
    expressions = list(attribute.value.results)
    _require(all(isinstance(each, mlir.AffineDimExpr) for each in expressions))
    return [each.position for each in expressions]


def _divided(sizes: list[int | None], width: int) -> _Loops:
    columns, stride = dict[int, Axis](), 1
    while stride < width:
        _require(sizes and sizes[-1])
        size = sizes.pop() or 0
        columns |= {len(sizes): Axis(stride, size, size == width)} if size > 1 else {}
        stride *= size
    _require(stride == width)
    return _Loops([loop for loop, size in enumerate(sizes) if size != 1], columns)


def _input_form(loops: _Loops, own: list[int], by_row: bool) -> tuple[Form, tuple[Axis, ...]]:
    own = [loop for loop in own if loop in loops.of_rows or loop in loops.of_columns]
    axes = tuple(loops.of_columns[loop] for loop in own if loop in loops.of_columns)
    leading = own[: len(own) - len(axes)]
    _require(leading in ([], loops.of_rows) and not set(own[len(leading) :]) & set(loops.of_rows))
    return Form(math.prod(axis.size for axis in axes), by_row and leading == loops.of_rows), axes


def _combiner(result: Value, block: mlir.Block, output: Value, limits: Limits) -> mlir.Operation:
    combiner, so_far = producer(result, *_SUMS, *_EXTREMES), block.arguments[len(block.arguments) - 1]
    if combiner is None or [use.owner.operation for use in so_far.uses] != [combiner]:
        raise NotByRowsError
    _require(32 <= result.type.bits <= limits.sum_bits)
    _require(combiner.name in _EXTREMES or _start(output).value == 0)
    return combiner


def _start(output: Value) -> mlir.Attribute:
    fill = producer(output, "linalg.fill")
    constant = None if fill is None else producer(operands(fill)[0], "arith.constant")
    if constant is None:
        raise NotByRowsError
    return constant.attributes["value"]


class _Body:
    def __init__(self, graph: Graph, loops: _Loops, block: mlir.Block) -> None:
        self._graph, self._loops, self._block = graph, loops, block
        self._numbers = {argument: number for number, argument in enumerate(list(block.arguments)[:-1])}
        self._inputs = len(self._numbers)
        self.steps: list[Step] = []

    def number(self, value: Value) -> int:
        if value.raw not in self._numbers:
            self._numbers[value.raw] = self._add(self._step(value))
        return self._numbers[value.raw]

    def _add(self, step: Step) -> int:
        self.steps.append(step)
        return self._inputs + len(self.steps) - 1

    def _step(self, value: Value) -> Step:
        operation = producer(value)
        inside = operation is not None and operation.block == self._block
        if not inside and value.type == INDEX and producer(value, "arith.constant") is None:
            return Step(SIZE, (), INDEX, self._graph.number_of(value))
        if operation is None or len(operation.results) != 1:
            raise NotByRowsError
        if operation.name == "linalg.index":
            return self._index(operation.attributes["dim"].value)
        if operation.name == "tensor.extract" and inside:
            source, *indices = operands(operation)
            sizes = [_constant(x) if isinstance(x, int) else self._step(x) for x in tensors.sizes(source)[1:]]
            numbers = *map(self.number, indices), *map(self._add, sizes)
            return Step(EXTRACT, numbers, value.type, self._graph.number_of(source))
        _require(operation.name.startswith(_SCALAR_DIALECTS))
        attributes = tuple((name, operation.attributes[name]) for name in operation.attributes)
        return Step(operation.name, tuple(map(self.number, operands(operation))), value.type, attributes)

    def _index(self, loop: int) -> Step:
        if loop in self._loops.of_columns:
            return Step(COLUMN, (), INDEX, self._loops.of_columns[loop])
        if loop not in self._loops.of_rows:
            return _constant(0)
        _require(len(self._loops.of_rows) == 1)
        return Step(ROW, (), INDEX)


def _constant(number: int) -> Step:
    return Step("arith.constant", (), INDEX, (("value", scalar_attribute(number, INDEX)),))

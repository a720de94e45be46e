"""Follows a kernel's operands back through the operations that it can compute for itself, row by row."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, producer
from scaledmm.ir.torch_ops import integer, shape_of
from scaledmm.ir.torch_types import from_builtin, to_builtin
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value
from scaledmm.ir.views import SIZE_QUERIES, is_view, viewed
from scaledmm.kernels.kernel import Site
from scaledmm.kernels.rows.generics import NotByRowsError, add_generic
from scaledmm.kernels.rows.graph import Form, Graph, Limits, Load, Slice

_MOST_GENERICS, _MOST_SIZES = 40, 8
_TAKEN_IN = "operations that a kernel has taken in"  # a key of `Site.built`
_SERVED = "scaledmm.served"  # an attribute


@dataclass(frozen=True)
class Export:
    """A value on the way that later operations need too, such as a residual. The kernel stores it for them."""

    node: int
    width: int
    value: Value
    uses: list[tuple[mlir.Operation, int]]


@dataclass(frozen=True)
class Traced:
    graph: Graph
    roots: list[int]
    exports: list[Export]

    @property
    def computes(self) -> bool:
        return not all(isinstance(node, Load) for node in self.graph.nodes)

    @functools.cached_property
    def stored(self) -> dict[int, tuple[int, Type]]:
        """The width and the element of each node that the kernel must store."""
        return {export.node: (export.width, to_builtin(export.value).type.element) for export in self.exports}

    def redirect(self, site: Site, matrices: Sequence[Value]) -> None:
        """Later operations read what the kernel has stored, which comes in the order of `stored`."""
        by_node = dict(zip(self.stored, matrices, strict=False))
        for export in self.exports:
            matrix, shape = by_node[export.node], tensors.sizes(to_builtin(export.value))
            site.built[matrix.raw] = identity(site, export.value)
            replacement = from_builtin(tensors.reshape(matrix, shape), export.value.raw.type)
            for user, number in export.uses:
                user.operands[number] = replacement.raw


def identity(site: Site, value: Value) -> object:
    """Equal for tensors with the same elements in the same order, also where a kernel has stored one of them."""
    first = viewed(value).raw
    return site.built.get(first, first)


def served_too(operations: Iterable[mlir.Operation]) -> None:
    """These will use what another's kernel makes of their operand, so it need not store that for them."""
    for operation in operations:
        operation.attributes[_SERVED] = mlir.UnitAttr.get()


def trace(site: Site, sources: Sequence[Value], limits: Limits) -> Traced:
    """`sources` are matrices with static widths."""
    stops: set[mlir.Operation] = set()
    limit = _MOST_GENERICS
    while True:
        walk = _Walk(site, stops, limit, limits)
        roots = [walk.add(source, Form(source.type.shape[1] or 0)) for source in sources]
        exports, needed_earlier = walk.other_uses()
        passed = len(walk.graph.tensors) + len({export.node for export in exports})
        if needed_earlier:
            stops |= needed_earlier
        elif limit and (passed > limits.tensors or len(walk.graph.sizes) > _MOST_SIZES):
            limit = walk.generics - 1
        else:
            walk.taken_in.update(walk.operations())
            return Traced(walk.graph, roots, exports)


class _Walk:
    def __init__(self, site: Site, stops: set[mlir.Operation], limit: int, limits: Limits) -> None:
        self._site, self._stops, self._limit, self._limits = site, stops, limit, limits
        self._here = mlir.InsertionPoint.current
        self.taken_in: set[mlir.Operation] = site.built.setdefault(_TAKEN_IN, set())
        self.graph, self.generics = Graph(), 0
        self._nodes: dict[tuple[mlir.Value, Form], int] = {}

    def add(self, value: Value, form: Form) -> int:
        if (value.raw, form) not in self._nodes:
            self._nodes[value.raw, form] = self._added(value, form)
        return self._nodes[value.raw, form]

    def _added(self, value: Value, form: Form) -> int:
        operation = producer(value)
        if operation is not None and operation.block == self._here.block and self._limit:
            if is_view(operation):
                return self.add(operands(operation)[0], form)
            if operation not in self._stops:
                with contextlib.suppress(NotByRowsError):
                    return self._computed(operation, form)
        return self.graph.add(Load(self.graph.number_of(to_builtin(value)), form))

    def _computed(self, operation: mlir.Operation, form: Form) -> int:
        if operation.name == "linalg.generic" and self.generics < self._limit:
            passed, sizes = len(self.graph.tensors), len(self.graph.sizes)
            self.generics += 1
            try:
                return add_generic(self.graph, operation, form, self._limits, self.add)
            except NotByRowsError:
                del self.graph.tensors[passed:], self.graph.sizes[sizes:]
                raise
        if operation.name == "torch.aten.slice.Tensor":
            source, axis, start, _, step = operands(operation)
            shape, first = shape_of(source), integer(start)
            along_rows = integer(axis) in (-1, len(shape) - 1) and shape_of(Value(operation.result))[-1] == form.width
            is_run = first is not None and first >= 0 and first % self._limits.lanes == 0 and integer(step) == 1
            if along_rows and shape[-1] and first is not None and is_run:
                return self.graph.add(Slice(self.add(source, Form(shape[-1], form.by_row)), first))
        raise NotByRowsError

    def _computed_values(self) -> Iterator[tuple[Value, Form, int]]:
        for (raw, form), node in self._nodes.items():
            if not isinstance(self.graph.nodes[node], Load):
                yield Value(raw), form, node

    def operations(self) -> set[mlir.Operation]:
        return {value.raw.owner.operation for value, _, _ in self._computed_values()}

    def other_uses(self) -> tuple[list[Export], set[mlir.Operation]]:
        """What the kernel must store, and the operations that it must leave to IREE since it cannot."""
        exports, needed, own = {}, set(), self.operations() | {self._site.operation}
        for value, form, node in self._computed_values():
            uses = [(use.owner.operation, use.operand_number) for use in value.raw.uses]
            uses = [(user, number) for user, number in uses if user not in own and self._reads(user)]
            if uses and form.by_row and all(self._is_later(user) for user, _ in uses):
                exports[value.raw] = Export(node, form.width, value, uses)
            elif uses:
                needed.add(viewed(value).raw.owner.operation)
        return list(exports.values()), needed

    def _reads(self, user: mlir.Operation) -> bool:
        if user.name in SIZE_QUERIES or _SERVED in user.attributes or self._in_this_block(user) in self.taken_in:
            return False
        return not is_view(user) or any(self._reads(use.owner.operation) for use in user.result.uses)

    def _is_later(self, user: mlir.Operation) -> bool:
        following = self._here.ref_operation
        return following is not None and not self._in_this_block(user).is_before_in_block(following)

    def _in_this_block(self, operation: mlir.Operation) -> mlir.Operation:
        while operation.block != self._here.block:
            operation = operation.parent.operation
        return operation

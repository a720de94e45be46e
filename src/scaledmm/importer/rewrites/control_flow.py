"""Brings the bodies of `torch.cond` and `while_loop` into the graph, between marks.

Every other rewrite then serves them too, and a weight that a body is given is still a constant.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.importer.custom_ops.regions import CARRIED, ELSE, END, IF, MARK, RESULT, WHILE
from scaledmm.importer.graphs.editing import Inserter, aten, example
from scaledmm.importer.graphs.origins import origin_of

_COND, _WHILE_LOOP = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop


def flatten_bodies(graph: Graph) -> None:
    while call := next((node for node in graph.nodes if node.target is _COND or node.target is _WHILE_LOOP), None):
        bodies = [source for source in call.all_input_nodes if source.op == "get_attr"]
        insert = Inserter(call)
        end = _cond(insert, *call.args) if call.target is _COND else _while_loop(insert, *call.args)
        for item in list(call.users):  # it keeps its name, by which `verify` finds eager's value
            item.target, item.args = MARK, (RESULT, [end], item.args[1], False)
            call.prepend(item)
        graph.erase_node(call)
        for body in bodies:
            if not body.users:
                graph.erase_node(body)


def _cond(insert: Inserter, condition: Any, first: Any, second: Any, given: Any) -> Node:
    if _is_tensor(condition):
        start = _mark(insert, IF, [_as_bool(insert, condition)])
    else:
        start = _mark(insert, IF, [], holds=condition)
    middle = _mark(insert, ELSE, [start, *_copied(insert, first, given)])
    return _mark(insert, END, [middle, *_copied(insert, second, given)])


def _while_loop(insert: Inserter, test: Any, body: Any, first: Any, others: Any) -> Node:
    """The test stands twice: before the loop, and at the end of its body."""

    def condition(values: Sequence[Node]) -> Node:
        return _as_bool(insert, *_copied(insert, test, [*values, *others]))

    start = _mark(insert, WHILE, [condition(_tensors(insert, first)), *first])
    carried = [insert.traced(MARK, (CARRIED, [start], i, False), {}, _like(x)) for i, x in enumerate(first)]
    following = _copied(insert, body, [*carried, *others])
    return _mark(insert, END, [start, condition(following), *following])


def _copied(insert: Inserter, body: Node, given: Sequence[Any]) -> list[Node]:
    """Copies the graph that `body` names to before the call. Returns its results."""
    call = insert.anchor
    inner = operator.attrgetter(str(body.target))(call.graph.owning_module).graph
    copies = dict(zip(inner.find_nodes(op="placeholder"), given, strict=True))
    for node in inner.nodes:
        if node.op not in ("placeholder", "output"):
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            target = f"{body.target}.{node.target}" if node.op == "get_attr" else node.target
            with call.graph.inserting_before(call):
                copies[node] = call.graph.create_node(node.op, target, args, kwargs, f"{call.name}_{node.name}")
            copies[node].meta = dict(node.meta)
    return _tensors(insert, tree_leaves(map_arg(inner.output_node().args, copies.__getitem__)))


def _tensors(insert: Inserter, values: Sequence[Any]) -> list[Node]:
    if not all(map(_is_tensor, values)):
        cause = f"{insert.anchor.target} carries or gives a Python value; make it a tensor, as with torch.tensor(0)"
        raise UnsupportedProgramError(Diagnostic(origin_of(insert.anchor), cause))
    return list(values)


def _is_tensor(value: object) -> bool:
    return isinstance(value, Node) and isinstance(value.meta.get("val"), torch.Tensor)


def _as_bool(insert: Inserter, condition: Node) -> Node:
    return condition if example(condition).dtype == torch.bool else insert(aten.ne.Scalar, condition, 0)


def _like(first: Node) -> torch.Tensor:
    """A fake tensor of its own, which does not pass for the constant that `first` may be."""
    value = example(first)
    return value.new_empty_strided(value.shape, value.stride())


def _mark(insert: Inserter, role: str, given: Sequence[Node], holds: Any = False) -> Node:
    with detect_fake_mode(insert.anchor.meta["val"]) or FakeTensorMode():
        unused = torch.empty(())
    return insert.traced(MARK, (role, list(given), 0, holds), {}, unused)

"""Whether two exports of a module, at different sizes, took the same path through it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from scaledmm.importer.exporting.snapshots import bytes_of
from scaledmm.importer.graphs.editing import SYMBOLIC, aten, mutates

# Where one of these keeps the shape it does nothing, and export records it only at some sizes.
_OPTIONAL = aten.alias.default, aten.contiguous.default, aten.slice.Tensor, aten.expand.default


def is_same_graph(original: ExportedProgram, again: ExportedProgram, sizes: Mapping[str, int]) -> bool:
    """`again` was exported at `sizes`, with those of 0 and 1 fixed. The ops, their arguments and shapes must match."""
    pairs = zip(_input_sizes(original), _input_sizes(again), strict=True)
    axes = [(_expression(old), _expression(new)) for old, new in pairs]
    fixed = {s: sympy.Integer(sizes[s.name]) for old, _ in axes for s in old.free_symbols if sizes[s.name] < 2}
    renamed = {new: old.xreplace(fixed) for old, new in axes if new.is_Symbol}
    return (
        original.call_spec.out_spec == again.call_spec.out_spec
        and _outline(original.graph_module, fixed) == _outline(again.graph_module, renamed)
        and _weight_names(original) == _weight_names(again)
        and all(_is_same_constant(value, again.constants[name]) for name, value in original.constants.items())
    )


def _input_sizes(exported: ExportedProgram) -> list[int | torch.SymInt]:
    names = exported.graph_signature.user_inputs
    values = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder") if node.name in names]
    return [size for value in values if isinstance(value, torch.Tensor) for size in value.shape]


def _expression(value: Any) -> sympy.Basic:
    return value.node.expr if isinstance(value, SYMBOLIC) else sympy.Integer(value)


def _weight_names(exported: ExportedProgram) -> list[str | None]:
    return [spec.target for spec in exported.graph_signature.input_specs]


def _is_same_constant(first: Any, second: Any) -> bool:
    """A tensor that the call makes from Python numbers is a new constant in each export."""
    plain = type(first) is type(second) is torch.Tensor and first.dtype == second.dtype
    return first is second or (plain and torch.equal(bytes_of(first), bytes_of(second)))


def _outline(module: GraphModule, substitutions: Mapping[sympy.Basic, sympy.Basic]) -> list[object]:
    """A step for each node that gives tensors. Sizes are written out, however they were computed."""
    steps: list[object] = []
    places: dict[Node, int] = {}

    def spelled(item: Any) -> Any:
        if isinstance(item, Node):
            return ("step", places[item]) if item in places else spelled(item.meta.get("val"))
        if isinstance(item, torch.Tensor):
            return item.dtype, [spelled(size) for size in item.shape]
        return (
            str(sympy.expand(sympy.sympify(item.node.expr.xreplace(substitutions))))
            if isinstance(item, SYMBOLIC)
            else repr(item)
        )

    for node in module.graph.nodes:
        value, source = node.meta.get("val"), next(iter(node.all_input_nodes), None)
        if node.op == "get_attr":
            inner = getattr(module, node.target)
            step: object = _outline(inner, substitutions) if isinstance(inner, GraphModule) else object()
        elif node.op != "output" and not isinstance(value, torch.Tensor | tuple | list) and not mutates(node):
            continue
        elif node.target in _OPTIONAL and source in places and spelled(source.meta["val"]) == spelled(value):
            places[node] = places[source]
            continue
        else:
            step = callable(node.target) and node.target, map_aggregate((node.args, node.kwargs, value), spelled)
        places[node] = len(steps)
        steps.append(step)
    return steps

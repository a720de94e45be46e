"""The writes in place of an exported graph, before it is made functional."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.importer.graphs.editing import example, hint, named_arguments
from scaledmm.importer.graphs.origins import origin_of

_VIEWS_OR_COPIES = ("to", "reshape", "reshape_as", "flatten", "contiguous")


def in_place(module: GraphModule) -> Iterator[tuple[Node, list[Node]]]:
    """Each write, with its target and then each tensor that this is a view of."""
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            given, schema = named_arguments(node), node.target._schema.arguments
            targets = [given[each.name] for each in schema if each.alias_info and each.alias_info.is_write]
            yield from ((node, _with_bases(each)) for each in pytree.tree_leaves(targets) if isinstance(each, Node))
        elif graphs := [each for each in node.all_input_nodes if each.op == "get_attr"]:  # such as a no_grad block
            inner = getattr(module, str(graphs[0].target))
            if isinstance(inner, GraphModule):
                passed = dict(zip(inner.graph.find_nodes(op="placeholder")[::-1], node.args[::-1], strict=False))
                yield from ((write, views + _with_bases(passed.get(views[-1]))) for write, views in in_place(inner))


def refuse_broadcast_targets(module: GraphModule) -> None:
    """Making the graph functional would add up the changes to all the views of one element."""
    for write, views in in_place(module):
        moves_no_value = torch.Tag.inplace_view in getattr(write.target, "tags", ())
        if not moves_no_value and any(view.op != "placeholder" and _is_broadcast(view) for view in views):
            cause = f"{write.target} writes to an expanded tensor, whose elements share memory"
            raise UnsupportedProgramError(Diagnostic(origin_of(write), f"{cause}; call .clone() after .expand()"))


def _with_bases(view: object) -> list[Node]:
    found = []
    while isinstance(view, Node):
        found.append(view)
        view = _base(view)
    return found


def _base(node: Node) -> object:
    """The argument whose memory the result shares."""
    returns = getattr(getattr(node.target, "_schema", None), "returns", None)
    if node.target is not operator.getitem and not (returns and returns[0].alias_info):
        return None
    source: Any = node.kwargs.get("out", node.args[0] if node.args else None)
    if getattr(node.target, "_opname", "") in _VIEWS_OR_COPIES:
        old, new = example(source), example(node)
        was_packed = is_contiguous_or_false(new) and not is_contiguous_or_false(old)
        if old.dtype != new.dtype or was_packed or (_is_broadcast(source) and not _is_broadcast(node)):
            return None
    return source


def _is_broadcast(node: Node) -> bool:
    value = node.meta.get("val")
    axes = zip(value.shape, value.stride(), strict=True) if isinstance(value, torch.Tensor) else ()
    return any(hint(stride) == 0 and hint(size) not in (0, 1) for size, stride in axes)

"""Drops the changes of shape that cancel out. With a dynamic token count, IREE would copy for some of them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

_aten = torch.ops.aten
_VIEWS = (
    _aten.view.default,
    _aten._unsafe_view.default,
    _aten.reshape.default,
    _aten.flatten.using_ints,
    _aten.clone.default,
    _aten.contiguous.default,
)


def skip_views(graph: Graph) -> None:
    for node in graph.nodes:
        if (original := _original(node)) is not None:
            node.replace_all_uses_with(original)
    for node in reversed(graph.nodes):
        if not node.users and node.target in (*_VIEWS, _aten.transpose.int):
            graph.erase_node(node)


def _original(node: Node) -> Node | None:
    """An earlier node with the same value."""
    source: Any = node
    if node.target is _aten.transpose.int:
        source = node.args[0]
        return source.args[0] if source.target is node.target and source.args[1:] == node.args[1:] else None
    while source.target in _VIEWS:
        source = source.args[0]
        if str(source.meta["val"].shape) == str(node.meta["val"].shape):  # comparing the sizes would add guards
            return source
    return None

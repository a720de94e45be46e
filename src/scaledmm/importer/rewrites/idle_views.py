"""Drops the changes of shape that cancel out. With dynamic sizes, IREE would copy for some of them."""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node

from scaledmm.core import views
from scaledmm.importer.graphs.editing import aten, family


def skip_views(graph: Graph) -> None:
    for node in graph.nodes:
        if (original := _original(node)) is not None:
            node.replace_all_uses_with(original)
    for node in reversed(graph.nodes):
        if not node.users and (_is_view(node) or node.target is aten.transpose.int):
            graph.erase_node(node)


def _original(node: Node) -> Node | None:
    """An earlier node with the same value."""
    source: Any = node
    if node.target is aten.transpose.int:
        source = node.args[0]
        return source.args[0] if source.target is node.target and source.args[1:] == node.args[1:] else None
    while _is_view(source):
        source = source.args[0]
        if str(source.meta["val"].shape) == str(node.meta["val"].shape):  # comparing the sizes would add guards
            return source
    return None


def _is_view(node: Node) -> bool:
    return family(node) in views.SAME_ORDER and node.target is not aten.view.dtype

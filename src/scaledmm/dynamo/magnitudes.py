"""`x.abs().max()`, by which training scales each operand, as one pass over x."""

from __future__ import annotations

import operator

from torch.fx import Graph, Node

from scaledmm.core import views
from scaledmm.importer.graphs.editing import Inserter, aten, example, family, hint

_SAME_ELEMENTS = views.SAME_ORDER | views.PERMUTATIONS


def shorten(graph: Graph) -> None:
    """As written, each makes a copy or two, and the gradient's is taken once for each of its matmuls."""
    known: dict[Node, Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.max.default):
        (magnitudes,) = node.all_input_nodes
        if magnitudes.target is aten.abs.default and len(magnitudes.users) == 1 and example(node).is_floating_point():
            source = _behind_views(*magnitudes.all_input_nodes)
            if source not in known:
                known[source] = _largest_magnitude(Inserter(magnitudes), source)
            node.replace_all_uses_with(known[source])
            graph.erase_node(node)
            graph.erase_node(magnitudes)


def _behind_views(node: Node) -> Node:
    is_view = getattr(node.target, "is_view", False) and node.target is not aten.view.dtype
    return _behind_views(node.all_input_nodes[0]) if is_view and family(node) in _SAME_ELEMENTS else node


def _largest_magnitude(insert: Inserter, x: Node) -> Node:
    if example(x).dim() == 2 and hint(example(x).stride(0)) == 1:  # aminmax would copy it
        x = insert(aten.t.default, x)
    extremes = insert(aten.aminmax.default, x)
    least, most = (insert(aten.abs.default, insert(operator.getitem, extremes, index)) for index in (0, 1))
    return insert(aten.maximum.default, least, most)

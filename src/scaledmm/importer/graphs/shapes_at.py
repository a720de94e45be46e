"""Whether an op gives the shape that its trace has, at sizes that tracing assumed away.

Tracing records no guard that a size's range implies. So `x[:2]` has 2 rows in the trace, and only 1 in eager at size 1.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from scaledmm import patches
from scaledmm.importer.graphs.editing import SYMBOLIC

_FAKE = FakeTensorMode()


def symbols_of(node: Node) -> set[str]:
    """Those in the shapes that the node takes and gives."""
    values = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    sizes = [size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value])]
    return {symbol.name for size in sizes if isinstance(size, SYMBOLIC) for symbol in size.node.expr.free_symbols}


def keeps_its_shape(node: Node, sizes: Mapping[str, int]) -> bool | None:
    """None if the op fails at those sizes, or needs one that is not given."""
    if not callable(node.target):
        return True

    def number(traced: Any) -> Any:
        if not isinstance(traced, SYMBOLIC):
            return traced
        expression = traced.node.expr
        return traced.node.pytype(
            expression.xreplace({s: sympy.Integer(sizes[s.name]) for s in expression.free_symbols})
        )

    def made(traced: Any) -> Any:
        if not isinstance(traced, torch.Tensor):
            return number(traced)
        shape, strides = (list(map(number, each)) for each in (traced.shape, traced.stride()))
        return torch.empty_strided(shape, strides, dtype=traced.dtype, device=traced.device)

    def outline(values: Any) -> list[Any]:
        leaves = pytree.tree_leaves(values)
        return [list(map(number, leaf.shape)) if isinstance(leaf, torch.Tensor) else number(leaf) for leaf in leaves]

    try:
        with _FAKE, patches.export_failures_hidden():
            args, kwargs = map_arg((node.args, node.kwargs), lambda each: pytree.tree_map(made, each.meta["val"]))
            got, traced = node.target(*args, **kwargs), node.meta.get("val")
        return traced is None or outline(got) == outline(traced)
    except Exception:  # whatever the op's meta function raises
        return None

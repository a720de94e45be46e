"""Moves no axes between two quantised convolutions."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from scaledmm.importer.custom_ops.patches import PATCHES
from scaledmm.importer.graphs.editing import Inserter, aten, example, family, replace_keeping_strides
from scaledmm.importer.graphs.trace import Trace
from scaledmm.importer.rewrites.folding import constant_values

_POINTWISE = ("clone", "_to_copy", "hardtanh", "hardswish", "hardsigmoid", "gelu", "silu")  # those that lack the tag


def keep_channels_last(trace: Trace) -> None:
    """A quantised convolution takes and gives channels last. Pointwise ops keep them so, and the moves cancel."""
    graph, kept = trace.graph, set(trace.state.values())  # the new values of buffers, which nothing returns yet
    if not graph.find_nodes(op="call_function", target=PATCHES):
        return
    if any("as_strided" in str(node.target) for node in graph.nodes if node.op == "call_function"):
        return  # its result depends on how its operand lies in memory
    constants = constant_values(trace)  # eager computes these, and its views need the layouts that were traced
    for node in [node for node in graph.nodes if node not in constants]:
        if _moves(node, _last) and _moves(source := node.all_input_nodes[0], _first):
            node.replace_all_uses_with(source.all_input_nodes[0])
        elif _is_pointwise(node) and node not in kept:
            _move_after(node, example(node).dim())
    for node in reversed(graph.nodes):
        if not node.users and family(node) == "permute" and node not in kept:
            graph.erase_node(node)


def _move_after(node: Node, rank: int) -> None:
    insert = Inserter(node)

    def channels_last(x: Node) -> Node:
        if not isinstance(x.meta["val"], torch.Tensor) or not example(x).dim():
            return x
        if example(x).dim() == rank and _moves(x, _first):
            return x.all_input_nodes[0]
        while example(x).dim() < rank:
            x = insert(aten.unsqueeze.default, x, 0)
        return insert(aten.permute.default, x, _last(rank))

    if any(_moves(x, _first) and example(x).dim() == rank for x in node.all_input_nodes):
        args, kwargs = map_arg((node.args, node.kwargs), channels_last)
        target: Any = node.target
        kwargs = {name: value for name, value in kwargs.items() if name != "memory_format"}
        moved = args[0] if target is aten.clone.default else insert(target, *args, **kwargs)
        replace_keeping_strides(node, insert(aten.permute.default, moved, _first(rank)))
        node.graph.erase_node(node)


def _last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _moves(node: Node, order: Any) -> bool:
    axes: Any = node.args[1] if node.target is aten.permute.default else ()
    return len(axes) > 2 and list(axes) == order(len(axes))


def _is_pointwise(node: Node) -> bool:
    target: Any = node.target
    if not family(node) or target._schema.is_mutable or not isinstance(node.meta.get("val"), torch.Tensor):
        return False
    return torch.Tag.pointwise in target.tags or family(node) in _POINTWISE

"""Rewrites of the FX graph for operations that torch-mlir or IREE lack."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from scaledmm.importer.editing import Inserter, aten, example, named_arguments
from scaledmm.importer.trace import Trace

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def rewrite(trace: Trace) -> None:
    """Opens torchao's own op, which picks an FP8 scale. It goes by name, since torchao may not be installed."""
    for node in list(trace.graph.nodes):
        if str(node.target) == "torchao.choose_scale_float8.default":
            arguments = named_arguments(node)
            if arguments["scale_dtype"] in (torch.float32, _FLOAT32):
                node.replace_all_uses_with(_float8_scale(Inserter(node), arguments))
                trace.graph.erase_node(node)


# A schema gives its default dtypes by number.
_FLOAT32, _E4M3 = 6, 24


def _float8_scale(insert: Inserter, arguments: dict[str, Any]) -> Node:
    dtype, bounds = arguments["float8_dtype"], (arguments["hp_value_lb"], arguments["hp_value_ub"])
    largest = _block_maxima(insert, insert(aten.abs.default, arguments["tensor"]), arguments["block_size"])
    if bounds != (None, None):
        largest = insert(aten.clamp.default, largest, *bounds)
    ratio = insert(aten.div.Tensor, largest, torch.finfo(torch.float8_e4m3fn if dtype == _E4M3 else dtype).max)
    return insert(aten._to_copy.default, ratio, dtype=torch.float32)


def _block_maxima(insert: Inserter, x: Node, blocks: list[Node | int]) -> Node:
    """A symbolic block spans its axis."""
    whole = [
        axis
        for axis, (size, block) in enumerate(zip(example(x).shape, blocks, strict=True))
        if isinstance(block, Node) or (isinstance(size, int) and size == block)
    ]
    x = insert(aten.amax.default, x, whole, True) if whole else x
    for axis, block in enumerate(blocks):
        if axis not in whole and block != 1:
            sizes = [insert.size(x, other) for other in range(len(blocks))]
            size = sizes[axis]
            sizes[axis : axis + 1] = (
                insert(operator.floordiv, size, block) if isinstance(size, Node) else size // block,
                block,
            )
            x = insert(aten.amax.default, insert(aten.reshape.default, x, sizes), [axis + 1])
    return x

"""Rewrites of the FX graph for operations that torch-mlir or IREE lack."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.formats.dtypes import E4M3, F32, SCALAR_TYPES
from scaledmm.importer.graphs.editing import Inserter, aten, example, named_arguments
from scaledmm.importer.graphs.origins import origin_of
from scaledmm.importer.graphs.trace import Trace
from scaledmm.importer.rewrites import relatives

# PyTorch would decompose these into ops that torch-mlir lacks too. lowering.torch has them as they are.
_KEPT = (aten.bitwise_left_shift, aten.bitwise_right_shift)
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    getattr(op, overload): lambda *args, **kwargs: NotImplemented
    for op in _KEPT
    for overload in ("Tensor_Scalar", "Scalar_Tensor")
}


_FLOAT32, _E4M3 = SCALAR_TYPES[F32], SCALAR_TYPES[E4M3]  # a schema gives its default dtypes by number


def rewrite(trace: Trace) -> None:
    for node in list(trace.graph.nodes):
        rule = _REWRITES.get(str(node.target))
        if rule and (replacement := rule(Inserter(node), named_arguments(node))):
            node.replace_all_uses_with(replacement)
            trace.graph.erase_node(node)
            trace.state = {buffer: replacement if value is node else value for buffer, value in trace.state.items()}


def _masked_assignment(insert: Inserter, arguments: dict[str, Any]) -> Node | None:
    """`x[..., mask] = value` as `where`. IREE's own code for a mask can crash the process that runs it."""
    x, indices, value = arguments["self"], arguments["indices"], arguments["values"]
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if not any(map(_is_mask, indices)):
        return None
    axis, mask = given[0]
    trailing = example(x).dim() - axis - example(mask).dim()
    if len(given) > 1 or example(value).dim() > trailing:
        cause = "only one mask, with one value for all that it selects, can be assigned to; use torch.where"
        raise UnsupportedProgramError(Diagnostic(origin_of(insert.anchor), cause))
    for _ in range(trailing):
        mask = insert(aten.unsqueeze.default, mask, -1)
    return insert(aten.where.self, mask, insert(aten.add.Tensor, x, value) if arguments["accumulate"] else value, x)


def _masked_selection(insert: Inserter, arguments: dict[str, Any]) -> None:
    """On `x[mask]`, IREE's compiler runs until it is out of memory."""
    if any(map(_is_mask, arguments["indices"])):
        cause = "the size of x[mask] depends on the data; use torch.where or masked_fill, which keep the shape"
        raise UnsupportedProgramError(Diagnostic(origin_of(insert.anchor), cause))


def _is_mask(index: Node | None) -> bool:
    return index is not None and example(index).dtype in (torch.bool, torch.uint8)


def _float8_scale(insert: Inserter, arguments: dict[str, Any]) -> Node | None:
    if arguments["scale_dtype"] not in (torch.float32, _FLOAT32):
        return None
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
        if axis not in whole and isinstance(block, int) and block > 1:
            sizes = [insert.size(x, other) for other in range(len(blocks))]
            size = sizes[axis]
            sizes[axis : axis + 1] = (
                insert(operator.floordiv, size, block) if isinstance(size, Node) else size // block,
                block,
            )
            x = insert(aten.amax.default, insert(aten.reshape.default, x, sizes), [axis + 1])
    return x


# By name, since torchao may not be installed, and not every torch has each op.
_REWRITES: dict[str, Callable[[Inserter, dict[str, Any]], Node | None]] = {
    "aten._scaled_addmm.default": relatives.scaled_addmm,
    "aten._scaled_mm_v2.default": relatives.packed_1x128,
    "aten.index.Tensor": _masked_selection,
    "aten.index_put.default": _masked_assignment,
    "torchao.choose_scale_float8.default": _float8_scale,
}

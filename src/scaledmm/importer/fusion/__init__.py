"""torchao's activation quantisation, recognised in the FX graph and replaced by one `quantise` op."""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Node

from scaledmm.core.signature import Size
from scaledmm.formats.recipes import SCALINGS
from scaledmm.importer.custom_ops.quantisers import QUANTISE
from scaledmm.importer.exporting.signatures import size_of
from scaledmm.importer.fusion import guards, swizzle
from scaledmm.importer.fusion.matmuls import Quantised, first_scale, recognise, recognise_b
from scaledmm.importer.graphs.editing import (
    V1,
    V2,
    Inserter,
    aten,
    example,
    following_only,
    is_grouped_mm,
    is_scaled_mm,
    named_arguments,
)
from scaledmm.importer.graphs.trace import Trace


def fuse_quantisers(trace: Trace, of_b: bool = False) -> None:
    """A graph that differs from torchao's in any op, type or constant is left alone.

    `of_b` also takes the quantiser of a B that is computed on each call.
    """
    fused, swizzled_rows = False, set[Size]()
    constant = following_only(trace.graph.nodes, trace.constants.keys() - trace.state.keys())
    for node in [node for node in trace.graph.nodes if is_scaled_mm(node) or is_grouped_mm(node)]:
        takes_b = of_b and is_scaled_mm(node) and named_arguments(node)["mat2"] not in constant
        b = recognise_b(trace, node) if takes_b else None
        if a := recognise(trace, node):
            _fuse(node, a)
            fused = True
            if a.swizzled:
                swizzled_rows.add(size_of(example(node).shape[0]))
        if b and b.swizzled == bool(a and a.swizzled):  # the two sides have one layout
            _fuse_b(node, b)
            fused = True
    if fused:
        _erase_unused(trace)
    if swizzled_rows:
        guards.lift_row_guards(trace, swizzled_rows)


def _quantised(insert: Inserter, found: Quantised) -> tuple[Node, Node]:
    x = found.x
    if [str(size) for size in example(x).shape[1:]] != [str(found.k)]:
        x = insert(aten.reshape.default, x, [-1, found.k])
    both = insert(QUANTISE, x, found.rule.name, found.calibration)
    return insert(operator.getitem, both, 0), insert(operator.getitem, both, 1)


def _fuse_b(matmul: Node, found: Quantised) -> None:
    insert, arguments = Inserter(matmul), named_arguments(matmul)
    elements, scales = _quantised(insert, found)
    shape = list(example(first_scale(arguments, "b")).shape)
    arguments["mat2"] = insert(aten.t.default, elements)
    _set_first_scale(arguments, "b", insert(aten.view.default, scales, shape))
    matmul.args, matmul.kwargs = tuple(arguments.values()), {}


def _fuse(matmul: Node, found: Quantised) -> None:
    insert, arguments = Inserter(matmul), named_arguments(matmul)
    arguments["self"], scales = _quantised(insert, found)
    if found.swizzled:
        arguments = _with_plain_scales(insert, matmul, arguments, found)
        matmul.target = V2
    _set_first_scale(arguments, "a", insert(aten.view.default, scales, [-1]) if is_grouped_mm(matmul) else scales)
    matmul.args, matmul.kwargs = tuple(arguments.values()), {}


def _with_plain_scales(insert: Inserter, matmul: Node, arguments: dict[str, Any], found: Quantised) -> dict[str, Any]:
    """The arguments of the newer op, which can name a layout. A constant B's scales are unswizzled at compile time."""
    if matmul.target is V1:
        recipe = [number for number, scaling in SCALINGS.items() if scaling.scale == found.rule.scale]
        arguments = {
            "self": arguments["self"],
            "mat2": arguments["mat2"],
            "scale_a": [arguments["scale_a"]],
            "recipe_a": recipe,
            "swizzle_a": [1],
            "scale_b": [arguments["scale_b"]],
            "recipe_b": recipe,
            "swizzle_b": [1],
            "bias": arguments["bias"],
            "out_dtype": arguments["out_dtype"],
            "contraction_dim": [],
            "use_fast_accum": arguments["use_fast_accum"],
        }
    grid = found.rule.scale.grid(example(arguments["mat2"]).shape[1], found.k)
    _set_first_scale(arguments, "b", swizzle.unswizzled(insert, first_scale(arguments, "b"), *grid))
    return arguments | {name: [0, *arguments[name][1:]] for name in ("swizzle_a", "swizzle_b")}


def _set_first_scale(arguments: dict[str, Any], side: str, scale: Node) -> None:
    scales = arguments[f"scale_{side}"]
    arguments[f"scale_{side}"] = [scale, *scales[1:]] if isinstance(scales, list) else scale


def _erase_unused(trace: Trace) -> None:
    """Export's notes on a tensor's type keep nothing alive."""
    kept = set(trace.state.values())
    for node in reversed(list(trace.graph.nodes)):
        is_note = node.target is aten._assert_tensor_metadata.default
        if node.op == "call_function" and not node.users and node not in kept and (is_note or not node.is_impure()):
            trace.graph.erase_node(node)

"""The 32_4_4 swizzle of scales in an FX graph: seeing through it, and undoing it."""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from scaledmm.core import views
from scaledmm.formats.layouts import SWIZZLE_32_4_4
from scaledmm.importer.dialect import legacy_layouts
from scaledmm.importer.fusion.patterns import same_sequence
from scaledmm.importer.graphs.editing import V1, Inserter, aten, example, family, hint, named_arguments

SWIZZLED = "scaledmm_swizzled"  # in the meta of a call of the older op


def mark_swizzled_calls(graph: Graph) -> None:
    """Notes each call of the older op whose scales the graph swizzles, before that is folded or cut off from it."""
    for node in graph.find_nodes(op="call_function", target=V1):
        arguments = named_arguments(node)
        sides = ("scale_a", example(arguments["self"]).shape[0]), ("scale_b", example(arguments["mat2"]).shape[-1])
        if any(_is_swizzled(arguments[name], hint(rows)) for name, rows in sides):
            node.meta[SWIZZLED] = True


def _is_swizzled(scales: Node, rows: int | None) -> bool:
    count = hint(example(scales).numel())
    if not rows or not count or example(scales).itemsize != 1:
        return False
    return legacy_layouts.is_swizzle(list(_permutations(scales)), rows, count // SWIZZLE_32_4_4.padded(rows, 1)[0])


def _permutations(node: Node) -> Iterator[legacy_layouts.Permutation]:
    while (name := getattr(node.target, "_opname", "")) in legacy_layouts.KEEP_ORDER | views.PERMUTATIONS:
        if name in views.PERMUTATIONS:
            numbers = pytree.tree_leaves(list(named_arguments(node).values())[1:])
            yield legacy_layouts.permutation(name, tuple(_shape(node)), numbers)
        node = node.all_input_nodes[0]


def before_swizzle(scales: Node, rows: int, columns: int) -> Node | None:
    """The plain scales that `scales` is a swizzle of, if it is one. `rows` is the example's."""
    padded_rows, padded_columns = SWIZZLE_32_4_4.padded(rows, columns)
    tiles = [padded_rows // 128, padded_columns // 4]
    transposed = same_sequence(scales)[-1]
    if (transposed.target, transposed.args[1:]) != (aten.transpose.int, (1, 2)):
        return None
    permuted = same_sequence(transposed.all_input_nodes[0])[-1]
    if (permuted.target, permuted.args[1:]) != (aten.permute.default, ([0, 2, 1, 3],)):
        return None
    if (_shape(transposed)[1:], _shape(permuted)) != ([32, 4, 4], [*tiles, 128, 4]):
        return None
    padded = permuted.all_input_nodes[0]
    core = same_sequence(padded)[-1]
    if _shape(core) == [padded_rows, padded_columns] and (corner := _corner(core)) is not core:
        return corner if _shape(corner) == [rows, columns] else None
    return padded if (rows, columns) == (padded_rows, padded_columns) else None


def _corner(node: Node) -> Node:
    """The matrix that fills the first rows and columns of `node`. The rest is padding, which no matmul reads."""
    name = family(node)
    if name not in ("slice_scatter", "copy", "constant_pad_nd", "alias"):
        return node
    arguments = named_arguments(node)
    source = arguments.get("src", arguments["self"])
    if name == "slice_scatter":
        fills = arguments["start"] in (0, None) and arguments["step"] == 1
    elif name == "constant_pad_nd":
        fills = all(pad == 0 for pad in arguments["pad"][::2]) and all(map(_is_growth, arguments["pad"][1::2]))
    else:
        fills = _shape(source) == _shape(node)
    return _corner(source) if fills and example(source).dtype == example(node).dtype else node


def _is_growth(pad: Node | int) -> bool:
    return isinstance(pad, int) and pad >= 0


def _shape(node: Node) -> list[int | None]:
    return [hint(size) for size in example(node).shape]


def unswizzled(insert: Inserter, scales: Node, rows: int, columns: int) -> Node:
    padded_rows, padded_columns = SWIZZLE_32_4_4.padded(rows, columns)
    tiles = insert(aten.reshape.default, scales, [padded_rows // 128, padded_columns // 4, 32, 4, 4])
    padded = insert(aten.reshape.default, insert(aten.permute.default, tiles, [0, 3, 2, 1, 4]), [-1, padded_columns])
    return insert(aten.slice.Tensor, insert(aten.slice.Tensor, padded, 0, 0, rows), 1, 0, columns)

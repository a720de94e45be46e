"""Makes a graph from Dynamo look like an exported one: fixed weight shapes, sizes read off tensors, layer names."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any, cast

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from scaledmm.dynamo import magnitudes
from scaledmm.importer.fusion import swizzle
from scaledmm.importer.graphs.editing import aten, following_only, is_grouped_mm, is_scaled_mm, named_arguments

_ROOT = re.compile(r"^L\['\w+'\]\.?")
_A_SIDE, _B_SIDE = ("self",), ("mat2", "scale_b", "bias")
_FIRST_RESULTS: dict[Any, tuple[Any, dict[str, Any]]] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: (
        aten.scaled_dot_product_attention.default,
        {"enable_gqa": True},
    ),
    aten.native_layer_norm.default: (aten.layer_norm.default, {}),
}


def specialise(graph: Graph) -> None:
    for node in _matmuls(graph):
        _specialise(node)


def prepare(graph: Graph) -> None:
    magnitudes.shorten(graph)
    swizzle.mark_swizzled_calls(graph)
    for node in list(graph.nodes):
        _without_extra_results(node)
    for node in list(graph.nodes):
        _settle(node)
        _inline_scalar(node)
        stack = node.meta.get("nn_module_stack") or {}
        node.meta["nn_module_stack"] = {key: (_ROOT.sub("", path), kind) for key, (path, kind) in stack.items()}
    _read_sizes_off_tensors(graph)


def weights(graph: Graph, of_modules: Collection[int]) -> set[Node]:
    """The tensors that may stay the same between calls: those of modules, and whatever only makes a B."""
    inputs = graph.find_nodes(op="placeholder")
    found = {inputs[index] for index in of_modules if index < len(inputs)} | set(graph.find_nodes(op="get_attr"))
    found |= _inputs_behind(graph, _B_SIDE) - _inputs_behind(graph, _A_SIDE)
    written = [getattr(result, "mutated_input", None) for result in graph.output_node().meta.get("desc", ())]
    return of_fixed_size(node for node in found if node.meta.get("desc", node) not in written)


def of_fixed_size(nodes: Iterable[Node]) -> set[Node]:
    values = {node: node.meta.get("val") for node in nodes}
    return {node for node, value in values.items() if isinstance(value, Tensor) and isinstance(value.numel(), int)}


def input_index(node: Node) -> int | None:
    """Which of the inputs of Dynamo's graph a placeholder is, or lies inside."""
    source: Any = node.meta.get("desc")
    while hasattr(source, "base"):
        source = source.base
    return getattr(source, "idx", None)


def with_views(graph: Graph, roots: Iterable[Node]) -> set[Node]:
    """The roots, and their views. Anything else that is made from them is made anew on each call."""
    return following_only((node for node in graph.nodes if getattr(node.target, "is_view", False)), roots)


def _is_matmul(node: Node) -> bool:
    return is_scaled_mm(node) or is_grouped_mm(node)


def _matmuls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if _is_matmul(node)]


def _operands(matmul: Node, names: Iterable[str]) -> list[Node]:
    found: list[Node] = []
    map_arg([named_arguments(matmul).get(name) for name in names], found.append)
    return found


def _inputs_behind(graph: Graph, names: Iterable[str]) -> set[Node]:
    """The graph's inputs that reach these arguments of a matmul without passing through another."""
    reached = {operand for matmul in _matmuls(graph) for operand in _operands(matmul, names)}
    for node in reversed(graph.nodes):
        if node in reached and not _is_matmul(node):
            reached.update(node.all_input_nodes)
    return {node for node in reached if node.op == "placeholder"}


def _specialise(matmul: Node) -> None:
    """Kernels are built for one N and one K. Dynamo guards on them, and traces again for others."""
    a, b = (operand.meta["val"].shape for operand in _operands(matmul, ("self", "mat2")))
    sizes = [size for operand in _operands(matmul, _B_SIDE) for size in operand.meta["val"].shape] + [*a[1:]]
    if is_grouped_mm(matmul):
        # The size that the offsets cut stays dynamic.
        kept = {(2, 3): [*b, a[-1]], (3, 2): [*a, b[0]], (2, 2): [b[-1]]}.get((len(a), len(b)), [*b, a[0], a[-1]])
        sizes = kept + [size for offsets in _operands(matmul, ["offs"]) for size in offsets.meta["val"].shape]
    for size in sizes:
        if isinstance(size, SymInt) and size.node.shape_env is not None:
            for symbol in size.node.expr.free_symbols:
                size.node.shape_env.evaluate_expr(symbol)


def _settle(node: Node) -> None:
    """A symbolic size that has become a number is written as one."""
    if "val" not in node.meta:
        return
    node.meta.pop("tensor_meta", None)  # the importer would prefer its stale sizes
    value = node.meta["val"] = map_aggregate(node.meta["val"], _settled)
    if isinstance(value, int):
        for user in list(node.users):
            if user.op != "output":
                user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda item: value if item is node else item)


def _settled(value: Any) -> Any:
    if isinstance(value, SymInt):
        return int(value.node.expr) if value.node.expr.is_number else value
    if isinstance(value, torch._subclasses.FakeTensor) and value._has_symbolic_sizes_strides:
        sizes, strides = ([_settled(size) for size in each] for each in (value.shape, value.stride()))
        with value.fake_mode:
            return torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device)
    return value


def _without_extra_results(node: Node) -> None:
    """Autograd gives two ops more results, which only a backward pass reads. Their kernels give the first alone."""
    if node.target not in _FIRST_RESULTS or any(user.args[1] != 0 for user in node.users if user.users):
        return
    target, options = _FIRST_RESULTS[node.target]
    known = {argument.name for argument in target._schema.arguments}
    arguments = {name: value for name, value in named_arguments(node).items() if name in known} | options
    for user in list(node.users):
        user.replace_all_uses_with(node)
        node.graph.erase_node(user)
    node.target, node.args, node.kwargs, node.meta["val"] = target, (), arguments, node.meta["val"][0]


def _inline_scalar(node: Node) -> None:
    """Export leaves `where` its Python number, and torchao's quantisers are recognised in that form."""
    if node.target is aten.where.self:
        condition, if_true, if_false = cast("tuple[Node, ...]", node.args)
        number = if_true.args[0] if if_true.target is aten.scalar_tensor.default else None
        other = if_false.meta["val"]
        if isinstance(number, (int, float)) and if_true.meta["val"].dtype == other.dtype == torch.result_type(
            other, number
        ):
            node.target, node.args = aten.where.ScalarSelf, (condition, number, if_false)


def _read_sizes_off_tensors(graph: Graph) -> None:
    """Dynamo passes each dynamic size as an integer, and a compiled model takes only tensors."""
    inputs = {node: node.meta.get("val") for node in graph.find_nodes(op="placeholder")}
    tensors = [(node, value) for node, value in reversed(inputs.items()) if isinstance(value, Tensor)]
    holders = {str(size): (node, axis) for node, value in tensors for axis, size in enumerate(value.shape)}
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node, value in inputs.items():
            if isinstance(value, SymInt) and node.users and str(value) in holders:
                size = graph.call_function(aten.sym_size.int, holders[str(value)])
                size.meta["val"] = value
                node.replace_all_uses_with(size)

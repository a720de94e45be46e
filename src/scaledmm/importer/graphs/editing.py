"""Reading and adding the nodes of a trace's graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from scaledmm.ops import registry
from scaledmm.reference import eager

aten = torch.ops.aten
V1, V2 = eager.V1, eager.V2
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_PROVENANCE = ("stack_trace", "nn_module_stack")
_SPELLINGS = {
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
}


def family(node: Node) -> str:
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten":
        return ""
    name = node.target.overloadpacket.__name__
    return _SPELLINGS.get(name, name)


def has_kernels(node: Node) -> bool:
    return registry.of_target(node.target) is not None


def is_scaled_mm(node: Node) -> bool:
    return registry.of_target(node.target) is registry.MATMUL


def is_grouped_mm(node: Node) -> bool:
    """Whether it is one of PyTorch's grouped matmuls."""
    return registry.of_target(node.target) is registry.GROUPED_MATMUL and str(node.target).startswith("aten.")


def mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def following_only(nodes: Iterable[Node], roots: Iterable[Node]) -> set[Node]:
    """The roots, and those of `nodes` that follow from them through `nodes` alone."""
    found = set(roots)
    for node in nodes:
        if node.op != "placeholder" and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def outputs_of(graph: Graph) -> Sequence[Node]:
    outputs: Any = graph.output_node().args[0]
    return outputs


def example(node: Node) -> torch.Tensor:
    """The fake tensor that stands for a node's value."""
    return node.meta["val"]


def named_arguments(node: Node) -> dict[str, Any]:
    """Every argument of an op's schema, in order, with the defaults filled in."""
    assert isinstance(node.target, torch._ops.OpOverload)
    schema = node.target._schema.arguments
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | node.kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def hint(size: int | torch.SymInt) -> int | None:
    """A size in the example inputs. Unlike `int(size)`, this adds no guard."""
    known = size if isinstance(size, int) else size.node.hint
    return known if isinstance(known, int) else None


def replace_uses(old: Node, new: Any) -> None:
    """`new` is a node or a constant."""
    for user in list(old.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda node: new if node is old else node)


def replace_keeping_strides(old: Node, new: Node) -> None:
    """Later ops were traced with those of `old`."""
    new.meta["val"] = old.meta["val"]
    old.replace_all_uses_with(new)


class Inserter:
    """Adds nodes just before `anchor`, with its layer and source line."""

    def __init__(self, anchor: Node) -> None:
        self.anchor = anchor

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        values, named = map_arg((args, kwargs), lambda source: source.meta["val"])
        return self.traced(target, args, kwargs, target(*values, **named))

    def traced(self, target: Callable[..., Any], args: Any, kwargs: Any, value: Any) -> Node:
        """For a call whose fake value is known."""
        graph = self.anchor.graph
        with graph.inserting_before(self.anchor):
            node = graph.call_function(target, tuple(args), dict(kwargs))
        node.meta.update({key: self.anchor.meta[key] for key in _PROVENANCE if key in self.anchor.meta}, val=value)
        return node

    def size(self, tensor: Node, axis: int) -> Node | int:
        size = example(tensor).shape[axis]
        return size if isinstance(size, int) else self(aten.sym_size.int, tensor, axis)

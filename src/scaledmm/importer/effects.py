"""What a graph does beside computing its results: it may draw random numbers, write to views, and assert."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, Node

from scaledmm.errors import Diagnostic, UnsupportedProgramError, without_folder
from scaledmm.importer.editing import Inserter, aten, example, hint, named_arguments
from scaledmm.importer.origins import origin_of

_SWITCHES = ("train", "training", "p", "dropout", "dropout_p")  # at False or 0, an op draws nothing


def refuse_random(graph: Graph) -> None:
    """IREE would draw the same numbers on every call."""
    suggestion = "call .eval() on the module before exporting it, or pass the random numbers in as an input"
    for node in graph.nodes:
        if node.users and _is_random(node):
            cause = f"{node.target} draws random numbers, which a compiled model cannot do"
            raise UnsupportedProgramError(Diagnostic(origin_of(node), f"{cause}; {suggestion}"))


def _is_random(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    arguments = named_arguments(node)
    return not any(arguments.get(name) == 0 for name in _SWITCHES)


def refuse_writes_to_broadcasts(graph: Graph) -> None:
    """Before the graph is made functional. That would add up the changes to all the views of one element."""
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            viewed = node.args[0] if node.args else None
            while isinstance(viewed, Node) and not _is_broadcast(viewed):
                viewed = _aliased(viewed)
            if isinstance(viewed, Node):
                cause = f"{node.target} writes to an expanded tensor, whose elements share memory"
                raise UnsupportedProgramError(Diagnostic(origin_of(node), f"{cause}; call .clone() after .expand()"))


def _is_broadcast(node: Node) -> bool:
    value = node.meta.get("val")
    axes = zip(value.shape, value.stride(), strict=True) if isinstance(value, torch.Tensor) else ()
    return node.op != "placeholder" and any(hint(stride) == 0 and hint(size) not in (0, 1) for size, stride in axes)


def _aliased(node: Node) -> object:
    """The argument whose memory the result shares. `to`, `reshape` and `contiguous` copy where they must."""
    returns = getattr(getattr(node.target, "_schema", None), "returns", None)
    if node.target is not operator.getitem and not (returns and returns[0].alias_info):
        return None
    source: Any = node.args[0]
    if getattr(node.target, "_opname", "") in ("to", "reshape", "reshape_as", "flatten", "contiguous"):
        old, new = example(source), example(node)
        if old.dtype != new.dtype or (is_contiguous_or_false(new) and not is_contiguous_or_false(old)):
            return None
    return source


def keep_assertions(graph: Graph) -> None:
    """torch-mlir drops an assertion on a tensor, but keeps one on a number. Those on types matter only to tracing."""
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    for target in aten._assert_async.default, aten._assert_async.msg:
        for node in graph.find_nodes(op="call_function", target=target):
            insert, arguments = Inserter(node), named_arguments(node)
            holds = insert(aten._to_copy.default, insert(aten.ne.Scalar, arguments["self"], 0), dtype=torch.int64)
            holds = insert(aten.reshape.default, holds, [])
            with graph.inserting_before(node):
                number = graph.call_function(aten.Int.Tensor, (holds,))
            number.meta["val"] = 1
            message = str(Diagnostic(origin_of(node), arguments.get("assert_msg", "an assertion failed")))
            node.target, node.args, node.kwargs = aten._assert_scalar.default, (number, without_folder(message)), {}

"""What a graph does beside computing its results: it may draw random numbers, and assert."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from scaledmm.errors import Diagnostic, UnsupportedProgramError, without_folder
from scaledmm.importer.graphs.editing import Inserter, aten, named_arguments
from scaledmm.importer.graphs.origins import origin_of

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

"""The values inside a program that are compared with eager, and a copy of the program that returns them.

Eager continues from each of these, so the operations between two probes have identical inputs on both sides.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from scaledmm.comparison.expectation import Reference
from scaledmm.comparison.references import reference_of
from scaledmm.core import views
from scaledmm.formats.rules import RULES
from scaledmm.importer import rewriting
from scaledmm.importer.exporting import signatures
from scaledmm.importer.graphs.editing import following_only, outputs_of
from scaledmm.importer.graphs.trace import Trace
from scaledmm.ir import dialect
from scaledmm.ops import registry
from scaledmm.reference import floats

_QUANTISE = f"{dialect.QUANTISE}.default"
# These have one right answer. Adding is not among them, because a compiler may fuse it with a product.
_EXACT = views.SAME_ORDER.union(
    """_to_copy abs amax amin cat clamp clamp_max clamp_min constant_pad_nd copy div embedding full
    full_like gather index index_copy index_put index_select masked_fill maximum minimum mul neg ones patches relu
    repeat select_scatter slice_scatter stack where zeros zeros_like""".split()  # noqa: SIM905
)
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")  # any answer is right


@dataclass(frozen=True)
class Probes:
    """By the names of their nodes, in the program's order."""

    names: Sequence[str]
    references: Mapping[str, tuple[registry.Op, Reference]]  # of the ops with kernels
    # Whether some matmul's low-precision operand follows from a result that may be rounded either way.
    requantises: bool


def choose(trace: Trace) -> Probes:
    """Each op with kernels, what it takes, and each operation whose rounding may differ from eager's.

    Nothing inside a known quantiser is probed, fused or not: it must give eager's bytes from the same input.
    """
    assert trace.exported is not None
    nodes, known = live(trace.graph), {node.name for node in trace.exported.graph.nodes}
    placeholders = trace.graph.find_nodes(op="placeholder")
    constant = following_only(nodes, trace.constants.keys() - trace.state.keys())
    references = {node.name: found for node in nodes if (found := reference_of(node, constant))}
    kernels = [node for node in nodes if node.name in references]
    fused = trace.copy()
    rewriting.run(rewriting.FUSION, fused, of_b=True)
    outside = live(fused.graph)
    inexact = {node.name for node in outside if _is_inexact(node)} | references.keys()
    takers = [*kernels, *(node for node in outside if str(node.target) == _QUANTISE)]
    chosen = inexact | {source.name for node in takers for source in _sources(node, known)}
    probed = [node for node in nodes if node.name in chosen & known and (node in kernels or node not in constant)]
    exact = following_only([node for node in nodes if node.name not in inexact], constant | set(placeholders))
    operands: list[Any] = [node.args[0] for node in kernels]
    requantises = any(a not in exact and a.meta["val"].dtype not in floats.HIGH_PRECISION for a in operands)
    requantises |= any(
        node.args[0] not in exact and any(a in RULES for a in node.args if type(a) is str) for node in kernels
    )
    return Probes([node.name for node in probed], references, requantises)


def output_names(trace: Trace) -> list[str]:
    return [node.name for node in outputs_of(trace.graph)]


def returning(trace: Trace, names: Sequence[str]) -> Trace:
    """A copy whose outputs are followed by these nodes."""
    probed = trace.copy()
    nodes = {node.name: node for node in probed.graph.nodes}
    probed.graph.output_node().args = ((*outputs_of(probed.graph), *(nodes[name] for name in names)),)
    specs = [signatures.tensor_spec(f"probe_{name}", nodes[name].meta["val"]) for name in names]
    probed.signature = trace.signature.with_outputs(specs)
    return probed


def live(graph: Graph) -> list[Node]:
    live = {graph.output_node()}
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live and node.op != "output"]


def _sources(node: Node, known: Set[str]) -> Iterator[Node]:
    """The computed tensors that `node` takes, from before any views and fused quantisation."""
    for source in node.all_input_nodes:
        op = _operation(source)
        if source.name not in known or getattr(op, "is_view", False) or str(op) == _QUANTISE:
            yield from _sources(source, known)
        elif source.op == "call_function" and isinstance(source.meta.get("val"), torch.Tensor):
            yield source


def _operation(node: Node) -> Any:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return source.target


def _is_inexact(node: Node) -> bool:
    op, value = _operation(node), node.meta.get("val")
    if node.op != "call_function" or getattr(value, "dtype", None) not in (*floats.HIGH_PRECISION, torch.float64):
        return False
    name = getattr(op, "_opname", "")
    return not (getattr(op, "is_view", False) or name in _EXACT or name in _UNINITIALISED or str(op) == _QUANTISE)

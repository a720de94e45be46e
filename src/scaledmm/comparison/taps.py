"""The values inside a program that are compared with eager, and a copy of the program that returns them.

Eager continues from each of these, so the operations between two taps have identical inputs on both sides.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from scaledmm.comparison.matmuls import is_matmul
from scaledmm.importer import fusion, signatures
from scaledmm.importer.trace import Trace
from scaledmm.ir import dialect
from scaledmm.reference import floats

_QUANTISE = f"{dialect.QUANTISE}.default"
# These have one right answer. Adding is not among them, because a compiler may fuse it with a product.
_EXACT = frozenset(
    """_to_copy _unsafe_view abs amax amin cat clamp clamp_max clamp_min clone constant_pad_nd copy div embedding full
    full_like gather index index_copy index_put index_select masked_fill maximum minimum mul neg ones relu repeat
    select_scatter slice_scatter stack where zeros zeros_like""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Taps:
    """By the names of their nodes, in the program's order."""

    names: Sequence[str]
    matmuls: Set[str]
    requantises: bool  # whether some matmul's narrow operand follows from a result that may be rounded either way


def choose(trace: Trace) -> Taps:
    """Each matmul, what it takes, and each operation whose rounding may differ from eager's.

    Nothing inside a known quantiser is tapped, fused or not: it must give eager's bytes from the same wide input.
    """
    assert trace.exported is not None
    nodes, known = _live(trace.graph), {node.name for node in trace.exported.graph.nodes}
    placeholders = trace.graph.find_nodes(op="placeholder")
    constant = _following_only(nodes, trace.constants.keys() - trace.state.keys())
    matmuls = [node for node in nodes if is_matmul(node, constant)]
    fused = trace.copy()
    fusion.fuse_quantisers(fused)
    outside = _live(fused.graph)
    inexact = {node.name for node in outside if _is_inexact(node)} | {node.name for node in matmuls}
    takers = [*matmuls, *(node for node in outside if str(node.target) == _QUANTISE)]
    chosen = inexact | {source.name for node in takers for source in _sources(node, known)}
    tapped = [node for node in nodes if node.name in chosen & known and (node in matmuls or node not in constant)]
    exact = _following_only([node for node in nodes if node.name not in inexact], constant | set(placeholders))
    operands: list[Any] = [node.args[0] for node in matmuls]
    requantises = any(a not in exact and a.meta["val"].dtype not in floats.WIDE for a in operands)
    return Taps([node.name for node in tapped], {node.name for node in matmuls}, requantises)


def output_names(trace: Trace) -> list[str]:
    return [node.name for node in _outputs(trace.graph)]


def returning(trace: Trace, names: Sequence[str]) -> Trace:
    """A copy whose outputs are followed by these nodes."""
    tapped = trace.copy()
    nodes = {node.name: node for node in tapped.graph.nodes}
    tapped.graph.output_node().args = ((*_outputs(tapped.graph), *(nodes[name] for name in names)),)
    specs = [signatures.tensor_spec(f"tap_{name}", nodes[name].meta["val"]) for name in names]
    tapped.signature = trace.signature.with_outputs(specs)
    return tapped


def _outputs(graph: Graph) -> Sequence[Node]:
    outputs: Any = graph.output_node().args[0]
    return outputs


def _live(graph: Graph) -> list[Node]:
    live = {graph.output_node()}
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live and node.op != "output"]


def _following_only(nodes: Sequence[Node], roots: Set[Node]) -> set[Node]:
    """Those of `nodes` that follow from the roots through `nodes` alone."""
    found = set(roots)
    for node in nodes:
        if node.op != "placeholder" and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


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
    if node.op != "call_function" or getattr(value, "dtype", None) not in (*floats.WIDE, torch.float64):
        return False
    name = getattr(op, "_opname", "")
    return not (getattr(op, "is_view", False) or name in _EXACT or str(op) == _QUANTISE)

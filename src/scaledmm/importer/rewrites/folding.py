"""Computes at compile time, with eager PyTorch, what depends on constants alone.

A kernel can repack a weight only if it reaches the matmul as a constant, whatever views, pads and swizzles the
program applies to it. Elsewhere a fold must not widen a weight: packed weights stay packed.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from scaledmm.errors import Diagnostic, Error, Origin, UnsupportedProgramError
from scaledmm.importer.graphs.editing import has_kernels
from scaledmm.importer.graphs.origins import origin_of
from scaledmm.importer.graphs.trace import Constant, Trace


@dataclass(frozen=True, eq=False)
class _Deferred:
    """A value that is computed when it is loaded. Its arguments may be deferred too."""

    name: str
    identity: str  # as a `Constant`'s
    origin: Origin
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    source_bytes: int  # the size of the largest weight that it is made from
    sources: Sequence[_Deferred] = ()  # the arguments that are deferred

    def __call__(self) -> torch.Tensor:
        done: dict[_Deferred, Any] = {}
        pending = [self]  # not recursion: a loop in the program makes a chain of any length
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            while pending:
                if missing := [source for source in pending[-1].sources if source not in done]:
                    pending += missing
                elif (ready := pending.pop()) not in done:
                    done[ready] = ready._compute(done)
        return done[self]

    def _compute(self, done: dict[_Deferred, Any]) -> Any:
        args, kwargs = map_aggregate(
            (self.args, self.kwargs), lambda item: done[item] if isinstance(item, _Deferred) else item
        )
        try:
            return self.function(*args, **kwargs)
        except Error:
            raise
        except Exception as error:
            message = f"PyTorch cannot compute {self.function} on a constant: {error}"
            raise UnsupportedProgramError(Diagnostic(self.origin, message)) from error


def fold_constants(trace: Trace) -> None:
    deferred = constant_values(trace)
    first = next(iter(trace.graph.nodes))
    kept = set(trace.state.values())
    for node in reversed(list(trace.graph.nodes)):
        if node not in deferred or node.op == "placeholder" or node in kept:
            continue
        if node.users and _is_worth_folding(node, deferred[node]):
            with trace.graph.inserting_before(first):
                folded = trace.graph.placeholder(f"folded_{node.name}")
            folded.meta.update({key: node.meta[key] for key in ("val", "tensor_meta") if key in node.meta})
            trace.constants[folded] = Constant(deferred[node].name, deferred[node], deferred[node].identity)
            node.replace_all_uses_with(folded)
        if not node.users:
            trace.graph.erase_node(node)


def constant_values(trace: Trace) -> dict[Node, _Deferred]:
    """For each node that depends on constants alone, a function that computes it. Equal computations share one name."""
    deferred = {
        node: _Deferred(constant.name, constant.identity, Origin(), constant.load, (), {}, _bytes(node))
        for node, constant in trace.constants.items()
        if node not in trace.state
    }
    known: dict[str, _Deferred] = {}
    for node in trace.graph.nodes:
        if not (_is_foldable(node) and all(source in deferred for source in node.all_input_nodes)):
            continue
        given = map_arg((node.args, node.kwargs), lambda source: [deferred[source].identity])
        key = hashlib.sha256(repr((str(node.target), given)).encode()).hexdigest()
        if key not in known:
            sources = [deferred[source] for source in node.all_input_nodes]
            largest = max(sources, key=lambda source: source.source_bytes, default=None)
            # Later passes name their own weights, such as `w/t`. The prefix keeps a node called `t` apart from those.
            name = f"{largest.name.partition('/')[0] if largest else ''}/folded.{node.name}"
            args, kwargs = map_arg((node.args, node.kwargs), cast(Any, deferred).__getitem__)
            size = largest.source_bytes if largest else 0
            known[key] = _Deferred(name, key, origin_of(node), node.target, args, kwargs, size, sources)
        deferred[node] = known[key]
    return deferred


def _is_foldable(node: Node) -> bool:
    target, value = node.target, node.meta.get("val")
    if target is operator.getitem:
        return True
    if not isinstance(target, torch._ops.OpOverload) or has_kernels(node) or target.namespace == "scaledmm":
        return False
    results = value if isinstance(value, (list, tuple)) else [value]
    static = all(isinstance(item, torch.Tensor) and isinstance(item.numel(), int) for item in results)
    return static and not node.is_impure() and torch.Tag.nondeterministic_seeded not in target.tags


def _is_worth_folding(node: Node, value: _Deferred) -> bool:
    if not isinstance(node.meta["val"], torch.Tensor):
        return False
    return any(has_kernels(user) for user in node.users) or 0 < _bytes(node) <= value.source_bytes


def _bytes(node: Node) -> int:
    value = node.meta["val"]
    return int(value.numel() * value.element_size())

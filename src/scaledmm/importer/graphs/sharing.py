"""Finds the weights and the state that the functions of one program have in common."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection

import torch
from torch.fx import Node

from scaledmm.errors import UnsupportedProgramError
from scaledmm.importer.graphs.editing import named_arguments
from scaledmm.importer.graphs.trace import Constant, Trace
from scaledmm.ops.cached import CACHES


def caches(trace: Trace) -> set[Node]:
    """The constants that cached operators write to, which their schemas do not declare."""
    calls = [(node, CACHES.get(str(node.target).removesuffix(".default"), ())) for node in trace.graph.nodes]
    return {named_arguments(node)[name] for node, names in calls for name in names} & trace.constants.keys()


def share_state(traces: Collection[Trace]) -> None:
    """A tensor that any function changes becomes state in all, so that none takes it for a constant."""
    changed = [[trace.constants[node] for node in (*trace.state, *caches(trace))] for trace in traces]
    identities = {constant.identity for constants in changed for constant in constants}
    for (written, _), (_, other) in itertools.permutations(zip(changed, traces, strict=True), 2):
        for state, constant in itertools.product(written, other.constants.values()):
            _refuse_overlap(state, constant)
    for trace in traces:
        shared = [node for node, constant in trace.constants.items() if constant.identity in identities]
        trace.state |= {node: node for node in shared if node not in trace.state}


def _refuse_overlap(state: Constant, other: Constant) -> None:
    start, stop = max(state.memory.start, other.memory.start), min(state.memory.stop, other.memory.stop)
    if start < stop and state.identity != other.identity:
        raise UnsupportedProgramError(
            f"one function changes {state.name!r}, which shares memory with another function's {other.name!r}; "
            "let both hold the same buffer, and take the view in the call"
        )


def name_apart(trace: Trace, function: str, names: dict[str, str]) -> None:
    """Gives each tensor one name in the whole program, and each name one tensor. `names` has them by identity."""
    taken = set(names.values())
    for node, constant in trace.constants.items():
        name = constant.name
        while constant.identity not in names and name in taken:
            name = f"{function}:{name}"
        taken.add(names.setdefault(constant.identity, name))
        trace.constants[node] = dataclasses.replace(constant, name=names[constant.identity])


def constant_of(name: str, tensor: torch.Tensor) -> Constant:
    """Tensors are the same if they view the same memory alike."""
    view = tensor.detach()
    if type(view) is not torch.Tensor or not (start := view.data_ptr()):
        return Constant(name, tensor.detach)
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    memory = range(start, start + (last + 1) * view.itemsize)
    return Constant(name, tensor.detach, repr((start, view.dtype, view.shape, view.stride())), memory)

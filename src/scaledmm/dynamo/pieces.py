"""Turns a partition into a function: PyTorch's stages as they are, and a compiled piece for each of IREE's."""

from __future__ import annotations

import logging
import operator
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.driver import digests
from scaledmm.dynamo import devices, modules
from scaledmm.dynamo.partition import Partition
from scaledmm.dynamo.snapshots import Snapshot, Watch, memory_of
from scaledmm.errors import CompilerError, InputError, UnsupportedProgramError
from scaledmm.importer.graphs.editing import has_kernels, hint, outputs_of
from scaledmm.runtime import workers
from scaledmm.runtime.boundary import TORCH

_log = logging.getLogger("scaledmm")
_COMPILING = threading.RLock()  # the graphs' fake tensors are shared, and are not safe across threads
_Function = Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Settings:
    options: Options
    threads: int

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Settings:
        chosen: dict[str, Any] = {"target": "cpu", "kernels": "tuned", "v1_scales": None, "threads": None}
        if unknown := given.keys() - chosen.keys():
            raise InputError(f"unknown option {unknown.pop()!r}; the scaledmm back end takes {', '.join(chosen)}")
        target, kernels, v1_scales, threads = (chosen | dict(given)).values()
        threads = torch.get_num_threads() if threads is None else threads
        return cls(Options(targets.resolve(target), kernels, v1_scales), workers.count(threads))


def divided(partition: Partition, settings: Settings) -> _Function:
    """A function with the arguments and results of the partition's graph."""
    graph, values = Graph(), dict[Node, Node]()

    def value(node: Node) -> Node:
        if node not in values:
            values[node] = graph.node_copy(node, value)
        return values[node]

    stages = partition.stages()
    for node in partition.module.graph.find_nodes(op="placeholder"):
        value(node)
    for compiled, members in stages:
        if compiled:
            piece, inputs, outputs = _cut(partition, members, settings)
            results = graph.call_function(piece.run, tuple(map(value, inputs)))
            values |= {node: graph.call_function(operator.getitem, (results, i)) for i, node in enumerate(outputs)}
        else:
            for node in members:
                value(node)
    graph.output(map_arg(partition.module.graph.output_node().args[0], value))
    _log_division(partition, sum(compiled for compiled, _ in stages))
    return GraphModule(partition.module, graph).forward


def _cut(partition: Partition, members: Sequence[Node], settings: Settings) -> tuple[Piece, list[Node], list[Node]]:
    """The piece of one stage, and the nodes that it takes and gives."""
    nodes, own, needed = partition.module.graph.nodes, set(members), partition.needed_by(members)
    inside = own | (needed & partition.floating)
    needed_outside = partition.needed_by(node for node in nodes if node not in own and node not in partition.floating)
    inputs = [node for node in nodes if node in needed and node not in inside]
    outputs = [node for node in members if node in needed_outside]
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta["val"] = node.meta["val"]
    for node in nodes:
        if node in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    weights = [copies[node] for node in inputs if node in partition.weights]
    return Piece(GraphModule({}, graph), weights, settings, partition.matmuls_only), inputs, outputs


def _log_division(partition: Partition, pieces: int) -> None:
    _log.info("torch.compile: IREE runs %d piece(s) of this graph", pieces)
    for (name, reason), count in Counter((_name(node), why) for node, why in partition.obstacles.items()).items():
        _log.info("torch.compile: %s (%d) stays in PyTorch: %s", name, count, reason)


def _name(node: Node) -> str:
    return str(
        node.target if isinstance(node.target, torch._ops.OpOverload) else getattr(node.target, "__name__", node)
    )


class Piece:
    """A graph of tensors in and tensors out. It is compiled when first called, as only then are its weights known."""

    def __init__(self, module: GraphModule, weights: Sequence[Node], settings: Settings, matmuls_only: bool) -> None:
        self._module, self._weights, self._settings = module, weights, settings
        self._inputs = module.graph.find_nodes(op="placeholder")
        # A weight on a GPU is read where it lies. Checking a copy would cost more than the copy saves.
        self._watches = [(self._inputs.index(node), Watch(self._drop)) for node in weights if node.meta["val"].is_cpu]
        self._functions: dict[tuple[Snapshot | None, ...], _Function] = {}
        operations = [node for node in module.graph.nodes if node.op == "call_function"]
        self._divisible = not matmuls_only and any(not has_kernels(node) for node in operations)
        self._divided: _Function | None = None

    def run(self, *tensors: Tensor) -> Sequence[Tensor]:
        if self._divided:
            return self._divided(*tensors)
        found = digests.of_buffers([memory_of(tensors[index]) for index, _ in self._watches], self._settings.threads)
        watched = zip(self._watches, found, strict=True)
        snapshots = tuple([watch.look(tensors[index], digest) for (index, watch), digest in watched])
        return (self._functions.get(snapshots) or self._function(snapshots, tensors))(*tensors)

    def _function(self, snapshots: tuple[Snapshot | None, ...], tensors: Sequence[Tensor]) -> _Function:
        fixed = {index for (index, _), snapshot in zip(self._watches, snapshots, strict=True) if snapshot}
        with _COMPILING:
            try:
                if snapshots not in self._functions:
                    self._functions[snapshots] = self._compile({index: tensors[index] for index in fixed})
                return self._functions[snapshots]
            except (UnsupportedProgramError, CompilerError) as error:
                if not self._divisible:
                    raise
                _log.warning("torch.compile: the ops around the matmuls stay in PyTorch, because %s", error)
                self._divided = divided(Partition(self._module, set(self._weights), matmuls_only=True), self._settings)
                return self._divided

    def _compile(self, fixed: Mapping[int, Tensor]) -> _Function:
        graph, passed = self._module.graph, [index for index in range(len(self._inputs)) if index not in fixed]
        if unpacked := len(self._watches) - len(fixed):
            _log.info("torch.compile: passing %d weight(s) as arguments: they keep changing", unpacked)
        constants = {self._inputs[index]: tensor for index, tensor in fixed.items()}
        outputs = outputs_of(graph)
        device, options = outputs[0].meta["val"].device, self._settings.options
        options = replace(options, target=devices.target_for(device, options.target))
        call = modules.compile_graph(graph, constants, options, self._settings.threads, device.index).call
        follows_inputs = any(self._inputs[index].meta["val"].device == device for index in passed)
        orders = {index: order for index, node in enumerate(outputs) if (order := _unusual_order(node.meta["val"]))}

        def function(*tensors: Tensor) -> list[Tensor]:
            results, _ = call([tensors[index] for index in passed], TORCH)
            for index, order in orders.items():
                result = results[index]
                results[index] = torch.empty_permuted(result.shape, order, dtype=result.dtype, device=device).copy_(
                    result
                )
            return results if follows_inputs else [result.to(device) for result in results]

        return function

    def _drop(self, stale: Snapshot) -> None:
        for snapshots in list(self._functions):
            if stale in snapshots:
                self._functions.pop(snapshots, None)


def _unusual_order(example: Tensor) -> list[int] | None:
    """The axes from outermost to innermost, unless they are row-major. Later views need eager's strides."""
    order = sorted(range(example.dim()), key=lambda axis: -(hint(example.stride()[axis]) or 0))
    varying = [axis for axis in order if hint(example.shape[axis]) != 1]
    return None if varying == sorted(varying) else order

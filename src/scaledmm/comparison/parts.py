"""The time of everything but the matmuls: each run of a layer's ops is compiled and timed alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from scaledmm.comparison import probes
from scaledmm.comparison.lockstep import Lockstep
from scaledmm.core import views
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.importer.exporting import export
from scaledmm.importer.graphs.editing import aten, family
from scaledmm.importer.graphs.origins import origin_of
from scaledmm.importer.graphs.trace import Trace
from scaledmm.importer.rewrites.folding import constant_values
from scaledmm.ops import registry
from scaledmm.runtime.stopwatch import median_seconds

_FREE = views.SAME_ORDER | views.PERMUTATIONS | {"expand", "slice", "select", "sym_size", "_assert_tensor_metadata", ""}
_KINDS = {"layer_norm": "norm", "rms_norm": "norm", "rsqrt": "norm", "softmax": "softmax", "_softmax": "softmax"}
_KINDS |= dict.fromkeys(("gelu", "silu", "relu", "tanh", "sigmoid"), "activation")
_KINDS |= dict.fromkeys(("bmm", "matmul"), "batched matmul") | {"embedding": "embedding"}


@dataclass(frozen=True)
class PartTime:
    layer: str
    kind: str
    seconds: float
    eager_seconds: float


def part_times(trace: Trace, inputs: Sequence[Tensor], options: Options, threads: int) -> list[PartTime]:
    """In program order. Equal parts are timed once."""
    parts, values = list(_parts(trace)), dict[str, Any]()
    wanted = {source.name for _, nodes in parts for source in _sources(nodes)}

    class Keeping(Lockstep):
        def run_node(self, n: Node) -> Any:
            result = super().run_node(n)
            if n.name in wanted:
                values[n.name] = result
            return result

    Keeping(trace, options.eager_v1_scales).outputs(inputs)
    times, found = dict[str, tuple[float, float]](), []
    for kind, nodes in parts:
        module, tensors = _cut_out(nodes, values)
        if (key := module.code + repr([(x.shape, x.dtype) for x in tensors])) not in times:
            executable = pipeline.compile_executable(export.export(module, tensors, None, None), options, threads)
            times[key] = median_seconds(partial(executable.run, tensors)), median_seconds(partial(module, *tensors))
        found.append(PartTime(origin_of(nodes[0]).layer, kind, *times[key]))
    return found


def _parts(trace: Trace) -> Iterator[tuple[str, list[Node]]]:
    """Each with its kind. Fusion's own nodes are not among them, and nor is what it has moved into a matmul."""
    assert trace.exported is not None
    ops = {name: op for name, (op, _) in probes.choose(trace).references.items()}
    exported, constant = {node.name for node in trace.exported.graph.nodes}, constant_values(trace)

    def place(node: Node) -> tuple[str, str] | None:
        op = ops.get(node.name) or registry.of_target(node.target)
        if node.name not in exported or node in constant or node.op != "call_function" or (op and op.torch_ops):
            return None
        if getattr(node.target, "namespace", "") == "scaledmm" or not exported.issuperset(
            x.name for x in node.all_input_nodes
        ):
            return None
        return origin_of(node).layer, op.name if op else ""

    for where, run in itertools.groupby(probes.live(trace.graph), place):
        nodes = list(run)
        names = [family(node) for node in nodes if family(node) not in _FREE]
        if where and names and any(isinstance(node.meta.get("val"), Tensor) for node in nodes):
            yield where[1] or next((_KINDS[name] for name in names if name in _KINDS), "other"), nodes


def _sources(nodes: Sequence[Node]) -> list[Node]:
    return list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in nodes))


def _cut_out(nodes: Sequence[Node], values: dict[str, Any]) -> tuple[GraphModule, list[Tensor]]:
    """A module of these nodes for the sizes of this call, with its inputs."""
    graph, tensors, copies = Graph(), list[Tensor](), dict[Node, Any]()
    for source in _sources(nodes):
        copies[source] = value = values[source.name]
        if isinstance(value, Tensor):
            copies[source] = graph.placeholder(f"input_{len(tensors)}")
            copyable = value.detach().view(torch.uint8 if value.itemsize == 1 else value.dtype)  # unlike strided FP4
            tensors.append(copyable.clone(memory_format=torch.contiguous_format).view(value.dtype))
    for index, node in enumerate(nodes):
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        # Eager may have viewed a tensor of other strides than these inputs have.
        target = aten.reshape.default if node.target is aten.view.default else node.target
        copies[node] = graph.create_node("call_function", target, args, kwargs, name=f"value_{index}")
    used = [node for node in nodes if isinstance(node.meta.get("val"), Tensor) and not set(nodes) >= node.users.keys()]
    graph.output(tuple(copies[node] for node in used))
    return GraphModule({}, graph), tensors

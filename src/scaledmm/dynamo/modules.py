"""Compiles a piece of a graph."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor
from torch.fx import Graph, Node

from scaledmm.core.options import Options
from scaledmm.core.progress import compile_stage
from scaledmm.core.signature import Signature, TensorSpec
from scaledmm.driver import pipeline
from scaledmm.dynamo import devices
from scaledmm.importer import rewriting
from scaledmm.importer.exporting import signatures
from scaledmm.importer.graphs.editing import outputs_of
from scaledmm.importer.graphs.trace import Constant, Trace, copy_graph
from scaledmm.runtime.artifact import folder
from scaledmm.runtime.executable import Executable


@compile_stage("lowering")
def compile_graph(
    graph: Graph, constants: Mapping[Node, Tensor], options: Options, threads: int, gpu: int | None
) -> Executable:
    """The model takes the placeholders that are not among `constants`."""
    program = pipeline.read(_trace(graph, constants, options), options)
    with tempfile.TemporaryDirectory(prefix="scaledmm-") as scratch:
        pipeline.build(program, options, Path(scratch))
        return Executable(folder.read(Path(scratch)), threads, device=gpu)  # mapped, so it outlives its files


def _trace(source: Graph, constants: Mapping[Node, Tensor], options: Options) -> Trace:
    graph, copies = copy_graph(source)
    devices.move_to_cpu(graph)
    inputs = [node for node in source.find_nodes(op="placeholder") if node not in constants]
    signature = Signature.flat([_spec(node) for node in inputs], [_spec(node) for node in outputs_of(source)])
    others = [copy for node, copy in copies.items() if node not in inputs]
    for index, copy in enumerate(others):
        copy.name = f"value_{index}"  # weights are named after their nodes, and equal layers must give equal IR
    named = {copies[node]: Constant(copies[node].name, tensor.detach) for node, tensor in constants.items()}
    trace = Trace(None, graph, named, {}, signature)
    if options.kernels == "tuned":
        rewriting.run(rewriting.FUSION, trace, of_b=options.quantises_b)
    return trace


def _spec(node: Node) -> TensorSpec:
    """Dynamo's guards hold the relations between dynamic sizes."""
    spec = signatures.tensor_spec(node.name, node.meta["val"])
    return TensorSpec(spec.name, spec.dtype, tuple(size if isinstance(size, int) else None for size in spec.shape))

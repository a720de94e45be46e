"""Runs a program in eager PyTorch, and at each probe compares with the compiled value and continues from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.fx import Graph, Node

from scaledmm.comparison import ties, tolerances
from scaledmm.comparison.expectation import Reference
from scaledmm.comparison.report import Row
from scaledmm.errors import Diagnostic, Error, InputError
from scaledmm.importer.graphs.origins import origin_of
from scaledmm.importer.graphs.trace import Trace
from scaledmm.kernels.selection import IREES_OWN
from scaledmm.ops.registry import MATMUL, QUANTISED_CONVOLUTION, Op
from scaledmm.reference.emulation import emulate


@dataclass(frozen=True)
class Compiled:
    """What a run of the compiled model gave."""

    values: Mapping[str, Tensor]  # by the name of the node
    references: Mapping[str, tuple[Op, Reference]]
    calls: Sequence[Mapping[str, Any]]  # the manifest's row for each op that got a kernel


class Lockstep(torch.fx.Interpreter):
    """With no compiled values, this is a plain eager run. `graph` is a copy of the trace's, to run instead."""

    def __init__(
        self, trace: Trace, v1_scales: str, compiled: Compiled | None = None, graph: Graph | None = None
    ) -> None:
        assert trace.exported is not None
        super().__init__(trace.exported.graph_module, graph=graph)
        self.extra_traceback = False
        self.rows: list[Row] = []
        self._exported, self._v1_scales = trace.exported, v1_scales
        self._constants = {node.name: constant for node, constant in trace.constants.items()}
        self._compiled = compiled or Compiled({}, {}, ())
        self._calls_left = list(self._compiled.calls)

    def outputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad(), emulate(v1_scales=self._v1_scales):
            results = self.run(*self._arguments(inputs), enable_io_processing=False)
        if self.graph is not self._exported.graph:  # a trace returns only these
            return list(results)
        pairs = zip(self._exported.graph_signature.output_specs, results, strict=True)
        return [y for spec, y in pairs if spec.kind is OutputKind.USER_OUTPUT and isinstance(spec.arg, TensorArgument)]

    def run_node(self, n: Node) -> Any:
        try:
            if n.name not in self._compiled.values:
                return super().run_node(n)
            got = self._compiled.values[n.name]
            return self._with_kernel(n, got) if n.name in self._compiled.references else self._other(n, got)
        except Error:
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            message = f"eager PyTorch fails in {n.target} on these inputs: {str(error).partition(chr(10))[0]}"
            raise InputError(str(Diagnostic(origin_of(n), message))) from error

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_function(ties.STABLE.get(target, target), args, kwargs)

    def _with_kernel(self, node: Node, got: Tensor) -> Tensor:
        (op, reference), layer = self._compiled.references[node.name], origin_of(node).layer
        expected = reference(node, *self.fetch_args_kwargs_from_env(node), self._v1_scales)
        call, shape = self._next_call(op, layer, expected.sizes), tuple(expected.sizes.values() or got.shape)
        error = worst(expected.errors(got, call["sum_error"]))
        self.rows.append(
            Row(call["op"], layer, call.get("recipe", op.name), shape, error, call["kernel"], expected.source)
        )
        return got if expected.like is None else _laid_out(got, expected.like)

    def _next_call(self, op: Op, layer: str, sizes: Mapping[str, int]) -> Mapping[str, Any]:
        """The first row left in the manifest that fits."""
        names = (op.name, QUANTISED_CONVOLUTION.name) if op is MATMUL else (op.name,)
        for call in self._calls_left:
            if call["op"] in names and call["layer"] == layer and all(call.get(n) in (None, sizes[n]) for n in sizes):
                self._calls_left.remove(call)
                return call
        recipe = "unquantised" if op is MATMUL else op.name
        return {"op": op.name, "recipe": recipe, "kernel": IREES_OWN, "sum_error": 0.0}

    def _other(self, node: Node, got: Tensor) -> Tensor:
        eager = super().run_node(node)
        error = worst(tolerances.elementwise(got, eager))
        self.rows.append(Row("operation", origin_of(node).layer, f"up to {node.name}", tuple(eager.shape), error))
        return _laid_out(got, eager)

    def _arguments(self, inputs: Sequence[Tensor]) -> list[Any]:
        stored: dict[Any, Any] = {**self._exported.state_dict, **self._exported.constants}
        given, arguments = iter(inputs), list[Any]()
        for spec in self._exported.graph_signature.input_specs:
            if spec.kind is InputKind.USER_INPUT:
                arguments.append(spec.arg.value if isinstance(spec.arg, ConstantArgument) else next(given))
            else:
                constant = self._constants.get(spec.arg.name)
                arguments.append((constant.load() if constant else stored[spec.target]).cpu())
        return arguments


def _laid_out(got: Tensor, eager: Tensor) -> Tensor:
    """Later views need eager's strides."""
    if got.shape != eager.shape:
        return eager
    return got if eager.is_contiguous() else torch.empty_like(eager).copy_(got)


def worst(errors: Tensor) -> float:
    return float(errors.max()) if errors.numel() else 0.0

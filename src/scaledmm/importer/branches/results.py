"""Whether a trace gives the original's own results at some sizes, on the example's values and on random ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from scaledmm.core import expressions
from scaledmm.core.signature import Signature
from scaledmm.importer.exporting import originals, samples
from scaledmm.importer.exporting.signatures import size_of
from scaledmm.importer.graphs.trace import Trace
from scaledmm.reference.emulation import emulate


def agree(
    trace: Trace, original: ExportedProgram, module: torch.nn.Module | None, sizes: Mapping[str, int], v1_scales: str
) -> bool:
    """The original must run on some of the inputs tried, and the trace must match it on those, state included."""
    resized = samples.example_at(sizes, trace.signature, original)
    buffers = {} if module is None else dict(module.named_buffers())
    changed = {trace.constants[node].name: trace.constants[node].load() for node in trace.state}
    verdicts = []
    for vary in samples.variations():
        inputs, before = list(map(vary, resized)), buffers | {name: vary(value) for name, value in changed.items()}
        state = {name: value.clone() for name, value in before.items()}
        try:
            expected = originals.results(module, original, inputs, state, v1_scales)
        except Exception:  # the module's own, such as an index out of range: these inputs show nothing
            continue
        try:
            with torch.no_grad(), emulate(v1_scales=v1_scales):
                got, after = _AsCompiled(trace, sizes).results(inputs, before)
        except (RuntimeError, IndexError, ValueError):
            return False
        verdicts.append(samples.are_close([*got, *map(after.get, state)], [*expected, *state.values()]))
    return bool(verdicts) and all(verdicts)


def differ_when_empty(
    signature: Signature, original: ExportedProgram, module: torch.nn.Module, sizes: Mapping[str, int], v1_scales: str
) -> bool:
    """Where the model only makes empty results, whether the module gives others. One that fails there gives none."""
    state = {name: value.clone() for name, value in module.named_buffers()}
    try:
        leaves = originals.results(module, original, samples.example_at(sizes, signature, original), state, v1_scales)
    except Exception:  # the module's own
        return False
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    ranks = [len(spec.shape) for spec in signature.outputs]
    return [tensor.dim() for tensor in tensors] != ranks or any(tensor.numel() for tensor in tensors)


class _AsCompiled(torch.fx.Interpreter):
    """Each value has the shape that the trace gives it, as in a compiled model. In eager, `squeeze()` would adapt."""

    def __init__(self, trace: Trace, sizes: Mapping[str, int]) -> None:
        super().__init__(torch.nn.Module(), garbage_collect_values=False, graph=trace.graph)
        self._trace, self._sizes = trace, sizes

    def results(self, inputs: Sequence[Tensor], state: Mapping[str, Tensor]) -> tuple[list[Any], dict[str, Tensor]]:
        """The leaves of the result, and the state after the call."""
        trace, given = self._trace, iter(inputs)

        def argument(node: Node) -> Any:
            if constant := trace.constants.get(node):
                return state[constant.name] if node in trace.state else constant.load()
            return next(given) if isinstance(node.meta.get("val"), Tensor) else None

        outputs = iter(self.run(*map(argument, trace.graph.find_nodes(op="placeholder")), enable_io_processing=False))
        leaves = [
            next(outputs) if leaf.kind == "tensor" else self._size(leaf.value) if leaf.kind == "size" else leaf.value
            for leaf in trace.signature.result.walk()
            if leaf.kind in ("tensor", "size", "constant")
        ]
        return leaves, {**state, **{trace.constants[node].name: self.env[new] for node, new in trace.state.items()}}

    def run_node(self, n: Node) -> Any:
        value, traced = super().run_node(n), n.meta.get("val")
        if n.op != "call_function" or not isinstance(traced, Tensor):
            return value
        shape = [size_of(size) for size in traced.shape]
        known = all(expressions.symbols(size) <= self._sizes.keys() for size in shape)
        return value.reshape([self._size(size) for size in shape]) if known else value

    def _size(self, size: Any) -> int:
        return int(expressions.evaluate(size, self._sizes))

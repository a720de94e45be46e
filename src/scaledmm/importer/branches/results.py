"""Whether a trace gives the module's own results at some sizes, on the example's values and on random ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from scaledmm.core import expressions
from scaledmm.importer import originals
from scaledmm.importer.branches import regions
from scaledmm.importer.signatures import size_of
from scaledmm.importer.trace import Trace
from scaledmm.reference import floats
from scaledmm.reference.emulation import emulate

_FLOAT32_NOISE = 2.0**-16  # of sums in another order


def agree(
    trace: Trace, original: ExportedProgram, module: torch.nn.Module, sizes: Mapping[str, int], v1_scales: str
) -> bool:
    """The module must run on some of the inputs tried, and the trace must match it, state included, on all of those."""
    examples = zip(originals.example_tensors(original), regions.shapes(trace.signature, sizes), strict=True)
    resized = [_resized(example, shape) for example, shape in examples]
    buffers = dict(module.named_buffers())
    changed = {trace.constants[node].name: trace.constants[node].load() for node in trace.state}
    verdicts = []
    for vary in _variations(torch.Generator().manual_seed(0)):
        inputs, before = list(map(vary, resized)), buffers | {name: vary(value) for name, value in changed.items()}
        state = {name: value.clone() for name, value in before.items()}
        try:
            expected = originals.module_results(module, original, inputs, state, v1_scales)
        except Exception:  # the module's own, such as an index out of range: these inputs show nothing
            continue
        try:
            with torch.no_grad(), emulate(v1_scales=v1_scales):
                got, after = _AsCompiled(trace, sizes).results(inputs, before)
        except (RuntimeError, IndexError, ValueError):
            return False
        pairs = [*zip(got, expected, strict=False), *((after[name], value) for name, value in state.items())]
        verdicts.append(len(got) == len(expected) and all(_is_close(*pair) for pair in pairs))
    return bool(verdicts) and all(verdicts)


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


def _resized(example: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut or repeated along each axis."""
    if example.dtype == floats.FP4:
        return _resized(example.view(torch.uint8), shape).view(floats.FP4)
    repeated = example.repeat([math.ceil(new / max(old, 1)) for old, new in zip(example.shape, shape, strict=True)])
    resized = torch.empty_permuted(shape, example.dim_order(), dtype=example.dtype, device=example.device)
    return resized.copy_(repeated[tuple(map(slice, shape))])


def _variations(generator: torch.Generator) -> list[Callable[[Tensor], Tensor]]:
    """Integers may be indices, so they stay within the example's, and are also tried as zeros."""

    def random(example: Tensor) -> Tensor:
        if example.dtype in (floats.FP4, floats.E8M0) or not example.numel():
            return example
        if example.is_floating_point():
            values = torch.randn(example.shape, generator=generator)
        else:
            highest = max(int(example.max()), 1)
            values = torch.randint(
                min(int(example.min()), highest - 1), highest + 1, example.shape, generator=generator
            )
        return torch.empty_like(example).copy_(values)

    return [lambda x: x, random, lambda x: random(x) if x.is_floating_point() else torch.zeros_like(x)]


def _is_close(got: Any, expected: Any) -> bool:
    if not (isinstance(got, Tensor) and isinstance(expected, Tensor)):
        return type(got) is type(expected) and got == expected
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype not in (*floats.HIGH_PRECISION, torch.float64):
        return torch.equal(*(each.contiguous().flatten().view(torch.uint8) for each in (got, expected)))
    precision = max(torch.finfo(expected.dtype).eps, _FLOAT32_NOISE)
    typical = float(expected.double().nan_to_num(0, 0, 0).abs().nanmedian().nan_to_num(0))
    return torch.allclose(got.double(), expected.double(), 2 * precision, precision * typical, equal_nan=True)

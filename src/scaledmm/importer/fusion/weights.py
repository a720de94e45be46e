"""Linears that dequantise a constant weight, as torchao's weight-only configs do, become weight-only matmuls.

No pattern of ops is trusted here. A reading of the weight's elements and scales is taken only if it gives every value
that the program itself computes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from scaledmm.formats.operands import Scale
from scaledmm.formats.recipes import SCALINGS
from scaledmm.importer.custom_ops import checkpoints  # noqa: F401 (it registers the op)
from scaledmm.importer.graphs.editing import Inserter, aten, example, named_arguments
from scaledmm.importer.graphs.trace import Trace
from scaledmm.importer.rewrites.folding import constant_values
from scaledmm.reference import floats

ROUNDS_WEIGHT = "scaledmm_rounds_weight"  # in a node's meta: the program rounded the weight, and the kernel does not
# By op: the names of the activation, the weight and the bias, and whether the weight is [K, N].
_LINEARS = {
    aten.linear.default: ("input", "weight", "bias", False),
    aten.matmul.default: ("self", "other", None, True),
    aten.mm.default: ("self", "mat2", None, True),
    aten.addmm.default: ("mat1", "mat2", "self", True),
}
_VALUES_AT_ONCE = 1 << 18
_Values = Mapping[Node, Callable[[], Tensor]]


@dataclass(frozen=True)
class _Reading:
    elements: Node
    dtype: torch.dtype  # of the elements, which may be stored as bytes
    scales: Node
    scale: Scale
    global_scale: Node | None


def keep_weights_quantised(trace: Trace) -> None:
    linears = [node for node in trace.graph.nodes if node.target in _LINEARS]
    values = constant_values(trace) if linears else {}
    for node in linears:
        arguments, (x_name, weight_name, bias_name, k_first) = named_arguments(node), _LINEARS[node.target]
        x, weight, bias = arguments[x_name], arguments[weight_name], arguments.get(bias_name or "")
        if weight not in values or x in values or example(weight).dim() != 2 or example(x).dim() < 2:
            continue
        n, k = example(weight).shape[:: -1 if k_first else 1]
        plain = arguments.get("alpha", 1) == arguments.get("beta", 1) == 1 and (not bias or example(bias).shape == (n,))
        readings = list(_readings(weight, n, k)) if plain and example(x).dtype in floats.HIGH_PRECISION else []
        if readings:
            computed = values[weight]().T if k_first else values[weight]()
            if reading := next((each for each in readings if _gives(each, values, computed)), None):
                _rewrite(node, x, bias, reading, (n, k))


def _readings(weight: Node, n: int, k: int) -> Iterator[_Reading]:
    sources = [node for node in _sources(weight) if isinstance(node.meta.get("val"), Tensor)]
    leaves = [node for node in sources if node.op == "placeholder"]
    factors = [node for node in leaves if example(node).dtype == torch.float32 and example(node).numel() == 1]
    for elements in leaves:
        dtype = floats.FP4 if example(elements).dtype == torch.uint8 else example(elements).dtype
        if dtype not in (*floats.FP8, floats.FP4) or example(elements).shape != (n, k / (1 + (dtype == floats.FP4))):
            continue
        for scaling, scales, factor in itertools.product(SCALINGS.values(), sources, [None, *factors]):
            scale, given = scaling.scale, example(scales)
            rows, blocks = scale.grid(n, k)
            if (
                given.dtype == getattr(torch, scale.dtype.name)
                and given.numel() == rows * blocks
                and factor is not scales
            ):
                yield _Reading(elements, dtype, scales, scale, factor)


def _sources(node: Node) -> list[Node]:
    found = [node]
    for each in found:
        found += [source for source in each.all_input_nodes if source not in found]
    return found[1:]


def _gives(reading: _Reading, values: _Values, computed: Tensor) -> bool:
    """To within the one rounding to the weight's type, and those of float32's products."""
    (n, k), scale = computed.shape, reading.scale
    elements = values[reading.elements]().view(reading.dtype)
    scales = floats.widen(values[reading.scales]()).reshape(scale.grid(n, k))
    scales = scales * values[reading.global_scale]().item() if reading.global_scale else scales
    precision = torch.finfo(computed.dtype).eps / 2 + 2.0**-22
    for rows in torch.arange(n).split(max(1, _VALUES_AT_ONCE // k)):
        factors = scales[rows // (scale.block_rows or n)].repeat_interleave(scale.block_k or k, 1)[:, :k]
        exact = floats.widen(elements[rows[0] : rows[-1] + 1]) * factors
        if not ((exact - computed[rows]).abs() <= precision * exact.abs()).all():
            return False
    return True


def _rewrite(node: Node, x: Node, bias: Node | None, reading: _Reading, shape: tuple[int, int]) -> None:
    """The node keeps its name, by which `verify` finds it in the exported graph."""
    insert, scale = Inserter(node), reading.scale
    elements = insert(aten.view.dtype, reading.elements, reading.dtype)
    scales = insert(aten.reshape.default, reading.scales, scale.grid(*shape))
    factor: Any = reading.global_scale and insert(aten.reshape.default, reading.global_scale, [1])
    node.target, node.kwargs = torch.ops.scaledmm.linear.default, {}
    node.args = x, elements, scales, factor, bias, scale.block_rows, scale.block_k
    node.meta[ROUNDS_WEIGHT] = True

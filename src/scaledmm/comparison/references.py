"""What `verify` holds each op with kernels to, on the operands that the compiled model gave it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch.fx import Node

from scaledmm.comparison import matmuls, tolerances
from scaledmm.comparison.expectation import Expectation, Reference
from scaledmm.importer.graphs.editing import family
from scaledmm.ops import registry
from scaledmm.reference.grouped_contract import READERS
from scaledmm.reference.groups import read_experts

_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
# By family, the calls that yield an op unless they are folded.
_LAYERS = {
    "scaled_dot_product_attention": registry.ATTENTION,
    **dict.fromkeys(("convolution", "conv1d", "conv2d"), registry.CONVOLUTION),
}


def reference_of(node: Node, constant: Set[Node]) -> tuple[registry.Op, Reference] | None:
    """The op with kernels that a node is, if any, and how to check it."""
    if found := matmuls.reference_of(node, constant):
        return registry.MATMUL, found
    op = registry.of_target(node.target) or (None if node in constant else _LAYERS.get(family(node)))
    return None if op is None else (op, _REFERENCES[op])


def _grouped(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], v1_scales: str) -> Expectation:
    product = READERS.get(node.target, read_experts)(*args, **kwargs)
    return Expectation(product.sizes, "reference", product.errors)


def _cached(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], v1_scales: str) -> Expectation:
    """Eager runs it on the compiled model's operands, so their caches stay equal."""
    assert callable(node.target)
    eager = node.target(*args, **kwargs)
    return Expectation({"tokens": len(eager)}, "reference", lambda got, _: tolerances.elementwise(got, eager))


def _attention(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], v1_scales: str) -> Expectation:
    """In 16 bits, eager's kernel and ours each round the softmax's weights. So ours is held to eager in float32."""
    assert callable(node.target)
    given = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | dict(kwargs)
    dtype = given["query"].dtype
    wide = {name: x.to(torch.promote_types(dtype, torch.float32)) if _is_float(x) else x for name, x in given.items()}
    exact, terms = node.target(**wide), node.target(**wide | {"value": wide["value"].abs()})
    return Expectation({}, "PyTorch", lambda got, _: tolerances.of_sums(got, exact, terms), like=exact.to(dtype))


def _is_float(argument: object) -> bool:
    return isinstance(argument, torch.Tensor) and argument.is_floating_point()


def _eager(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], v1_scales: str) -> Expectation:
    assert callable(node.target)
    result = node.target(*args, **kwargs)
    return Expectation({}, "PyTorch", lambda got, _: tolerances.elementwise(got, result), like=result)


_REFERENCES: Mapping[registry.Op, Reference] = {
    registry.GROUPED_MATMUL: _grouped,
    **dict.fromkeys(registry.CACHED, _cached),
    registry.ATTENTION: _attention,
    registry.CONVOLUTION: _eager,
}

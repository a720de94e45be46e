"""Attention and convolutions, which `verify` holds to what eager gives on the same operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch.fx import Node

from scaledmm.comparison import tolerances
from scaledmm.comparison.expectation import Expectation, Reference
from scaledmm.importer.graphs.editing import family

_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def of_attention(node: Node, constant: Set[Node]) -> Reference | None:
    return _attention if family(node) == "scaled_dot_product_attention" and node not in constant else None


def of_convolution(node: Node, constant: Set[Node]) -> Reference | None:
    return _eager if family(node) in ("convolution", "conv1d", "conv2d") and node not in constant else None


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

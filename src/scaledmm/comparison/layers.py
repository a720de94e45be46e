"""Attention and convolutions, which `verify` holds to eager's result on the same operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any

from torch.fx import Node

from scaledmm.comparison import tolerances
from scaledmm.comparison.expectation import Expectation, Reference
from scaledmm.importer.fusion.patterns import family


def of_attention(node: Node, constant: Set[Node]) -> Reference | None:
    return _eager if family(node) == "scaled_dot_product_attention" and node not in constant else None


def of_convolution(node: Node, constant: Set[Node]) -> Reference | None:
    return _eager if family(node) in ("convolution", "conv1d", "conv2d") and node not in constant else None


def _eager(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], v1_scales: str) -> Expectation:
    assert callable(node.target)
    result = node.target(*args, **kwargs)
    return Expectation({}, "PyTorch", lambda got, _: tolerances.elementwise(got, result), like=result)

"""How far a result of a grouped matmul is from the reference's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any

from torch.fx import Node

from scaledmm.comparison.expectation import Expectation, Reference
from scaledmm.ops import registry
from scaledmm.reference.grouped_contract import READERS
from scaledmm.reference.groups import read_experts


def reference_of(node: Node, constant: Set[Node]) -> Reference | None:
    return _expected if registry.of_target(node.target) is registry.GROUPED_MATMUL else None


def _expected(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], v1_scales: str) -> Expectation:
    product = READERS.get(node.target, read_experts)(*args, **kwargs)
    return Expectation(product.sizes, "reference", product.errors)

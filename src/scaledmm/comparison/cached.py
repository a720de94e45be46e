"""The references of the cached ops. Eager runs each on the compiled model's operands, so their caches stay equal."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Node

from scaledmm.comparison import tolerances
from scaledmm.comparison.expectation import Expectation, Reference
from scaledmm.ops import registry


def _expectation(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], _: str) -> Expectation:
    operator: Any = node.target
    eager = operator(*args, **kwargs)
    return Expectation({"tokens": len(eager)}, "reference", lambda got, _: tolerances.elementwise(got, eager))


def _finder(op: registry.Op) -> Callable[[Node, object], Reference | None]:
    return lambda node, _: _expectation if registry.of_target(node.target) is op else None


attention_reference, convolution_reference, delta_rule_reference = map(_finder, registry.CACHED)

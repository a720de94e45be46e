"""Which rules may rewrite an op: our own, and then PyTorch's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from scaledmm.importer.graphs.editing import aten

Rule = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Rule)
_OWN: dict[Any, Rule] = {}


class RefusedError(Exception):
    """Its text follows the op's name."""

    def __init__(self, cause: str, suggestion: str = "") -> None:
        super().__init__(cause)
        self.suggestion = suggestion


def rule(*ops: Any) -> Callable[[_Rule], _Rule]:
    """Registers a rule for overloads, or for all those of a packet. It may return NotImplemented.

    It takes the op's arguments, and may branch on a size only through `is_static`.
    """

    def register(function: _Rule) -> _Rule:
        _OWN.update(dict.fromkeys(ops, function))
        return function

    return register


def own_rule(op: Any) -> Rule | None:
    return _OWN.get(op) or _OWN.get(getattr(op, "overloadpacket", None))


def rules_for(node: Node, nothing_to_compute: bool) -> Iterator[tuple[Rule, bool]]:
    """In order of preference, each with whether it is known to hold at every size."""
    op: Any = node.target
    if nothing_to_compute:
        yield functools.partial(_without_elements, op, node.meta["val"]), True
    if own := own_rule(op):
        yield own, True
    if op.namespace == "aten":
        yield op.decompose, False  # what eager itself does, if the op is written in terms of others
    if op in decomposition_table:
        yield decomposition_table[op], False
    if op.namespace == "prims" and hasattr(op, "impl_aten"):
        yield op.impl_aten, False


def _without_elements(op: Any, expected: Any, *args: Any, **kwargs: Any) -> Any:
    """Either the results are empty, or the operands are, and then eager shows the one value of each result."""

    def filled(result: Tensor, eager: Tensor | None = None) -> Tensor:
        with _disable_current_modes():
            value = eager.flatten()[0].item() if eager is not None and eager.numel() else 0
        return torch.full(result.shape, value, dtype=result.dtype)

    def real(x: Tensor) -> Tensor:
        return torch.empty([_hint(size) for size in x.shape], dtype=x.dtype)

    results = expected if isinstance(expected, (list, tuple)) else [expected]
    if all(any(is_static(size, 0) for size in result.shape) for result in results):
        return tree_map_only(Tensor, filled, expected)
    if any(isinstance(argument, (torch.SymInt, torch.SymFloat)) for argument in args):
        return NotImplemented
    with _disable_current_modes():
        args, kwargs = tree_map_only(torch.SymInt, _hint, tree_map_only(Tensor, real, (args, kwargs)))
        eager = op(*args, **kwargs)
    return filled(expected, eager) if isinstance(expected, Tensor) else list(map(filled, expected, eager))


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def is_static(size: Any, value: int | None = None) -> bool:
    """Whether a size is the same on every call and, if `value` is given, is that."""
    return isinstance(size, int) and value in (None, size)


def in_float32(function: _Rule) -> Rule:
    """Eager computes with 16-bit floats in float32, and rounds only the results."""

    def widened(x: Tensor) -> Tensor:
        return x.float() if x.is_floating_point() and x.itemsize < 4 else x

    @functools.wraps(function)
    def computed(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, widened, (args, kwargs))
        return function(*args, **kwargs)

    return computed


def require(condition: Tensor, message: str) -> None:
    """A check of values on each call."""
    aten._assert_async.msg(condition.all(), message)


def along(axis: int, x: Tensor, index: Tensor) -> Tensor:
    """`x` at indices of one axis that are in range by construction."""
    return aten._unsafe_index.Tensor(x, [*[None] * (axis % x.dim()), index])


def trailing(x: Tensor, count: int) -> Tensor:
    """With more axes of size 1."""
    return x.reshape(*x.shape, *[1] * count) if count else x

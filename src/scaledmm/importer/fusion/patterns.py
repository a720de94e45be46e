"""Patterns over tensors as flat sequences of bits, and their matching against an FX graph.

Reshapes, views as another type and exact widenings change no such sequence, so matching looks through them. Each
operation is held to its type and its constants. An operand may broadcast only along its last axes, and a reduction
may only take the last axes, so that both work on runs of neighbours whatever the shapes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from scaledmm.core import views
from scaledmm.importer.graphs.editing import aten, example, family, named_arguments
from scaledmm.importer.graphs.trace import Trace

_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "non_blocking", "memory_format"}
_HALVES = (torch.bfloat16, torch.float16)


def _binary(name: str, *defaults: Any, compares: bool = False) -> Callable[[Pattern, Any], Pattern]:
    return lambda x, y: Pattern(name, torch.bool if compares else x.dtype, (x, y, *defaults))


@dataclass(frozen=True, eq=False)
class Pattern:
    """An op, by its ATen name, and the type of its result. The name `any` matches all, and `bits` a known constant."""

    name: str
    dtype: torch.dtype
    arguments: tuple[Any, ...] = ()

    __add__ = _binary("add", 1)
    __sub__ = _binary("sub", 1)
    __rsub__ = _binary("rsub", 1)
    __mul__ = _binary("mul")
    __truediv__ = _binary("div")
    __and__ = _binary("bitwise_and")
    __or__ = _binary("bitwise_or")
    __xor__ = _binary("bitwise_xor")
    __lshift__ = _binary("bitwise_left_shift")
    __rshift__ = _binary("bitwise_right_shift")
    __lt__ = _binary("lt", compares=True)
    __gt__ = _binary("gt", compares=True)
    __ge__ = _binary("ge", compares=True)
    eq = _binary("eq", compares=True)

    def apply(self, name: str, *arguments: Any, dtype: torch.dtype | None = None) -> Pattern:
        return Pattern(name, dtype or self.dtype, (self, *arguments))

    def to(self, dtype: torch.dtype) -> Pattern:
        return self.apply("_to_copy", dtype=dtype)

    def view(self, dtype: torch.dtype) -> Pattern:
        """The same sequence, for operations of another type."""
        return self.apply("same", dtype=dtype)

    def either(self, other: Pattern) -> Pattern:
        return self.apply("either", other)


def same_sequence(node: Node) -> list[Node]:
    """`node`, and the nodes before it that hold the same sequence. The last is the one that computes it."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node) or not isinstance(source.meta.get("val"), torch.Tensor):
        return [node]
    name, old, new = family(node), example(source).dtype, getattr(node.meta.get("val"), "dtype", None)
    if node.target is aten.view.dtype:
        # A 16-bit float stands for its float32 value, so a view of its bits is another sequence.
        same = old == new or old.itemsize == example(node).dtype.itemsize != 2
    elif name == "_to_copy":
        same = old == new or (old in _HALVES and new == torch.float32)
    elif name == "mul":
        same = old == new and isinstance(node.args[1], float) and node.args[1] == 1
    else:
        same = name in views.SAME_ORDER
    return [node, *same_sequence(source)] if same else [node]


class Matcher:
    """One attempt at a match. `bound` holds the node that each `any` pattern stands for."""

    def __init__(self, trace: Trace) -> None:
        self.bound: dict[Pattern, Node] = {}
        self._trace = trace
        self._matched: set[tuple[Pattern, Node]] = set()

    def matches(self, pattern: Pattern, node: Node) -> bool:
        if (pattern, node) not in self._matched and self._is(pattern, node):
            self._matched.add((pattern, node))
        return (pattern, node) in self._matched

    def _is(self, pattern: Pattern, node: Node) -> bool:
        if pattern.name in ("same", "either"):
            return any(self.matches(choice, node) for choice in pattern.arguments)
        core = same_sequence(node)[-1]
        if pattern.name == "any":
            return same_sequence(self.bound.setdefault(pattern, node))[-1] is core
        if pattern.name == "bits":
            return self._bits(core) == pattern.arguments
        if family(core) != pattern.name or example(core).dtype != pattern.dtype or not _works_on_runs(core):
            return False
        given = [value for name, value in named_arguments(core).items() if name not in _PLACEMENT]
        return len(given) == len(pattern.arguments) and all(map(self._argument, pattern.arguments, given))

    def _argument(self, expected: Any, given: Any) -> bool:
        if isinstance(expected, Pattern):
            return isinstance(given, Node) and _dtype(given) == expected.dtype and self.matches(expected, given)
        return expected is ... or (not isinstance(given, Node) and given == expected)

    def _bits(self, node: Node) -> tuple[int] | None:
        value = example(node)
        if node not in self._trace.constants or node in self._trace.state or (value.dim(), value.itemsize) != (0, 4):
            return None
        return (int(self._trace.constants[node].load().view(torch.int32)),)


def _dtype(node: Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def _works_on_runs(node: Node) -> bool:
    name, shape = family(node), _sizes(node)
    if name in ("amax", "repeat_interleave", "slice"):
        source, axes = _sizes(node.all_input_nodes[0]), named_arguments(node)["dim"]
        axes = [axes] if isinstance(axes, int) else axes or range(len(source))
        taken = {axis % len(source) for axis in axes}
        if name == "slice":
            return len(source) == 1
        first = min((axis for axis in taken if source[axis] != "1"), default=len(source))
        return all(axis in taken or source[axis] == "1" for axis in range(first, len(source)))
    tensors = [source for source in node.all_input_nodes if _dtype(source)]
    return all(_is_prefix(_sizes(source), shape) for source in tensors)


def _is_prefix(sizes: list[str], shape: list[str]) -> bool:
    sizes = ["1"] * (len(shape) - len(sizes)) + sizes
    while sizes and sizes[-1] == "1":
        sizes.pop()
    return sizes == shape[: len(sizes)]


def _sizes(node: Node) -> list[str]:
    """As text, since comparing symbolic sizes would add guards."""
    return [str(size) for size in example(node).shape]

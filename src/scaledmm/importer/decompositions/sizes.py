"""Dynamic sizes: finding the node that holds one, and writing Python's arithmetic on them as ops."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils._pytree import tree_any, tree_map_only

from scaledmm.importer.custom_ops import regions
from scaledmm.importer.decompositions.rules import RefusedError
from scaledmm.importer.graphs.editing import SYMBOLIC, Inserter, aten, replace_uses

# By the names of the classes in which PyTorch keeps expressions.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "OpaqueUnaryFn_sqrt": torch.sym_sqrt,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
}


class Sizes:
    """Where each dynamic size so far can be read."""

    def __init__(self) -> None:
        self._places: dict[Any, Node | tuple[Node, int]] = {}
        self._outer: list[dict[Any, Node | tuple[Node, int]]] = []  # as they were before each body that is open

    def learn(self, node: Node) -> None:
        """What the body of a branch or a loop computes cannot be read after it."""
        if (role := regions.role_of(node)) in (regions.ELSE, regions.END):
            self._places = self._outer.pop()
        if role in (regions.IF, regions.ELSE, regions.WHILE):
            self._outer.append(dict(self._places))
        value = node.meta.get("val")
        if isinstance(value, SYMBOLIC):
            self._places.setdefault(value.node.expr, node)
        for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if isinstance(size, torch.SymInt):
                self._places.setdefault(size.node.expr, (node, axis))

    def node_for(self, value: Any, insert: Inserter) -> Any:
        return self._built(value.node.expr, insert)

    def _built(self, expression: Any, insert: Inserter) -> Any:
        if expression.is_Boolean and not expression.args:
            return bool(expression)
        if expression.is_number:
            return int(expression) if expression.is_Integer else float(expression)
        if (place := self._places.get(expression)) is not None:
            return place if isinstance(place, Node) else insert(aten.sym_size.int, *place)
        function = _FUNCTIONS[type(expression).__name__]
        first, *rest = (self._built(argument, insert) for argument in expression.args)
        return functools.reduce(functools.partial(insert, function), rest, first) if rest else insert(function, first)


def settle_sizes(graph: Graph) -> None:
    """A size that export found to be fixed stays a symbol in the tensors before that, and is a number in the rest."""

    def is_unsettled(value: object) -> bool:
        sizes = value.shape if isinstance(value, torch.Tensor) else ()
        return any(isinstance(size, torch.SymInt) and is_concrete_int(size) for size in sizes)

    def settled(tensor: torch.Tensor) -> torch.Tensor:
        sizes = [int(size) if is_concrete_int(size) else size for size in tensor.shape]
        return tensor.as_strided(sizes, tensor.stride(), tensor.storage_offset())

    for node in graph.nodes:
        if tree_any(is_unsettled, node.meta.get("val")):
            node.meta["val"] = tree_map_only(torch.Tensor, settled, node.meta["val"])
            node.meta.pop("tensor_meta", None)  # torch-mlir would prefer it


def spell_in_aten(node: Node, sizes: Sizes) -> None:
    """torch-mlir's importer lacks some of Python's operators, and swaps the operands of others."""
    value, last = node.meta.get("val"), node.prev
    if not isinstance(value, (*SYMBOLIC, int, float)):
        raise RefusedError("is not an op that scaledmm compiles", "for a branch, use torch.where")
    spelled = _Speller(Inserter(node)).spell(getattr(node.target, "__name__", "").strip("_"), *node.args)
    if spelled is node.prev and spelled is not last:
        spelled.meta["val"] = value
        sizes.learn(spelled)
    replace_uses(node, spelled)
    node.graph.erase_node(node)


class _Speller:
    """Its intermediate nodes hold only an example of their type."""

    def __init__(self, insert: Inserter) -> None:
        self._insert = insert

    def spell(self, name: str, *given: Any) -> Any:
        kind = float if float in map(_kind, given) else int
        match name, *given:
            case "sym_sum", [*terms]:
                return functools.reduce(functools.partial(self.spell, "add"), terms)
            case "sym_sum", *terms:
                return self.spell(name, terms)
            case "neg", x:
                return self.spell("mul", x, -1)
            case "abs", x:
                return self.spell("sym_max", x, self.spell("neg", x))
            case "pos" | "sym_float" | "trunc" | "sym_int", x:
                return self._as(float if name == "sym_float" else kind if name == "pos" else int, x)
            case "ceil" | "floor", x:
                return self._op(getattr(aten, name).float, int, x) if kind is float else x
            case "sym_sqrt", x:
                return self._op(aten.sqrt.float, float, self._as(float, x))
            case "pow", x, int(count) if count >= 0:
                return functools.reduce(functools.partial(self.spell, "mul"), [x] * count, 1)
            case "truediv" | "pow", x, y:
                op = aten.div.float if name == "truediv" else aten.pow.float
                return self._op(op, float, self._as(float, x), self._as(float, y))
            case "and" | "or" | "sym_not", *_ if set(map(_kind, given)) == {bool}:
                return self._op(
                    {"and": aten.__and__.bool, "or": aten.__or__.bool}.get(name, aten.__not__.default), bool, *given
                )
            case "sym_ite", condition, x, y:
                return self.spell("add", y, self.spell("mul", condition, self.spell("sub", x, y)))
            case "floordiv" | "mod", x, y if kind is int:
                return self._op(aten.floordiv.int if name == "floordiv" else aten.remainder.int, int, x, y)
            case "add" | "sub" | "mul" | "sym_max" | "sym_min" | "eq" | "ne" | "lt" | "le" | "gt" | "ge", x, y:
                packet = getattr(torch.ops.prim, name[4:]) if name.startswith("sym_") else getattr(aten, name)
                result = bool if len(name) == 2 else kind
                return self._op(getattr(packet, kind.__name__), result, self._as(kind, x), self._as(kind, y))
        raise RefusedError("is arithmetic on sizes that scaledmm lacks", "write it with +, -, *, //, %, min and max")

    def _as(self, kind: type, x: Any) -> Any:
        if not isinstance(x, Node):
            return kind(x)
        if _kind(x) is bool and kind is float:
            x = self._as(int, x)
        conversions = aten.Int if kind is int else aten.Float
        return x if _kind(x) is kind else self._op(getattr(conversions, _kind(x).__name__), kind, x)

    def _op(self, op: Any, kind: type, *arguments: Any) -> Node:
        return self._insert.traced(op, arguments, {}, kind())


def _kind(given: Any) -> type:
    value = given.meta["val"] if isinstance(given, Node) else given
    return value.node.pytype if isinstance(value, SYMBOLIC) else type(value)

"""Reads the arguments of a scaled matmul in the Torch dialect into plain data. None is what the IR does not say."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from scaledmm.formats import dtypes
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, operands, producer
from scaledmm.ir.torch_ops import LIST, integer, is_none, name_of
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.values import Value
from scaledmm.ops import matmul

V1, V2 = f"torch.{matmul.V1}", f"torch.{matmul.V2}"
ARGUMENTS = {
    V1: ("self", "mat2", "scale_a", "scale_b", "bias", "scale_result", "out_dtype", "use_fast_accum"),
    V2: (
        *("self", "mat2", "scale_a", "recipe_a", "swizzle_a", "scale_b", "recipe_b", "swizzle_b"),
        *("bias", "out_dtype", "contraction_dim", "use_fast_accum"),
    ),
}
EXAMPLE_SHAPES = "scaledmm.example_shapes"
V1_SWIZZLE = "scaledmm.v1_swizzle"  # marks a call that was written as the older op, with the layout of its scales
CUDA_SWIZZLE = 1

_LIST_MUTATORS = tuple(f"torch.aten.{name}" for name in ("append", "insert", "_set_item", "Delete", "extend", "sort"))

Ints = tuple[int | None, ...]


@dataclass(frozen=True)
class Tensor:
    value: Value
    shape: Shape | None
    element: str | None
    mutable: bool = False

    @property
    def dtype(self) -> dtypes.DType | None:
        return dtypes.BY_MLIR.get(self.element or "")

    @property
    def dtype_name(self) -> str:
        return self.dtype.name if self.dtype else str(self.element)

    def size(self, axis: int) -> int | None:
        """None unless the tensor is a matrix."""
        return self.shape[axis] if self.shape is not None and len(self.shape) == 2 else None


@dataclass(frozen=True)
class CallOperand:
    """An operand with the arguments that scale it."""

    name: str  # a or b
    operand: Tensor
    scales: tuple[Tensor, ...] | None
    recipe: Ints | None = None
    swizzle: Ints | None = None

    @property
    def rows_name(self) -> str:
        return "M" if self.name == "a" else "N"

    @property
    def rows(self) -> int | None:
        return self.operand.size(0 if self.name == "a" else 1)

    @property
    def first_swizzle(self) -> int | None:
        return None if self.swizzle is None else (*self.swizzle, 0)[0]

    def with_shapes(self, operand: Shape, first_scale: Shape) -> CallOperand:
        scales = self.scales and (replace(self.scales[0], shape=first_scale), *self.scales[1:])
        return replace(self, operand=replace(self.operand, shape=operand), scales=scales)


@dataclass(frozen=True)
class Site:
    """One call. The older op has no recipes and swizzles until `legacy_recipes` has worked them out."""

    a: CallOperand
    b: CallOperand
    bias: Tensor | None
    out_element: str | None
    contraction_dim: Ints | None
    fast_accum: bool
    result: Tensor
    not_literal: tuple[str, ...]  # the arguments that only a run would tell
    v1_swizzle: int | None = None
    scale_result: Tensor | None = None
    examples: tuple[Shape, ...] | None = None  # of a, b, scale_a and scale_b
    has_layout: bool = True  # if not, `v1_swizzle` only stands in for the one that the older op's scales have

    @property
    def sides(self) -> tuple[CallOperand, CallOperand]:
        return self.a, self.b

    @property
    def scales(self) -> list[Tensor]:
        return [scale for side in self.sides for scale in side.scales or ()]

    @property
    def is_v1(self) -> bool:
        return self.v1_swizzle is not None

    @property
    def usual_contraction(self) -> bool:
        return self.contraction_dim in ((), (1, 0), (-1, 0), (1, -2), (-1, -2))

    @property
    def stored_k(self) -> int | None:
        """None also where the operands disagree, so that one fault is not reported twice."""
        of_a, of_b = self.a.operand.size(1), self.b.operand.size(0)
        if not self.usual_contraction or of_b is None:
            return of_a
        return of_b if of_a in (None, of_b) else None

    @property
    def has_dynamic_k(self) -> bool:
        return all(len(side.operand.shape or ()) == 2 for side in self.sides) and (
            self.a.operand.size(1) is self.b.operand.size(0) is None
        )

    @property
    def k(self) -> int | None:
        elements = {side.operand.dtype for side in self.sides}
        if self.stored_k is None or not (elements <= {*dtypes.FP8, dtypes.E2M1} or elements & {*dtypes.FP8}):
            return None
        return self.stored_k * 2 if elements == {dtypes.E2M1} else self.stored_k

    def with_example_shapes(self) -> Site:
        if self.examples is None:
            return self
        a, b, scale_a, scale_b = self.examples
        return replace(self, a=self.a.with_shapes(a, scale_a), b=self.b.with_shapes(b, scale_b))


def read_sites(program: Program, *names: str) -> Iterator[tuple[mlir.Operation, Site]]:
    reader = Reader()
    for operation in program.operations(*names):
        yield operation, reader.site(operation, ARGUMENTS[operation.name])


class Reader:
    """Reads each type and list once, however many calls share it."""

    def __init__(self) -> None:
        self._type = functools.cache(lambda type: (TorchTensor.of(type), str(type).startswith("!torch.tensor")))
        self._items = functools.cache(_literal_items)

    def site(self, operation: mlir.Operation, names: Sequence[str], default_result: str | None = None) -> Site:
        """`names` are those of the op's arguments. Without a default, the result has the type of A."""
        given = dict(zip(names, map(_refined, operands(operation)), strict=True))
        a, b = self._side("a", given["self"], given), self._side("b", given["mat2"], given)
        contraction_dim = self._ints(given["contraction_dim"]) if "contraction_dim" in given else ()
        default_result = default_result or a.operand.element
        out_element = default_result if is_none(given["out_dtype"]) else _element(integer(given["out_dtype"]))
        lists: dict[str, Any] = {f"scale_{side.name}": side.scales for side in (a, b)}
        if "recipe_a" in given:
            lists |= {f"{part}_{side.name}": getattr(side, part) for side in (a, b) for part in ("recipe", "swizzle")}
        unread = [name for name, items in (lists | {"contraction_dim": contraction_dim}).items() if _has_gaps(items)]
        if not is_none(given["out_dtype"]) and out_element is None:
            unread.append("out_dtype")
        unread += [name for name in ("offs", "bias", "scale_result") if name in given and self._undecided(given[name])]
        attributes = operation.attributes
        v1_swizzle = CUDA_SWIZZLE if operation.name == V1 else None
        return Site(
            a,
            b,
            self._optional(given["bias"]),
            out_element,
            contraction_dim,
            "use_fast_accum" in given and bool(integer(given["use_fast_accum"])),
            self._tensor(Value(operation.result)),
            tuple(unread),
            attributes[V1_SWIZZLE].value if V1_SWIZZLE in attributes else v1_swizzle,
            self._optional(given["scale_result"]) if "scale_result" in given else None,
            _examples(attributes[EXAMPLE_SHAPES]) if EXAMPLE_SHAPES in attributes else None,
            has_layout=operation.name != V1 or V1_SWIZZLE in attributes,
        )

    def optional(self, operation: mlir.Operation, index: int) -> Tensor | None:
        return self._optional(_refined(operands(operation)[index]))

    def _side(self, name: str, operand: Value, given: dict[str, Value]) -> CallOperand:
        if f"scale_{name}" not in given:
            return CallOperand(name, self._tensor(operand), (), (), ())
        scale = given[f"scale_{name}"]
        if f"recipe_{name}" not in given:
            return CallOperand(name, self._tensor(operand), (self._tensor(scale),))
        items = self._items(scale.raw)
        scales = None if items is None else tuple(self._tensor(_refined(item)) for item in items)
        recipe, swizzle = self._ints(given[f"recipe_{name}"]), self._ints(given[f"swizzle_{name}"])
        return CallOperand(name, self._tensor(operand), scales, recipe, swizzle)

    def _tensor(self, value: Value) -> Tensor:
        type, mutable = self._type(value.raw.type)
        if type is None:
            return Tensor(value, None, None)
        return Tensor(value, type.shape, None if type.element == "unk" else type.element, mutable)

    def _optional(self, value: Value) -> Tensor | None:
        return self._tensor(value) if self._type(value.raw.type)[0] else None

    def _undecided(self, value: Value) -> bool:
        return not is_none(value) and self._optional(value) is None

    def _ints(self, value: Value) -> Ints | None:
        items = self._items(value.raw)
        return None if items is None else tuple(map(integer, items))


def _literal_items(value: mlir.Value) -> list[Value] | None:
    """None unless the list is built in place and nothing may change it afterwards."""
    operation = producer(Value(value), LIST)
    if operation is None:
        return None
    users = {f"torch.{name_of(use.owner.operation)}" for use in value.uses}
    if any(not name.startswith("torch.aten.") or name.startswith(_LIST_MUTATORS) for name in users):
        return None
    return operands(operation)


def _refined(value: Value) -> Value:
    """The value before it was widened to an optional."""
    while (operation := producer(value, "torch.derefine")) is not None:
        value = Value(operation.operands[0])
    return value


def _has_gaps(items: tuple[Any, ...] | None) -> bool:
    return items is None or any(item is None for item in items)


def _element(number: int | None) -> str | None:
    if number is None:
        return None
    return dtypes.BY_SCALAR_TYPE[number].mlir if number in dtypes.BY_SCALAR_TYPE else f"ScalarType {number}"


def _examples(attribute: mlir.Attribute) -> tuple[Shape, ...]:
    return tuple(tuple(size.value for size in shape) for shape in attribute)

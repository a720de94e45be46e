"""A computation on the rows of tensors, as plain data. Nodes and steps refer to earlier ones by their numbers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from scaledmm.ir.types import Type
from scaledmm.ir.values import Value

# The steps that are no operations of MLIR's.
ROW, COLUMN, SIZE, EXTRACT = "row", "column", "size", "extract"


@dataclass(frozen=True)
class Limits:
    """What one kernel can take in."""

    tensors: int  # how many it can be given, to read or to store
    sum_bits: int = 32  # the widest type that it reduces
    lanes: int = 1  # neighbouring columns that it computes at once. With several, it reads only runs of columns


@dataclass(frozen=True)
class Form:
    """How a tensor's elements are counted: `width` for each row, or the same `width` for all rows."""

    width: int
    by_row: bool = True


@dataclass(frozen=True)
class Axis:
    """One of the axes that make up a row. At a column, its index is `column // stride % size`."""

    stride: int
    size: int
    whole: bool  # whether it is the only one


@dataclass(frozen=True)
class Step:
    """A scalar operation. Its operands count through the inputs of its node, and then the steps."""

    name: str
    operands: tuple[int, ...]
    type: Type
    detail: Any = None  # an operation's attributes, a COLUMN's Axis, or the number of a size or of a tensor


@dataclass(frozen=True)
class Load:
    tensor: int
    form: Form


@dataclass(frozen=True)
class Slice:
    source: int
    start: int


@dataclass(frozen=True)
class Map:
    inputs: tuple[tuple[int, tuple[Axis, ...]], ...]  # each node, with those of this one's axes that it has
    steps: tuple[Step, ...]
    result: int


@dataclass(frozen=True)
class Reduction:
    """Of a whole row."""

    source: int
    width: int
    combiner: str
    start: Any  # the attribute of a constant


Node = Load | Slice | Map | Reduction


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    tensors: list[Value] = field(default_factory=list)
    sizes: list[Value] = field(default_factory=list)

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def number_of(self, value: Value) -> int:
        """Among the tensors or the sizes, which the kernel is passed."""
        passed = self.tensors if value.type.container else self.sizes
        if not any(each.raw == value.raw for each in passed):
            passed.append(value)
        return [each.raw for each in passed].index(value.raw)

    def element_of(self, number: int) -> Type:
        match self.nodes[number]:
            case Load(tensor):
                return self.tensors[tensor].type.element
            case Map(inputs, steps, result):
                return steps[result - len(inputs)].type if result >= len(inputs) else self.element_of(inputs[result][0])
            case Slice(source) | Reduction(source):
                return self.element_of(source)

    @property
    def reduces(self) -> bool:
        return any(isinstance(node, Reduction) for node in self.nodes)

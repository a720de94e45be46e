"""The shape that a tensor of scales must have, with the arithmetic behind it. None is a size not yet known."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, replace

from scaledmm.formats.layouts import K_FIRST, PLAIN, ceil_div, round_up
from scaledmm.formats.operands import Scale

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Extent:
    """One size of the padded scale matrix."""

    formula: str
    value: int | None
    multiple: int = 1  # what it is a multiple of, whatever M, N and K turn out to be

    def admits(self, size: int | None) -> bool:
        return size is None or (size % self.multiple == 0 if self.value is None else size == self.value)

    def __str__(self) -> str:
        return self.formula if self.value is None else str(self.value)


class ShapeRule(enum.Enum):
    """Which tensors may hold a scale matrix."""

    MATRIX = "a matrix of its shape"
    MATRIX_OR_FLAT = "that, or a vector of as many elements"
    ANY_MATRIX = "any matrix of as many elements"
    ANY = "any tensor of as many elements"


@dataclass(frozen=True)
class ScaleShape:
    axes: tuple[Extent, Extent]
    rule: ShapeRule = ShapeRule.MATRIX

    @property
    def shape(self) -> Shape:
        return tuple(axis.value for axis in self.axes)

    @property
    def count(self) -> Extent:
        first, second = self.axes
        multiple = math.prod(axis.multiple if axis.value is None else axis.value for axis in self.axes)
        formula = " * ".join(axis.formula for axis in self.axes if axis.formula != "1") or "1"
        known = multiple == 0 or (first.value is not None and second.value is not None)
        return Extent(formula, multiple if known else None, multiple)

    def admits(self, shape: Shape | None) -> bool:
        """False only if no values of the unknown sizes would make `shape` right."""
        if shape is None:
            return True
        if len(shape) == 2 and self.rule in (ShapeRule.MATRIX, ShapeRule.MATRIX_OR_FLAT):
            return all(axis.admits(size) for axis, size in zip(self.axes, shape, strict=True))
        ranks = {
            ShapeRule.MATRIX: (),
            ShapeRule.MATRIX_OR_FLAT: (1,),
            ShapeRule.ANY_MATRIX: (2,),
            ShapeRule.ANY: (len(shape),),
        }
        return len(shape) in ranks[self.rule] and may_hold(shape, self.count)

    def transposed(self) -> ScaleShape:
        return replace(self, axes=(self.axes[1], self.axes[0]))

    def __str__(self) -> str:
        first, second = self.axes
        if self.rule is ShapeRule.ANY:
            return "one element" if self.count.formula == "1" else f"{self._product()} elements"
        matrix = " = ".join(dict.fromkeys([f"[{first.formula}, {second.formula}]", f"[{first}, {second}]"]))
        return f"{matrix} or the same flattened" if self.rule is ShapeRule.MATRIX_OR_FLAT else matrix

    def _product(self) -> str:
        total = [] if self.count.value is None else [f"{self.count.value:,}"]
        return " = ".join(dict.fromkeys([self.count.formula, " * ".join(map(str, self.axes)), *total]))


def may_hold(shape: Shape, count: Extent) -> bool:
    known = math.prod(size for size in shape if size is not None)
    if None not in shape or known == 0:
        return count.admits(known)
    return count.value is None or count.value % known == 0


def scale_matrix(scale: Scale, rows_name: str, rows: int | None, k: int | None) -> ScaleShape:
    """The logical matrix of scales, padded as its layout demands: rows first, then blocks along K."""
    return ScaleShape(
        (
            _extent(rows_name, rows, scale.block_rows, scale.layout.row_multiple),
            _extent("K", k, scale.block_k, scale.layout.column_multiple),
        )
    )


def needed(scale: Scale, rows_name: str, rows: int | None, k: int | None) -> ScaleShape:
    """What `_scaled_mm_v2` takes for A, whose rows are named M, or for B, whose rows are named N."""
    matrix = scale_matrix(scale, rows_name, rows, k)
    if scale.layout is K_FIRST:
        return matrix.transposed()
    if scale.block_rows is None or scale.layout is not PLAIN:
        return replace(matrix, rule=ShapeRule.ANY)
    if scale.block_k is None and rows_name == "N":
        return replace(matrix.transposed(), rule=ShapeRule.ANY_MATRIX)
    return replace(matrix, rule=ShapeRule.MATRIX_OR_FLAT) if scale.dtype.low_precision else matrix


def _extent(name: str, size: int | None, block: int | None, multiple: int) -> Extent:
    if block is None:
        return Extent("1", 1)
    formula = name if block == 1 else f"ceil({name} / {block})"
    if multiple > 1:
        formula = f"round_up({formula}, {multiple})"
    return Extent(formula, None if size is None else round_up(ceil_div(size, block), multiple), multiple)


def shape_text(shape: Shape | None) -> str:
    return "unranked" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"

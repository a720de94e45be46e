"""A quantised operand: its elements, its scales, and how both may be made from a high-precision tensor."""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.formats.dtypes import DType
from scaledmm.formats.layouts import PLAIN, Index, Layout, ceil_div


@dataclass(frozen=True)
class Scale:
    """One scale for each block of an operand. A block size of None spans the whole axis."""

    dtype: DType
    block_rows: int | None
    block_k: int | None
    layout: Layout = PLAIN

    def grid(self, rows: Index, k: Index) -> tuple[Index, Index]:
        """The shape of the logical scale matrix of a [rows, k] operand."""
        return (
            1 if self.block_rows is None else ceil_div(rows, self.block_rows),
            1 if self.block_k is None else ceil_div(k, self.block_k),
        )

    def size(self, rows: Index, k: Index) -> Index:
        """How many elements the stored tensor has."""
        return self.layout.size(*self.grid(rows, k))

    def offset(self, row: Index, block: Index, rows: Index, k: Index) -> Index:
        """Where the scale of an operand's row and its `block`-th block along K is stored."""
        scale_row = row * 0 if self.block_rows is None else row // self.block_rows
        return self.layout.offset(scale_row, block, *self.grid(rows, k))


@dataclass(frozen=True)
class Quantiser:
    """How an operand's elements and plain-layout scales are made from a high-precision tensor."""

    rule: str  # a row of rules.RULES
    source: DType
    calibrated: bool = False  # whether the rule also takes one float32, such as a static or global scale


@dataclass(frozen=True)
class Operand:
    element: DType
    scale: Scale | None = None  # None for a high-precision operand
    global_scale: bool = False  # whether one float32 multiplies the whole operand as well
    constant: bool = False  # whether its elements and its block scales are known at compile time
    quantiser: Quantiser | None = None

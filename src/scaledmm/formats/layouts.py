"""Where entry (row, column) of a logical scale matrix lies in the flattened scale tensor.

A row is one block of an operand's rows (M for A, N for B), and a column is one block along K. The formulas use
only +, *, // and %, so that they serve Python integers, NumPy arrays and IR values alike.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Index = Any  # an int, an array of them, or an IR value


def ceil_div(size: Index, step: int) -> Index:
    return (size + (step - 1)) // step


def round_up(size: Index, step: int) -> Index:
    return ceil_div(size, step) * step


@dataclass(frozen=True, repr=False)
class Layout:
    name: str
    swizzle: int | None  # PyTorch's SwizzleType, if a call can ask for this layout by one
    row_multiple: int
    column_multiple: int
    formula: Callable[[Index, Index, Index, Index], Index]  # row, column, padded rows, padded columns

    def padded(self, rows: Index, columns: Index) -> tuple[Index, Index]:
        return round_up(rows, self.row_multiple), round_up(columns, self.column_multiple)

    def size(self, rows: Index, columns: Index) -> Index:
        """How many elements the tensor has, padding included."""
        padded_rows, padded_columns = self.padded(rows, columns)
        return padded_rows * padded_columns

    def offset(self, row: Index, column: Index, rows: Index, columns: Index) -> Index:
        return self.formula(row, column, *self.padded(rows, columns))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Callable[[str], Layout], tuple[str]]:
        """Quantised modules hold layouts, and a formula cannot be pickled."""
        return _named, (self.name,)


def _named(name: str) -> Layout:
    return LAYOUTS[name]


def _swizzle_32_4_4(r: Index, c: Index, rows: Index, columns: Index) -> Index:
    return (r // 128 * (columns // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def _swizzle_32_8(r: Index, c: Index, rows: Index, columns: Index) -> Index:
    return (r // 32 * (columns // 8) + c // 8) * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16


PLAIN = Layout("plain", 0, 1, 1, lambda r, c, rows, columns: r * columns + c)
SWIZZLE_32_4_4 = Layout("32_4_4", 1, 128, 4, _swizzle_32_4_4)
SWIZZLE_32_8 = Layout("32_8", 2, 32, 8, _swizzle_32_8)
SWIZZLE_MN_K4 = Layout("mn_k4", 3, 4, 4, lambda r, c, rows, columns: c // 4 * rows * 4 + r * 4 + c % 4)
K_FIRST = Layout("k_first", None, 1, 4, lambda r, c, rows, columns: c * rows + r)  # scales of 128 x 128 blocks

LAYOUTS = {layout.name: layout for layout in (PLAIN, SWIZZLE_32_4_4, SWIZZLE_32_8, SWIZZLE_MN_K4, K_FIRST)}

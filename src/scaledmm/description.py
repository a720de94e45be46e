"""The description of a matmul by its two operands, which every stage after the verifier works from.

Both operands are [rows, K], so the result is

    cast((decode(a) * scale_a) @ (decode(b) * scale_b).T * global_a * global_b + bias)
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

from scaledmm.dtypes import F32, DType
from scaledmm.layouts import PLAIN, Index, Layout, ceil_div


@dataclass(frozen=True)
class Scale:
    """One scale for each block of an operand. A block size of None spans the whole axis."""

    dtype: DType
    block_rows: int | None
    block_k: int | None
    layout: Layout = PLAIN

    def grid(self, rows: Index, k: int) -> tuple[Index, int]:
        """The shape of the logical scale matrix of a [rows, k] operand."""
        return (
            1 if self.block_rows is None else ceil_div(rows, self.block_rows),
            1 if self.block_k is None else ceil_div(k, self.block_k),
        )

    def size(self, rows: Index, k: int) -> Index:
        """How many elements the stored tensor has."""
        return self.layout.size(*self.grid(rows, k))

    def offset(self, row: Index, block: Index, rows: Index, k: int) -> Index:
        """Where the scale of an operand's row and its `block`-th block along K is stored."""
        scale_row = row * 0 if self.block_rows is None else row // self.block_rows
        return self.layout.offset(scale_row, block, *self.grid(rows, k))


@dataclass(frozen=True)
class Quantiser:
    """How an operand's elements and plain-layout scales are made from a wide tensor."""

    rule: str  # a row of quantisers.RULES
    source: DType
    calibrated: bool = False  # whether the rule also takes one float32, such as a static or global scale


@dataclass(frozen=True)
class Operand:
    element: DType
    scale: Scale | None = None  # None for a wide operand
    global_scale: bool = False  # whether one float32 multiplies the whole operand as well
    constant: bool = False  # whether its elements and its block scales are known at compile time
    quantiser: Quantiser | None = None


class Role(enum.StrEnum):
    """What an argument of a matmul is for."""

    A = "a"
    A_SCALE = "a_scale"
    A_CALIBRATION = "a_calibration"
    A_GLOBAL = "a_global"
    B = "b"
    B_SCALE = "b_scale"
    B_GLOBAL = "b_global"
    BIAS = "bias"

    @property
    def of_a(self) -> bool:
        """Whether it goes with A and its M rows. The others, the bias too, go with B and its N."""
        return self.startswith("a")


SIDES = ((Role.A, Role.A_SCALE, Role.A_GLOBAL), (Role.B, Role.B_SCALE, Role.B_GLOBAL))


@dataclass(frozen=True)
class Argument:
    """A tensor as a kernel receives it. None is a size that only the call knows."""

    dtype: DType
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class Matmul:
    """Equal descriptions share one function. M and N are None when dynamic; K counts values, not bytes."""

    a: Operand
    b: Operand
    m: int | None
    n: int | None
    k: int
    result: DType
    bias: DType | None = None
    fast_accum: bool = False

    @property
    def arguments(self) -> dict[Role, Argument]:
        """The arguments in order. Elements are [rows, stored K]; all else is flat. Only A may have a quantiser."""
        found: dict[Role, Argument | None] = {
            Role.A: self._elements(self.a, self.m),
            Role.A_SCALE: self._scales(self.a, self.m),
            Role.A_CALIBRATION: _ONE_FLOAT if self.a.quantiser and self.a.quantiser.calibrated else None,
            Role.A_GLOBAL: _ONE_FLOAT if self.a.global_scale else None,
            Role.B: self._elements(self.b, self.n),
            Role.B_SCALE: self._scales(self.b, self.n),
            Role.B_GLOBAL: _ONE_FLOAT if self.b.global_scale else None,
            Role.BIAS: Argument(self.bias, (self.n,)) if self.bias else None,
        }
        return {role: argument for role, argument in found.items() if argument}

    @property
    def is_empty(self) -> bool:
        return 0 in (self.m, self.n, self.k)

    def operand(self, role: Role) -> Operand:
        return self.a if role.of_a else self.b

    def without_quantiser(self) -> Matmul:
        """The matmul that is left once A has been quantised."""
        return replace(self, a=replace(self.a, quantiser=None))

    def _elements(self, operand: Operand, rows: int | None) -> Argument:
        dtype = operand.quantiser.source if operand.quantiser else operand.element
        return Argument(dtype, (rows, self.k // dtype.per_byte))

    def _scales(self, operand: Operand, rows: int | None) -> Argument | None:
        scale = operand.scale
        if scale is None or operand.quantiser:
            return None
        unknown = rows is None and scale.block_rows is not None
        return Argument(scale.dtype, (None if unknown else scale.size(rows, self.k),))


_ONE_FLOAT = Argument(F32, (1,))

"""The description of a matmul by its two operands, which every stage after the verifier works from.

Both operands are [rows, K], so the result is

    cast((decode(a) * scale_a) @ (decode(b) * scale_b).T * global_a * global_b + bias)
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import Any

from scaledmm.formats.dtypes import F32, DType
from scaledmm.formats.operands import Operand, Quantiser, Scale
from scaledmm.formats.recipes import layout_name, pair_name
from scaledmm.ops.description import Argument, Description

V1, V2 = "aten._scaled_mm", "aten._scaled_mm_v2"
PIECE = 256  # values along a dynamic K that are summed at once: whole blocks of every recipe


class Role(enum.StrEnum):
    """What an argument of a matmul is for."""

    A = "a"
    A_SCALE = "a_scale"
    A_CALIBRATION = "a_calibration"
    A_GLOBAL = "a_global"
    B = "b"
    B_SCALE = "b_scale"
    B_CALIBRATION = "b_calibration"
    B_GLOBAL = "b_global"
    BIAS = "bias"

    @property
    def of_a(self) -> bool:
        """Whether it goes with A and its M rows. The others, the bias too, go with B and its N."""
        return self.startswith("a")


SIDES = ((Role.A, Role.A_SCALE, Role.A_GLOBAL), (Role.B, Role.B_SCALE, Role.B_GLOBAL))
QUANTISED_SIDES = ((Role.A, Role.A_SCALE, Role.A_CALIBRATION), (Role.B, Role.B_SCALE, Role.B_CALIBRATION))


@dataclass(frozen=True)
class Matmul(Description):
    """M and N are None when dynamic; K counts values, not bytes."""

    a: Operand
    b: Operand
    m: int | None
    n: int | None
    k: int
    result: DType
    bias: DType | None = None
    fast_accum: bool = False
    dynamic_k: bool = False  # if so, `k` is the length of the pieces in which K is summed
    extreme_scales: bool = False  # whether an element times its E8M0 scale may not fit the type that a GPU decodes to

    @property
    def arguments(self) -> dict[Role, Argument]:
        """The arguments in order. Elements are [rows, stored K]; all else is flat."""
        found: dict[Role, Argument | None] = {
            Role.A: self._elements(self.a, self.m),
            Role.A_SCALE: self._scales(self.a, self.m),
            Role.A_CALIBRATION: _ONE_FLOAT if self.a.quantiser and self.a.quantiser.calibrated else None,
            Role.A_GLOBAL: _ONE_FLOAT if self.a.global_scale else None,
            Role.B: self._elements(self.b, self.n),
            Role.B_SCALE: self._scales(self.b, self.n),
            Role.B_CALIBRATION: _ONE_FLOAT if self.b.quantiser and self.b.quantiser.calibrated else None,
            Role.B_GLOBAL: _ONE_FLOAT if self.b.global_scale else None,
            Role.BIAS: Argument(self.bias, (self.n,)) if self.bias else None,
        }
        return {role: argument for role, argument in found.items() if argument}

    def summary(self) -> dict[str, Any]:
        sizes = {"m": self.m, "n": self.n, "k": None if self.dynamic_k else self.k}
        return {"recipe": recipe_name(self), **sizes, "layout": layout_name(self.a, self.b)}

    @property
    def is_empty(self) -> bool:
        return 0 in (self.m, self.n, self.k)

    @property
    def piece(self) -> Matmul:
        if not self.dynamic_k:
            return self
        return replace(self, a=_of_piece(self.a), b=_of_piece(self.b), result=F32, bias=None, dynamic_k=False)

    @property
    def meaning(self) -> Matmul:
        a, b = (replace(operand, constant=False) for operand in (self.a, self.b))
        return replace(self, a=a, b=b, fast_accum=False, extreme_scales=False)

    def with_dynamic_k(self) -> Matmul:
        return replace(self, k=PIECE, dynamic_k=True)

    def with_quantiser(self, quantiser: Quantiser, role: Role = Role.A) -> Matmul:
        operand = replace(self.operand(role), quantiser=quantiser)
        return replace(self, a=operand) if role.of_a else replace(self, b=operand)

    def operand(self, role: Role) -> Operand:
        return self.a if role.of_a else self.b

    def without_quantiser(self) -> Matmul:
        return replace(self, a=replace(self.a, quantiser=None), b=replace(self.b, quantiser=None))

    def _elements(self, operand: Operand, rows: int | None) -> Argument:
        dtype = operand.quantiser.source if operand.quantiser else operand.element
        return Argument(dtype, (rows, None if self.dynamic_k else dtype.stored_size(self.k)))

    def _scales(self, operand: Operand, rows: int | None) -> Argument | None:
        scale = operand.scale
        if scale is None or operand.quantiser:
            return None
        unknown = (rows is None and scale.block_rows) or (self.dynamic_k and scale.block_k)
        return Argument(scale.dtype, (None if unknown else scale.size(rows, self.k),))


_ONE_FLOAT = Argument(F32, (1,))


def _of_piece(operand: Operand) -> Operand:
    scale = operand.scale
    scale = Scale(scale.dtype, 1, scale.block_k) if scale and scale.block_k else scale
    return Operand(operand.element, scale, operand.global_scale)


def recipe_name(matmul: Matmul) -> str:
    """What users call a matmul's format, such as `MXFP4`, `1x128/128x128` or `NVFP4 weight-only`."""
    return pair_name(matmul.a, matmul.b)

"""Each way to scale an operand, as a function from the stored scales to the operand's Factor."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from scaledmm.errors import InvalidProgramError, UnsupportedProgramError
from scaledmm.reference import floats
from scaledmm.reference.product import Factor
from scaledmm.reference.swizzles import SWIZZLES


@dataclass(frozen=True)
class ScaledOperand:
    """One operand of a call, as [rows, stored K], with its first scale."""

    name: str  # the scale's argument
    elements: Tensor
    scale: Tensor
    k: int = 0
    swizzle: int = 0

    @property
    def rows(self) -> int:
        return len(self.elements)

    def blocks(self, size: int) -> int:
        return math.ceil(self.k / size)

    def stored(self, dtype: torch.dtype, *shapes: tuple[int, ...]) -> Tensor:
        """The scale in float64, once it is known to have this dtype and, if any are given, one of these shapes."""
        if self.scale.dtype != dtype:
            raise InvalidProgramError(f"{self.name} is {self.scale.dtype}; this recipe takes {dtype}")
        if shapes and tuple(self.scale.shape) not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise InvalidProgramError(f"{self.name} has shape {list(self.scale.shape)}; it must be {wanted}")
        return floats.widen(self.scale)

    def counted(self, dtype: torch.dtype, count: int) -> Tensor:
        stored = self.stored(dtype)
        if stored.numel() != count:
            raise InvalidProgramError(f"{self.name} has {stored.numel()} elements; it must have {count}")
        return stored


def per_tensor(side: ScaledOperand) -> Factor:
    return Factor(side.elements, side.counted(torch.float32, 1).reshape(1, 1).expand(side.rows, 1))


def per_row(side: ScaledOperand) -> Factor:
    return Factor(side.elements, side.stored(torch.float32, (side.rows, 1)))


def per_column(side: ScaledOperand) -> Factor:
    if side.scale.shape != (1, side.rows) and side.scale.dim() == 2 and side.scale.numel() == side.rows:
        raise UnsupportedProgramError(f"{side.name} has shape {list(side.scale.shape)}; reshape it to [1, {side.rows}]")
    return Factor(side.elements, side.stored(torch.float32, (1, side.rows)).T)


def per_1x128(side: ScaledOperand) -> Factor:
    return Factor(side.elements, side.stored(torch.float32, (side.rows, side.blocks(128))), 128)


def per_128x128(side: ScaledOperand) -> Factor:
    blocks = side.blocks(128)
    stored = side.stored(torch.float32, (blocks + -blocks % 4, math.ceil(side.rows / 128)))
    return Factor(side.elements, stored[:blocks].T.repeat_interleave(128, 0)[: side.rows], 128)


def per_1x32(side: ScaledOperand) -> Factor:
    return _laid_out(side, floats.E8M0, 32)


def per_packed_1x128(side: ScaledOperand) -> Factor:
    return _laid_out(side, floats.E8M0, 128)


def per_1x16(side: ScaledOperand) -> Factor:
    return _laid_out(side, torch.float8_e4m3fn, 16)


def with_second_level(factor: Factor, side: ScaledOperand, scale: Tensor) -> Factor:
    second = per_tensor(replace(side, name=f"{side.name}[1]", scale=scale))
    assert factor.scales is not None and second.scales is not None
    return replace(factor, scales=factor.scales * second.scales)


def _laid_out(side: ScaledOperand, dtype: torch.dtype, block: int) -> Factor:
    swizzle, grid = SWIZZLES[side.swizzle], (side.rows, side.blocks(block))
    if side.swizzle:
        stored = side.counted(dtype, math.prod(swizzle.padded(*grid)))
    else:
        stored = side.stored(dtype, grid, (math.prod(grid),))
    return Factor(side.elements, swizzle.undo(stored, *grid), block)

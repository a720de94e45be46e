"""How a block's sum is multiplied by its scales.

Two scales must act as their product, although that product may lie outside float32. So each scale is decoded into
`parts` floats, in a form in which A's and B's combine without overflow.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from scaledmm import dtypes
from scaledmm.dtypes import DType
from scaledmm.ir.types import F32, I32
from scaledmm.ir.values import Value, fma, select
from scaledmm.lowering import codecs
from scaledmm.lowering.cpu.decoders import e4m3_scales
from scaledmm.lowering.cpu.isa import Isa
from scaledmm.lowering.exact import BIAS, INFINITY, MANTISSA_BITS, ONE

Sides = Sequence[Sequence[Value]]  # the parts of each operand that has block scales


@dataclass(frozen=True)
class Exponents:
    """E8M0 scales as their exponents, which add."""

    isa: Isa
    parts: ClassVar[int] = 1

    def decode(self, stored: Value, of_a: bool, gain: float = 1.0) -> list[Value]:
        code = stored.to(I32)
        return [select(code.eq(255), math.nan, code.to(F32, signed=True) + (math.log2(gain) - BIAS))]

    def add(self, total: Value, sums: Value, sides: Sides) -> Value:
        return total + self.isa.times_power_of_two(sums, functools.reduce(operator.add, (side[0] for side in sides)))


@dataclass(frozen=True)
class Factors:
    """A scale as one factor, or as two of about its square root. Each is multiplied by the other operand's first."""

    isa: Isa
    dtype: DType
    parts: int

    def decode(self, stored: Value, of_a: bool, gain: float = 1.0) -> list[Value]:
        scale = e4m3_scales(self.isa, stored) if self.dtype == dtypes.E4M3 else codecs.decode(stored, self.dtype)
        if self.parts == 1:
            return [scale * gain]
        # An odd exponent leaves its extra one in A's first factor but in B's second, so 2^127 * 2^127 stays finite.
        root = ((scale.bitcast(I32) & INFINITY) + (BIAS + of_a << MANTISSA_BITS)) >> 1 & INFINITY
        return [root.bitcast(F32) * gain, scale * (2 * ONE - root).bitcast(F32)]

    def add(self, total: Value, sums: Value, sides: Sides) -> Value:
        *first, last = (functools.reduce(operator.mul, factors) for factors in zip(*sides, strict=True))
        sums = functools.reduce(operator.mul, first, sums)
        return fma(sums, last, total) if self.isa.halves else sums * last + total


Scaling = Exponents | Factors


def scaling_for(dtype: DType, sides: int, isa: Isa) -> Scaling:
    if dtype == dtypes.E8M0 and isa.scalef:
        return Exponents(isa)
    return Factors(isa, dtype, 1 if sides == 1 or dtype == dtypes.E4M3 else 2)

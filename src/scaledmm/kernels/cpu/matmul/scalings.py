"""How a block's sum is multiplied by its scales.

Two scales must act as their product, although that product may lie outside float32. B's scale is decoded into one
float and A's into `parts` of them, in a form in which no step overflows or underflows unless the result does.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import ClassVar

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.ir.types import F32, I32
from scaledmm.ir.values import Value, select
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.isa import Isa
from scaledmm.kernels.cpu.matmul.decoders import e4m3_scales
from scaledmm.kernels.exact import BIAS, MANTISSA_BITS, magnitude

_SAFE_EXPONENT = 64  # a block's sum of low-precision floats, times 2^64 or 2^-64, is still a normal float32


@dataclass(frozen=True)
class Exponents:
    """E8M0 scales as their exponents, which add."""

    isa: Isa
    parts: ClassVar[int] = 1

    def decode(self, stored: Value, dtype: DType) -> Value:
        code = stored.to(I32)
        return select(code.eq(255), math.nan, code.to(F32, signed=True) - BIAS)

    def split(self, scale: Value, gain: float) -> list[Value]:
        return [scale + math.log2(gain)]

    def add(self, total: Value, sums: Value, a: Sequence[Value], b: Sequence[Value]) -> Value:
        return total + self.isa.times_power_of_two(sums, functools.reduce(operator.add, [*a, *b]))


@dataclass(frozen=True)
class Factors:
    """Scales as numbers. A sum is multiplied by as much of A's as is safe, then by B's, then by the rest of A's."""

    isa: Isa
    parts: int

    def decode(self, stored: Value, dtype: DType) -> Value:
        return e4m3_scales(self.isa, stored) if dtype == dtypes.E4M3 else codecs.decode(stored, dtype)

    def split(self, scale: Value, gain: float) -> list[Value]:
        if self.parts == 1:
            return [scale * gain]
        least, most = (BIAS + exponent << MANTISSA_BITS for exponent in (-_SAFE_EXPONENT, _SAFE_EXPONENT))
        safe = magnitude(scale).max(least).min(most).bitcast(F32)
        return [safe * gain, scale / safe]

    def add(self, total: Value, sums: Value, a: Sequence[Value], b: Sequence[Value]) -> Value:
        *first, last = *a[:1], *b, *a[1:]
        return self.isa.multiply_add(functools.reduce(operator.mul, first, sums), last, total)


BlockScaling = Exponents | Factors


def scaling_for(types: Set[DType], isa: Isa) -> BlockScaling:
    """`types` are those of both operands' block scales. One of E4M3 is so near 1 that the other needs no splitting."""
    return Exponents(isa) if types == {dtypes.E8M0} and isa.scalef else Factors(isa, 1 if dtypes.E4M3 in types else 2)

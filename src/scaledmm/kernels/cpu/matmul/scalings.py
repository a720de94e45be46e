"""How a block's sum is multiplied by its scales.

Two scales must act as their product, although that product may lie outside float32. B's scale is decoded into one
float and A's into `parts` of them, in a form in which no step overflows or underflows unless the result does.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.ir.types import F32, I32
from scaledmm.ir.values import Value, select
from scaledmm.kernels import codecs, exact
from scaledmm.kernels.cpu.isa import Isa
from scaledmm.kernels.cpu.matmul.decoders import e4m3_scales
from scaledmm.kernels.exact import BIAS, MANTISSA_BITS, magnitude

_SAFE_EXPONENT = 64  # a block's sum of low-precision floats, times 2^64 or 2^-64, is still a normal float32


@dataclass(frozen=True)
class Exponents:
    """E8M0 scales as their exponents, which add. A float scale of A has a second part, its significand.

    On AMD's cores, only that part takes a unit that the sums need too.
    """

    isa: Isa
    parts: int

    def decode(self, stored: Value, dtype: DType) -> Value:
        if dtype != dtypes.E8M0:
            return codecs.decode(stored, dtype)
        code = stored.to(I32)
        return select(code.eq(255), math.nan, code.to(F32, signed=True) - BIAS)

    def split(self, scale: Value, gain: float) -> list[Value]:
        if self.parts == 1:
            return [scale + math.log2(gain)]
        significand, exponent = exact.split(scale)
        return [exponent.to(F32, signed=True) + math.log2(gain), significand]

    def add(self, total: Value, sums: Value, a: Sequence[Value], b: Sequence[Value]) -> Value:
        scaled = self.isa.times_power_of_two(sums, functools.reduce(operator.add, [*a[:1], *b]))
        return self.isa.multiply_add(scaled, a[1], total) if a[1:] else total + scaled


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


def scaling_for(a: DType | None, b: DType | None, isa: Isa, rows_are_lifted: bool) -> BlockScaling:
    """Of the types of the block scales. A's needs no splitting beside one of E4M3, which is so near 1, or alone."""
    if isa.scalef and {a, b} <= {dtypes.E8M0, None}:
        return Exponents(isa, 1)
    if isa.scalef and (a, b) == (dtypes.F32, dtypes.E8M0):
        return Exponents(isa, 2)
    return Factors(isa, 1 if dtypes.E4M3 in (a, b) or (b is None and rows_are_lifted) else 2)

"""The vector arithmetic of a softmax."""

from __future__ import annotations

import math

from scaledmm.ir import vectors
from scaledmm.ir.types import F32, I32
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels.cpu.isa import Isa
from scaledmm.kernels.exact import BIAS, MANTISSA_BITS

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first times a small integer is exact
_ROUNDER = 1.5 * 2**MANTISSA_BITS + BIAS  # adding it leaves a whole number, plus the bias, in the low bits
_LEAST = -87.0  # below it, exp is no normal float32
# A minimax polynomial for exp on [-ln 2 / 2, ln 2 / 2], from its highest term down.
_POLYNOMIAL = (0.0013814613, 0.0083687101, 0.0416683874, 0.1666652069, 0.4999999345, 1.0, 1.0)


def exp_of_nonpositive(isa: Isa, x: Value, gain: int = 0) -> Value:
    """Times 2^gain, within one and a half last places. NaN stays NaN, and a subnormal result is 0."""

    def multiply_add(x: Value, y: Value | float, addend: Value | float) -> Value:
        return isa.multiply_add(x, as_value(y, x.type), as_value(addend, x.type))

    rounded = multiply_add(x, math.log2(math.e), _ROUNDER + gain)
    whole = rounded - (_ROUNDER + gain)
    rest = multiply_add(whole, -_LN2_LOW, multiply_add(whole, -_LN2_HIGH, x))
    power = as_value(_POLYNOMIAL[0], x.type)
    for coefficient in _POLYNOMIAL[1:]:
        power = multiply_add(power, rest, coefficient)
    return select(x < _LEAST - gain * math.log(2), 0.0, power * (rounded.bitcast(I32) << MANTISSA_BITS).bitcast(F32))


def larger(x: Value, largest: Value) -> Value:
    """One instruction, which passes over a NaN in `x`. That NaN still spoils its row through its exponential."""
    return select(x > largest, x, largest)


def largest_lane(values: Value) -> Value:
    """In every lane."""
    lanes = vectors.lanes_of(values)
    for step in range(lanes.bit_length() - 1):
        values = larger(vectors.shuffle(values, (lane ^ 1 << step for lane in range(lanes))), values)
    return values

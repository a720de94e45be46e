"""The arithmetic of each quantiser, on scalars and vectors alike. To quantise a block of float32 values:

    largest = max(magnitude(x) for x in block)          # an integer maximum, from 0
    stored, factor = block_scale(quantiser, largest, calibration)
    codes = [element_code(quantiser, x, factor) for x in block]

The arguments of one call have one shape. The bytes are eager's for every input, whether or not the hardware flushes
subnormals, except for the FP4 codes of a block whose scale is NaN. Where it is known not to, they take fewer steps.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from scaledmm.formats.dtypes import E4M3, DType
from scaledmm.formats.operands import Quantiser
from scaledmm.formats.rules import BY_EXPONENT, Method, Rule, rule_of
from scaledmm.ir.types import F32, I8, I32
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels import codecs, exact
from scaledmm.kernels.codecs import NAN_SCALE
from scaledmm.kernels.exact import BIAS, LEAST_NORMAL, LIFT, MANTISSA_BITS, magnitude

__all__ = ["block_scale", "element_code", "magnitude"]


def block_scale(
    quantiser: Quantiser, largest: Value, calibration: Value | None = None, may_flush: bool = True
) -> tuple[Value, Value]:
    """A block's scale as it is stored (i8 or f32), and the float32 factor that `element_code` takes."""
    rule = rule_of(quantiser)
    block = _Block(rule, quantiser.source, largest.bitcast(F32), calibration, may_flush)
    return _METHODS[rule.method].scale(block)


def element_code(quantiser: Quantiser, x: Value, factor: Value, may_flush: bool = True) -> Value:
    """An element's code, in the low bits of an i8."""
    rule = rule_of(quantiser)
    apply = _METHODS[rule.method].apply
    scaled = apply(x, factor) if may_flush else _AS_IN_IEEE.get(apply, apply)(x, factor)
    return codecs.encode(scaled if rule.element.saturates else scaled.max(-rule.top).min(rule.top), rule.element)


@dataclass(frozen=True)
class _Block:
    rule: Rule
    source: DType
    largest: Value
    calibration: Value | None
    may_flush: bool

    @property
    def g(self) -> Value:
        assert self.calibration is not None
        return self.calibration

    def ratio(self) -> Value:
        return exact.divide(self.largest, self.rule.top) if self.may_flush else self.largest / self.rule.top


# Results below 2^-60 round to a zero code, so these two need not be exact there, which keeps them short.
def _divided(x: Value, divisor: Value) -> Value:
    tiny = exact.is_tiny(divisor)
    return select(tiny, exact.lift(x), x) / select(tiny, exact.lift(divisor), divisor)


def _multiplied(x: Value, factor: Value) -> Value:
    huge = magnitude(factor) > BIAS + LIFT << MANTISSA_BITS
    return select(huge, exact.lift(x), x) * select(huge, factor * 2.0**-LIFT, factor)


_AS_IN_IEEE: dict[object, Callable[[Value, Value], Value]] = {_divided: operator.truediv, _multiplied: operator.mul}


def _multiplied_by_half(x: Value, factor: Value) -> Value:
    return _multiplied(x, factor) * 0.5


def _static(block: _Block) -> tuple[Value, Value]:
    return block.g, block.g


def _ratio(block: _Block) -> tuple[Value, Value]:
    ratio = block.ratio()
    scale = select(exact.is_zero(ratio), block.rule.zero_scale, ratio)
    return scale, scale


def _rounded_ratio(block: _Block) -> tuple[Value, Value]:
    scale = codecs.round_to(block.ratio(), block.source)
    return scale, scale


def _bounded_ratio(block: _Block) -> tuple[Value, Value]:
    bounded = block.largest.max(1e-12).min(block.g)
    scale = select(exact.is_nan(block.largest), math.nan, exact.divide(bounded, block.rule.top))
    return scale, scale


def _power_of_two_ratio(block: _Block) -> tuple[Value, Value]:
    """Any bit of the significand carries into the exponent."""
    bits = exact.divide(block.largest.max(1e-4), block.rule.top).bitcast(I32)
    rounded = ((bits + (LEAST_NORMAL - 1)) >> MANTISSA_BITS << MANTISSA_BITS).bitcast(F32)
    scale = select(exact.is_nan(block.largest), math.nan, rounded)
    return scale, scale


def _power_of_two(block: _Block) -> tuple[Value, Value]:
    """The exponent of the largest magnitude, plus one from the rule's significand on."""
    carry = round((2 - block.rule.rounds_up_from) * LEAST_NORMAL)
    exponent = (block.largest.bitcast(I32) + carry) >> MANTISSA_BITS
    code = (exponent - math.floor(math.log2(block.rule.top))).max(0)
    factor = exact.power_of_two(BIAS - code.max(block.rule.least_divisor + BIAS))
    nan = exact.is_nan(block.largest)
    return select(nan, NAN_SCALE, code).to(I8), select(nan, 0.0, factor)


def _ratio_ceil(block: _Block) -> tuple[Value, Value]:
    """The factor is doubled, since 2^-127 is subnormal. torchao does not scale a block whose code is 0."""
    significand, exponent = exact.split(block.ratio())
    # Just above a power of two, the float32 logarithm rounds down to the integer. This line is its tangent there.
    floor = exponent.to(F32, signed=True)
    above = floor + (significand - 1.0) * math.log2(math.e) > floor
    code = (exponent + above.to(I32) + BIAS).max(0).min(254)
    factor = select(code.eq(0), 2.0, exact.power_of_two(BIAS + 1 - code))
    nan = exact.is_nan(block.largest)
    return select(nan, NAN_SCALE, code).to(I8), select(nan, math.nan, factor)


def _fitting(block: _Block) -> tuple[Value, Value]:
    """The rule of Arm's reference model. The OCP's is one binade lower where rounding overflows."""
    largest, encoding = block.largest.bitcast(I32), block.rule.element.encoding
    kept_bits = encoding.mantissa_bits if encoding else 6  # those of a byte below its highest one and its sign
    significand, exponent = math.frexp(block.rule.top)
    room = int((1 - significand) * (2 << kept_bits)) - 1  # codes of the top binade that lie above the largest value
    code = (exact.round_off(largest, MANTISSA_BITS - kept_bits) + room >> kept_bits) - (exponent - 1)
    if exponent == 1:  # then the least scale is that of subnormals, whose leading one lies a place lower
        code = select(
            largest < LEAST_NORMAL, exact.round_off(largest, MANTISSA_BITS - 1 - kept_bits) >> kept_bits + 1, code
        )
    code = select((largest >> MANTISSA_BITS).eq(NAN_SCALE), NAN_SCALE, code.max(0).min(NAN_SCALE - 1))
    return code.to(I8), code.to(F32, signed=True)


def _divided_by_halves(x: Value, code: Value) -> Value:
    """The factor is the scale's code, since neither every scale nor every reciprocal is a normal float32."""
    first, second = codecs.halves(code.to(I32, signed=True))
    return x / first / second


def _e4m3(value: Value) -> tuple[Value, Value]:
    code = codecs.encode(value, E4M3)
    return code, codecs.decode(code, E4M3)


def _nv_reciprocal(block: _Block) -> tuple[Value, Value]:
    if block.calibration is None:
        code, scale = _e4m3((block.largest / block.rule.top).max(2.0**-6))
        return code, 1.0 / scale
    code, scale = _e4m3(_divided(block.ratio(), block.g).max(2.0**-6))
    return code, exact.divide(exact.divide(as_value(1.0, scale.type), block.g), scale)


def _nv_divided(block: _Block) -> tuple[Value, Value]:
    wanted = _multiplied(block.ratio(), block.g)
    code, scale = _e4m3(select(wanted <= 2.0**-10, 0.125, wanted))
    return code, exact.divide(scale, block.g)


def _nv_multiplied(block: _Block) -> tuple[Value, Value]:
    wanted = _divided(block.largest, exact.multiply(block.g, block.rule.top)).max(2.0**-9)
    code, scale = _e4m3(select(exact.is_zero(block.largest), 1.0, wanted))
    return code, exact.multiply(scale, block.g)


@dataclass(frozen=True)
class _Arithmetic:
    scale: Callable[[_Block], tuple[Value, Value]]
    apply: Callable[[Value, Value], Value]


_METHODS = {
    Method.STATIC: _Arithmetic(_static, _divided),
    Method.RATIO: _Arithmetic(_ratio, _divided),
    Method.ROUNDED_RATIO: _Arithmetic(_rounded_ratio, _divided),
    Method.BOUNDED_RATIO: _Arithmetic(_bounded_ratio, _divided),
    Method.POWER_OF_TWO_RATIO: _Arithmetic(_power_of_two_ratio, _divided),
    **dict.fromkeys(BY_EXPONENT, _Arithmetic(_power_of_two, _multiplied)),
    Method.MX_RATIO_CEIL: _Arithmetic(_ratio_ceil, _multiplied_by_half),
    Method.MX_FITTING: _Arithmetic(_fitting, _divided_by_halves),
    Method.NV_RECIPROCAL: _Arithmetic(_nv_reciprocal, _multiplied),
    Method.NV_DIVIDED: _Arithmetic(_nv_divided, _divided),
    Method.NV_MULTIPLIED: _Arithmetic(_nv_multiplied, _divided),
}

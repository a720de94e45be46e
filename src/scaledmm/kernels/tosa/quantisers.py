"""The quantisers in TOSA.

Elements times scales are eager's values. A block for which those overflow float32 becomes NaN or infinite.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.formats.operands import Quantiser
from scaledmm.formats.recipes import MX_SCALE
from scaledmm.formats.rules import BY_EXPONENT, RULES, Method, Rule
from scaledmm.ir import tosa
from scaledmm.ir.values import Value, emit
from scaledmm.kernels.tosa import arithmetic
from scaledmm.kernels.tosa.arithmetic import Numbers, divide, divide_by_number

_LEAST_E8M0 = 2.0**-127


@dataclass(frozen=True)
class _Blocks:
    rule: Rule
    source: DType
    x: Numbers  # [rows, blocks, block]
    largest: Numbers
    g: Numbers

    @property
    def unit(self) -> float:
        """MX scales come times this, half the top power of two, so that none is subnormal or infinite."""
        return 2.0 ** (math.floor(math.log2(self.rule.top)) - 1)

    def ratio(self) -> Numbers:
        return divide_by_number(self.largest, self.rule.top)


# A method gives the scales and the scaled values.
_Method = Callable[[_Blocks], tuple[Numbers, Numbers]]


def stored_element(quantiser: Quantiser) -> DType:
    """TOSA can make FP4 only under E8M0 scales, and no fnuz type at all. Those and int8 elements stay float32."""
    rule = RULES[quantiser.rule]
    return rule.element.in_tosa if rule.scale == MX_SCALE or rule.element in tosa.ORDINARY_FP8 else dtypes.F32


def quantise(quantiser: Quantiser, x: Value, calibration: Value | None, successor: bool) -> list[Value]:
    """The elements of `x` [1, M, K], and then their scales, unless the elements' type carries them."""
    rule, rows, k = RULES[quantiser.rule], tosa.size(x, 1), x.type.shape[2] or 0
    if rule.method is Method.MX_FITTING:  # TOSA's own, which takes no float16
        return _block_scaled(
            tosa.cast(x, dtypes.F32) if quantiser.source == dtypes.F16 else x, rule.element.in_tosa, successor
        )
    block = rule.scale.block_k or k
    values = Numbers(tosa.reshape(tosa.cast(x, dtypes.F32), [rows, k // block, block]))
    largest = values.apply("abs").largest(2)
    largest = largest if rule.scale.block_rows else largest.largest(0)
    g = values.like(1.0) if calibration is None else Numbers(calibration)
    blocks = _Blocks(rule, quantiser.source, values, largest, g)
    scales, scaled = _METHODS[rule.method](blocks)
    elements = arithmetic.rounded_to(scaled, rule.element)
    if rule.scale == MX_SCALE:
        dequantised = elements * (1 / blocks.unit) * scales
        return _block_scaled(tosa.reshape(dequantised.value, [1, rows, k]), rule.element, successor)
    return [
        tosa.cast(tosa.reshape(elements.value, [1, rows, k]), stored_element(quantiser)),
        tosa.cast(tosa.reshape(scales.value, [1, rows if rule.scale.block_rows else 1, k // block]), rule.scale.dtype),
    ]


def _block_scaled(values: Value, element: DType, successor: bool) -> list[Value]:
    """Only this cast makes E8M0 and FP4. It picks its own scales, but is exact on values that are quantised already."""
    if successor:
        return [emit("tosa.cast", [values], values.type.holding(tosa.block_scaled(element)))]
    return list(tosa.cast_to_block_scaled(values, element))


def _dividing(scale: Callable[[_Blocks], Numbers]) -> _Method:
    def method(blocks: _Blocks) -> tuple[Numbers, Numbers]:
        scales = scale(blocks)
        return scales, divide(blocks.x, scales)

    return method


def _ratio(blocks: _Blocks) -> Numbers:
    ratio = blocks.ratio()
    return ratio.eq(0).choose(blocks.rule.zero_scale, ratio)


def _bounded_ratio(blocks: _Blocks) -> Numbers:
    return divide_by_number(blocks.largest.max(1e-12).min(blocks.g), blocks.rule.top)


def _power_of_two_ratio(blocks: _Blocks) -> Numbers:
    ratio = divide_by_number(blocks.largest.max(1e-4), blocks.rule.top)
    factor, inverse = arithmetic.moderators(ratio)
    return arithmetic.power_above(ratio * factor) * inverse


def _power_of_two(blocks: _Blocks) -> tuple[Numbers, Numbers]:
    """The exponent of the largest magnitude, plus one from the rule's significand on."""
    factor, inverse = arithmetic.moderators(blocks.largest)
    size = blocks.largest * factor
    below = arithmetic.power_below(size)
    scales = _in_range((below * blocks.rule.rounds_up_from).if_above(size, below * 0.5, below) * inverse, blocks)
    return scales, blocks.x * _reciprocal(scales, blocks).min(2.0**-blocks.rule.least_divisor)


def _ratio_ceil(blocks: _Blocks) -> tuple[Numbers, Numbers]:
    """Just above a power of two, torchao's float32 logarithm rounds down. It does not scale by the least scale."""
    ratio = blocks.ratio().max(_LEAST_E8M0)
    factor, inverse = arithmetic.moderators(ratio)
    size = ratio * factor
    below, log2_e = arithmetic.power_below(size), math.log2(math.e)
    exponent = ((below.apply("log") - factor.apply("log")) * log2_e + 0.5).apply("floor")
    logarithm = exponent + (size * below.apply("reciprocal") - 1.0) * log2_e
    scales = _in_range(logarithm.if_above(exponent, below * 2.0, below) * blocks.unit * inverse, blocks)
    return scales, blocks.x * scales.if_above(_LEAST_E8M0 * blocks.unit, _reciprocal(scales, blocks), 1.0)


def _in_range(scales: Numbers, blocks: _Blocks) -> Numbers:
    return scales.max(_LEAST_E8M0 * blocks.unit).min(2.0**127)


def _reciprocal(scales: Numbers, blocks: _Blocks) -> Numbers:
    factor = scales.if_above(1.0, 0.5, 1.0)  # the reciprocal of the largest would be subnormal
    return (scales * factor).apply("reciprocal") * (factor * blocks.unit)


def _e4m3(x: Numbers) -> Numbers:
    return arithmetic.rounded_to(x, dtypes.E4M3)


def _nv_reciprocal(blocks: _Blocks) -> tuple[Numbers, Numbers]:
    ratio, inverse = blocks.ratio(), blocks.g
    if blocks.rule.calibrated:
        ratio, inverse = divide(ratio, blocks.g), divide(ratio.like(1.0), blocks.g)
    scales = _e4m3(ratio.max(2.0**-6))
    return scales, blocks.x * arithmetic.divide_moderate(inverse, scales)


def _nv_divided(blocks: _Blocks) -> tuple[Numbers, Numbers]:
    scales = _e4m3(blocks.g * blocks.ratio())
    scales = scales.eq(0).choose(0.125, scales)
    return scales, divide(blocks.x, divide(scales, blocks.g))


def _nv_multiplied(blocks: _Blocks) -> tuple[Numbers, Numbers]:
    wanted = divide(blocks.largest, blocks.g * blocks.rule.top).max(2.0**-9)
    scales = _e4m3(blocks.largest.eq(0).choose(1.0, wanted))
    return scales, divide(blocks.x, scales * blocks.g)


_METHODS: dict[Method, _Method] = {
    Method.STATIC: _dividing(lambda blocks: blocks.g),
    Method.RATIO: _dividing(_ratio),
    Method.ROUNDED_RATIO: _dividing(lambda blocks: blocks.ratio().through(blocks.source)),
    Method.BOUNDED_RATIO: _dividing(_bounded_ratio),
    Method.POWER_OF_TWO_RATIO: _dividing(_power_of_two_ratio),
    **dict.fromkeys(BY_EXPONENT, _power_of_two),
    Method.MX_RATIO_CEIL: _ratio_ceil,
    Method.NV_RECIPROCAL: _nv_reciprocal,
    Method.NV_DIVIDED: _nv_divided,
    Method.NV_MULTIPLIED: _nv_multiplied,
}

"""The graph that torchao's code for each rounding rule leaves in an exported program."""

from __future__ import annotations

import functools
import math
import sys
from dataclasses import dataclass

import torch
from torch import float32, int32, uint8

from scaledmm.formats.dtypes import E2M1
from scaledmm.formats.rules import Method, Rule
from scaledmm.importer.fusion.patterns import Pattern


@dataclass(frozen=True)
class Graph:
    x: Pattern
    calibration: Pattern
    elements: Pattern
    scales: Pattern


@functools.cache
def graph_of(rule: Rule, source: torch.dtype) -> Graph | None:
    """`source` is the type in which the magnitudes are taken. None if the rule is not torchao's."""
    if rule.method not in _METHODS:
        return None
    x, calibration = Pattern("any", source), Pattern("any", float32)
    largest = x.apply("abs").apply("amax", ..., ...)
    scales, scaled = _METHODS[rule.method](rule, x.view(float32), largest, calibration)
    elements = _fp4(scaled) if rule.element == E2M1 else scaled.to(getattr(torch, rule.element.name))
    return Graph(x, calibration, elements, scales)


def _where(condition: Pattern, if_true: Pattern | float, if_false: Pattern) -> Pattern:
    return condition.apply("where", if_true, if_false, dtype=if_false.dtype)


def _test(name: str, x: Pattern) -> Pattern:
    return x.apply(name, dtype=torch.bool)


def _saturated(rule: Rule, x: Pattern) -> Pattern:
    return x.apply("clamp", -rule.top, rule.top)


def _fp8(rule: Rule, x: Pattern, largest: Pattern, g: Pattern) -> tuple[Pattern, Pattern]:
    scales = (largest / rule.top).view(float32)
    return scales, _saturated(rule, x / scales.either(scales.apply("repeat_interleave", ..., ..., None)))


def _mx_by_exponent(rule: Rule, x: Pattern, largest: Pattern, g: Pattern) -> tuple[Pattern, Pattern]:
    assert rule.element.encoding is not None
    largest = largest.view(float32)
    if rule.method is Method.MX_EVEN:
        rounded = (largest.view(int32) + (1 << 22 - rule.element.encoding.mantissa_bits)) & 0xFF800000
        nan = Pattern("bits", float32, (0x7FC00000,))
        largest = _where(_test("isnan", largest), nan, rounded.view(float32))
    exponent = (largest.view(int32) >> 23 & 255) - 127
    if rule.method is Method.MX_CEIL:
        exponent += largest.view(int32) & 0x7FFFFF > 0
    code = (exponent - math.floor(math.log2(rule.top))).apply("clamp", -127, 128) + 127
    scales = _where(_test("isnan", largest), 255, code.to(uint8))
    scaled = x / (scales.to(int32) << 23).view(float32).apply("clamp", 2.0**-126, None)
    # The cast to E4M3 saturates by itself, as does the encoding of FP4. Whether E5M2 is clamped depends on the tracer.
    return scales, scaled.either(_saturated(rule, scaled)) if rule.element.saturates else _saturated(rule, scaled)


def _mx_by_ratio(rule: Rule, x: Pattern, largest: Pattern, g: Pattern) -> tuple[Pattern, Pattern]:
    ratio = largest.view(float32) / rule.top
    code = (ratio.apply("log2").apply("ceil").apply("clamp", -127, 127) + 127).to(uint8)
    scales = _where(_test("isnan", ratio), 255, _where(_test("isinf", ratio), 254, code))
    factor = (127 - scales.to(float32)).apply("exp2")
    for special, value in (0, 1.0), (254, 2.0**-127), (255, ratio):
        factor = _where(scales.eq(special), value, factor)
    return scales, _saturated(rule, x * factor)


def _nv(rule: Rule, x: Pattern, largest: Pattern, g: Pattern) -> tuple[Pattern, Pattern]:
    ratio = largest.view(float32) / rule.top
    scales = (ratio / g if rule.calibrated else ratio).apply("clamp", 2.0**-6, 448).to(torch.float8_e4m3fn)
    wide = scales.to(float32)
    return scales, _saturated(rule, x * (g.apply("reciprocal") / wide if rule.calibrated else wide.apply("reciprocal")))


def _fp4(x: Pattern) -> Pattern:
    sign = x.view(int32) & 0x80000000
    bits = x.view(int32) ^ sign
    large = bits.view(float32) >= 6
    small = large.apply("logical_not").apply("logical_and", bits.view(float32) < 1)
    normal = large.apply("logical_or", small).apply("logical_not")
    anchor = 149 << 23
    small_code = (bits.view(float32) + Pattern("bits", float32, (anchor,))).view(int32) - anchor
    normal_code = bits + ((1 << 21) - 1 - (126 << 23)) + (bits >> 22 & 1) >> 22
    code = _where(small, small_code.to(uint8), Pattern("full_like", uint8, (..., 7)))
    code = _where(normal, normal_code.to(uint8), code) | (sign >> 28).to(uint8) & 8
    even, odd = (code.apply("slice", 0, start, sys.maxsize, 2) for start in (0, 1))
    return even | odd << 4


_METHODS = {
    Method.ROUNDED_RATIO: _fp8,
    Method.MX_FLOOR: _mx_by_exponent,
    Method.MX_CEIL: _mx_by_exponent,
    Method.MX_EVEN: _mx_by_exponent,
    Method.MX_RATIO_CEIL: _mx_by_ratio,
    Method.NV_RECIPROCAL: _nv,
}

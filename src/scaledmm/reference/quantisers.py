"""The quantisers' arithmetic in plain torch ops, for eager runs."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from scaledmm.formats.dtypes import E2M1, DType
from scaledmm.formats.rules import Method, Rule
from scaledmm.reference import floats

Tensor = torch.Tensor
# Each method takes the rule, the blocks [rows, blocks, block], their largest magnitudes and the calibration.
# It returns the stored scales and the scaled values.
_Method = Callable[[Rule, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def quantise(x: Tensor, rule: Rule, calibration: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The elements [M, stored K] and the plain scales of `x` [M, K]. The last block of a row may be partial."""
    rows, k = x.shape
    block = rule.scale.block_k or k
    blocks = F.pad(x, (0, -k % block)).unflatten(1, (-1, block))
    largest = blocks.abs().amax(2, keepdim=True)
    if rule.scale.block_rows is None:
        largest = largest.amax(0, keepdim=True) if rows else largest.new_zeros(1, 1, 1)
    g = torch.ones(()) if calibration is None else calibration.float().reshape(())
    scales, scaled = _METHODS[rule.method](rule, blocks.float(), largest, g)
    values = scaled.flatten(1)[:, :k].clamp(-rule.top, rule.top)
    return stored_elements(values, rule.element), scales.squeeze(2).contiguous()


def stored_elements(values: Tensor, element: DType) -> Tensor:
    name = element.name
    if element.step:  # a NaN has made its block's scale NaN or infinite
        counts = values / floats.MXINT8_STEP if name == floats.MXINT8 else values
        return counts.nan_to_num(0).round().to(torch.int8).contiguous()
    if name in floats.FP6_MANTISSA_BITS:
        return floats.fp6_bytes(_fp6_codes(values, name), name)
    if element != E2M1:
        return values.to(getattr(torch, name)).contiguous()
    size = values.abs()
    # A tie goes to the even code: down at 0.25, 1.25, 2.5 and 5, and up at the rest.
    steps = [size > point for point in (0.25, 1.25, 2.5, 5.0)] + [size >= point for point in (0.75, 1.75, 3.5)]
    codes = torch.stack(steps).sum(0, dtype=torch.uint8) + 8 * values.signbit().to(torch.uint8)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).view(torch.float4_e2m1fn_x2)


def _fp6_codes(values: Tensor, element: str) -> Tensor:
    magnitudes = floats.fp6_magnitudes(element).to(values)
    points, size = (magnitudes[:-1] + magnitudes[1:]) / 2, values.abs().contiguous()
    down, up = (torch.bucketize(size, points, out_int32=True, right=right) for right in (False, True))
    return (torch.where(down % 2 == 0, down, up) + 32 * values.signbit()).to(torch.uint8)


def _static(rule: Rule, x: Tensor, largest: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    return g.reshape(1, 1, 1).clone(), x / g


def _ratio(rule: Rule, x: Tensor, largest: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    scale = largest.float() / rule.top
    scale = scale.masked_fill(scale == 0, rule.zero_scale)
    return scale, x / scale


def _rounded_ratio(rule: Rule, x: Tensor, largest: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    scale = (largest / rule.top).float()
    return scale, x / scale


def _bounded_ratio(rule: Rule, x: Tensor, largest: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    scale = largest.float().clamp(min=1e-12).minimum(g) / rule.top
    return scale, x / scale


def _power_of_two_ratio(rule: Rule, x: Tensor, largest: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    scale = (largest.float().clamp(min=1e-4) / rule.top).double().log2().ceil().exp2().float()
    return scale, x / scale


def _e8m0(exponent: Tensor, largest: Tensor) -> Tensor:
    return (exponent + 127).masked_fill(largest.isnan(), 255).to(torch.uint8).view(torch.float8_e8m0fnu)


def _power_of_two(rounds_up_from: Callable[[Rule], float], least_divisor: int) -> _Method:
    """The exponent of the largest magnitude, plus one from a given significand on."""

    def method(rule: Rule, x: Tensor, largest: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        fraction, exponent = torch.frexp(largest.double().clamp(2.0**-200, 2.0**128))
        exponent = exponent - 1 + (2 * fraction >= rounds_up_from(rule)).int()
        exponent = (exponent - math.floor(math.log2(rule.top))).clamp(min=-127)
        divisor = torch.exp2(exponent.clamp(min=least_divisor).double()).float()
        return _e8m0(exponent, largest), x / divisor.masked_fill(largest.isnan(), math.inf)

    return method


def _half_a_step_below_two(rule: Rule) -> float:
    assert rule.element.encoding is not None
    return 2 - 0.5 ** (rule.element.encoding.mantissa_bits + 1)


def _ratio_ceil(rule: Rule, x: Tensor, largest: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    exponent = (largest.float() / rule.top).log2().ceil().clamp(-127, 127)
    # torchao leaves a block with the least scale as it is, which rounds it to zeros.
    return _e8m0(exponent, largest), x / torch.exp2(exponent.masked_fill(exponent == -127, 0))


def _fitting(rule: Rule, x: Tensor, largest: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """A block with an infinity has a scale of NaN."""
    encoding, top_exponent = rule.element.encoding, math.floor(math.log2(rule.top))
    step = 2.0 ** (top_exponent - encoding.mantissa_bits) if encoding else floats.MXINT8_STEP
    largest = largest.double().masked_fill(largest.isinf(), math.nan)
    exponent = torch.frexp(largest.nan_to_num(0).clamp(min=2.0**-200)).exponent - 1 - top_exponent
    overflows = (largest / torch.exp2(exponent.double()) / step).round() * step > rule.top
    exponent = (exponent + overflows).clamp(-127, 127)
    return _e8m0(exponent, largest), x / torch.exp2(exponent.double()).float().masked_fill(largest.isnan(), math.nan)


def _e4m3(values: Tensor, least: float) -> Tensor:
    return values.clamp(least, 448).to(torch.float8_e4m3fn)


def _nv_reciprocal(rule: Rule, x: Tensor, largest: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    scale = _e4m3(largest.float() / rule.top / g, 2.0**-6)
    return scale, x * (1 / g / scale.float())


def _nv_divided(rule: Rule, x: Tensor, largest: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    scale = _e4m3(g * (largest.float() / rule.top), 0).float()
    scale = scale.masked_fill(scale == 0, 0.125)
    return _e4m3(scale, 0), x / (scale / g)


def _nv_multiplied(rule: Rule, x: Tensor, largest: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    scale = _e4m3((largest.float() / (rule.top * g)).masked_fill(largest == 0, 1), 2.0**-9)
    return scale, x / (scale.float() * g)


_METHODS: dict[Method, _Method] = {
    Method.STATIC: _static,
    Method.RATIO: _ratio,
    Method.ROUNDED_RATIO: _rounded_ratio,
    Method.BOUNDED_RATIO: _bounded_ratio,
    Method.POWER_OF_TWO_RATIO: _power_of_two_ratio,
    Method.MX_FLOOR: _power_of_two(lambda rule: 2, -126),
    Method.MX_CEIL: _power_of_two(lambda rule: 1 + 2.0**-23, -126),
    Method.MX_EVEN: _power_of_two(_half_a_step_below_two, -126),
    Method.MX_THREE_QUARTERS: _power_of_two(lambda rule: 1.75, -127),
    Method.MX_RATIO_CEIL: _ratio_ceil,
    Method.MX_FITTING: _fitting,
    Method.NV_RECIPROCAL: _nv_reciprocal,
    Method.NV_DIVIDED: _nv_divided,
    Method.NV_MULTIPLIED: _nv_multiplied,
}

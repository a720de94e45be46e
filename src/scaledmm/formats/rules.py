"""The rules by which tools turn a high-precision activation into elements and scales, a row for each.

Below, `a` is the largest magnitude in a block, `top` the largest value of the element type, and `g` the calibration.
All arithmetic is float32. Elements are rounded to nearest even, and saturate.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from scaledmm.formats.dtypes import BY_NAME, E2M1, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, F32, I8, DType
from scaledmm.formats.operands import Quantiser, Scale
from scaledmm.formats.recipes import BLOCK_1X16, BLOCK_1X32, BLOCK_1X128, ROW_WISE, TENSOR_WISE


class Method(enum.Enum):
    """How a block's scale `s` is found. Its elements are `x / s` unless the text says otherwise."""

    STATIC = "s = g"
    RATIO = "s = a / top, or the rule's zero_scale if that is 0"
    ROUNDED_RATIO = "s = a / top, rounded to the activation's type; an all-zero block becomes NaN"
    BOUNDED_RATIO = "s = clamp(a, 1e-12, g) / top"
    POWER_OF_TWO_RATIO = "s = max(a, 1e-4) / top, rounded up to a power of two"
    MX_FLOOR = "s = 2^floor(log2 a) / 2^floor(log2 top)"
    MX_CEIL = "s = 2^ceil(log2 a) / 2^floor(log2 top)"
    MX_EVEN = "as MX_FLOOR, once a is rounded to the element's precision"
    MX_RATIO_CEIL = "s = 2^ceil(log2(a / top))"
    MX_THREE_QUARTERS = "as MX_FLOOR, but one higher where a's significand is at least 1.75"
    MX_FITTING = "s is the least power of two under which a rounds to a value of the element type"
    NV_RECIPROCAL = "s = e4m3(max(a / top / g, 2^-6)); elements are x * (1 / g / s); g = 1 if there is none"
    NV_DIVIDED = "s = e4m3(g * (a / top)), or 0.125 if that is 0; elements are x / (s / g)"
    NV_MULTIPLIED = "s = e4m3(max(a / (top * g), 2^-9)), or 1 if a is 0; elements are x / (s * g)"


BY_EXPONENT = (Method.MX_FLOOR, Method.MX_CEIL, Method.MX_EVEN, Method.MX_THREE_QUARTERS)


@dataclass(frozen=True)
class Rule:
    name: str
    element: DType
    scale: Scale  # always in the plain layout
    method: Method
    calibrated: bool = False  # whether it takes g, one float32
    zero_scale: float = 0.0

    @property
    def top(self) -> float:
        return self.element.largest

    @property
    def rounds_up_from(self) -> float:
        """For a method of BY_EXPONENT: the significand of `a` from which the exponent is one higher."""
        if self.method is Method.MX_EVEN:
            assert self.element.encoding is not None
            return 2 - 0.5 ** (self.element.encoding.mantissa_bits + 1)
        return {Method.MX_FLOOR: 2, Method.MX_CEIL: 1 + 2.0**-23, Method.MX_THREE_QUARTERS: 1.75}[self.method]

    @property
    def least_divisor(self) -> int:
        """For the same methods, as an exponent. torchao never divides by the least scale, which is subnormal."""
        return -127 if self.method is Method.MX_THREE_QUARTERS else -126


_TENSOR, _ROW, _BLOCK = TENSOR_WISE.scale, ROW_WISE.scale, BLOCK_1X128.scale
_MX, _NV = BLOCK_1X32.scale, BLOCK_1X16.scale

_TORCHAO_FP8_ELEMENTS = {"fp8": E4M3, "fp8_e5m2": E5M2, "fp8_e4m3fnuz": E4M3FNUZ, "fp8_e5m2fnuz": E5M2FNUZ}
_TORCHAO_FP8_SCALES = {"tensor": _TENSOR, "row": _ROW, "block": _BLOCK}
_TORCHAO_MX_ELEMENTS = {"mxfp8": E4M3, "mxfp8_e5m2": E5M2, "mxfp4": E2M1}
_TORCHAO_MX_MODES = {
    "floor": Method.MX_FLOOR,
    "ceil": Method.MX_CEIL,
    "even": Method.MX_EVEN,
    "rceil": Method.MX_RATIO_CEIL,
}

_ROWS = (
    *(
        Rule(f"torchao.{name}_{granularity}", element, scale, Method.ROUNDED_RATIO)
        for name, element in _TORCHAO_FP8_ELEMENTS.items()
        for granularity, scale in _TORCHAO_FP8_SCALES.items()
    ),
    *(
        Rule(f"torchao.{name}_{mode}", element, _MX, method)
        for name, element in _TORCHAO_MX_ELEMENTS.items()
        for mode, method in _TORCHAO_MX_MODES.items()
    ),
    Rule("torchao.nvfp4", E2M1, _NV, Method.NV_RECIPROCAL, calibrated=True),
    Rule("torchao.nvfp4_one_level", E2M1, _NV, Method.NV_RECIPROCAL),
    Rule("compressed-tensors.fp8_static", E4M3, _TENSOR, Method.STATIC, calibrated=True),
    Rule("compressed-tensors.fp8_tensor", E4M3, _TENSOR, Method.RATIO, zero_scale=2.0**-23),
    Rule("compressed-tensors.fp8_row", E4M3, _ROW, Method.RATIO, zero_scale=2.0**-23),
    Rule("compressed-tensors.fp8_block", E4M3, _BLOCK, Method.RATIO, zero_scale=2.0**-23),
    Rule("compressed-tensors.mxfp8", E4M3, _MX, Method.MX_THREE_QUARTERS),
    Rule("compressed-tensors.mxfp4", E2M1, _MX, Method.MX_THREE_QUARTERS),
    Rule("compressed-tensors.nvfp4", E2M1, _NV, Method.NV_DIVIDED, calibrated=True),
    Rule("modelopt.fp8_static", E4M3, _TENSOR, Method.STATIC, calibrated=True),
    Rule("modelopt.nvfp4", E2M1, _NV, Method.NV_MULTIPLIED, calibrated=True),
    Rule("transformers.fp8_block", E4M3, _BLOCK, Method.RATIO, zero_scale=1.0),
    Rule("deepseek.fp8_block_ue8m0", E4M3, _BLOCK, Method.POWER_OF_TWO_RATIO),
    Rule("fbgemm.fp8_row", E4M3, _ROW, Method.BOUNDED_RATIO, calibrated=True),
    Rule("scaledmm.int8_block", I8, Scale(F32, 1, 32), Method.RATIO, zero_scale=1.0),
    Rule("scaledmm.int8_row", I8, _ROW, Method.RATIO, zero_scale=1.0),
)
# Those of `tosa.cast_to_block_scaled`.
TOSA_RULES = {
    dtype: Rule(f"tosa.{dtype}", dtype, _MX, Method.MX_FITTING)
    for dtype in BY_NAME.values()
    if dtype.in_tosa.mx_extension
}
RULES = {rule.name: rule for rule in (*_ROWS, *TOSA_RULES.values())}


def in_one_cast(name: str) -> str:
    """TOSA's own rule for what the rule `name` rounds to. A rule whose format TOSA's cast lacks stays."""
    rule = RULES[name]
    return TOSA_RULES[rule.element].name if rule.scale == _MX and rule.element in TOSA_RULES else name


def rule_of(quantiser: Quantiser) -> Rule:
    return RULES[quantiser.rule]

"""The recipes by which an ordinary layer is quantised."""

from __future__ import annotations

from dataclasses import dataclass, replace

from scaledmm.formats.formats import (
    FP8_ROW,
    INT8_ACTIVATIONS,
    INT8_ROW,
    MXFP4,
    MXFP6,
    MXFP8,
    MXINT8,
    NVFP4,
    Format,
)
from scaledmm.formats.rules import RULES, in_one_cast


@dataclass(frozen=True)
class Conversion:
    """A value of `quantize`: how an ordinary checkpoint's weights are rounded, and then its activations."""

    format: Format
    weight_rule: str
    rule: str | None
    rounding: str = "nearest"  # the module of rounding/ that measures best without calibration

    @property
    def weight_only(self) -> Conversion:
        return replace(self, rule=None)

    @property
    def takes_calibration(self) -> bool:
        """Whether the activations' rule wants a global scale, as NVFP4's does."""
        return self.rule is not None and RULES[self.rule].calibrated

    @property
    def for_tosa(self) -> Conversion:
        """With MX activations rounded by TOSA's own rule, so that their quantiser is one op there."""
        return replace(self, rule=self.rule and in_one_cast(self.rule))


CONVERSIONS = {
    "fp8": Conversion(FP8_ROW, "compressed-tensors.fp8_row", "compressed-tensors.fp8_row"),
    "mxfp8": Conversion(MXFP8, "compressed-tensors.mxfp8", "compressed-tensors.mxfp8"),
    "mxfp4": Conversion(MXFP4, "compressed-tensors.mxfp4", "compressed-tensors.mxfp4"),
    "nvfp4": Conversion(NVFP4, "modelopt.nvfp4", "modelopt.nvfp4", "search"),
    "mxfp4a8": Conversion(MXFP4, "compressed-tensors.mxfp4", INT8_ACTIVATIONS),
    "nvfp4a8": Conversion(NVFP4, "modelopt.nvfp4", INT8_ACTIVATIONS, "search"),
    "mxfp4a16": Conversion(MXFP4, "compressed-tensors.mxfp4", None),
    "nvfp4a16": Conversion(NVFP4, "modelopt.nvfp4", None, "search"),
    "mxint8": Conversion(MXINT8, "tosa.mxint8", "tosa.mxint8"),
    "mxfp6": Conversion(MXFP6, "tosa.float6_e2m3fn_x4", "tosa.float6_e2m3fn"),
    "mxint8a8": Conversion(MXINT8, "tosa.mxint8", INT8_ACTIVATIONS),
    "mxfp6a8": Conversion(MXFP6, "tosa.float6_e2m3fn_x4", INT8_ACTIVATIONS),
}
INT8_HEAD = Conversion(INT8_ROW, "scaledmm.int8_row", None)


def int8_head(beside: Conversion | None) -> Conversion:
    """It takes int8 activations if the other linears do. Without them, it would be half the work of a small batch."""
    return replace(INT8_HEAD, rule=INT8_ACTIVATIONS) if beside and beside.rule == INT8_ACTIVATIONS else INT8_HEAD

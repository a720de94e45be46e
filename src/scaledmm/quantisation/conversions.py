"""The recipes by which an ordinary layer is quantised."""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.formats.formats import (
    FP8_ROW,
    INT8_ACTIVATIONS,
    INT8_ROW,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
)
from scaledmm.formats.rules import RULES


@dataclass(frozen=True)
class Conversion:
    """A value of `quantize`: how an ordinary checkpoint's weights are rounded, and then its activations."""

    format: Format
    weight_rule: str
    rule: str | None
    rounding: str = "nearest"  # the one of rounding.METHODS that measures best without calibration

    @property
    def takes_calibration(self) -> bool:
        """Whether the activations' rule wants a global scale, as NVFP4's does."""
        return self.rule is not None and RULES[self.rule].calibrated


CONVERSIONS = {
    "fp8": Conversion(FP8_ROW, "compressed-tensors.fp8_row", "compressed-tensors.fp8_row"),
    "mxfp8": Conversion(MXFP8, "compressed-tensors.mxfp8", "compressed-tensors.mxfp8"),
    "mxfp4": Conversion(MXFP4, "compressed-tensors.mxfp4", "compressed-tensors.mxfp4"),
    "nvfp4": Conversion(NVFP4, "modelopt.nvfp4", "modelopt.nvfp4", "search"),
    "mxfp4a8": Conversion(MXFP4, "compressed-tensors.mxfp4", INT8_ACTIVATIONS),
    "nvfp4a8": Conversion(NVFP4, "modelopt.nvfp4", INT8_ACTIVATIONS, "search"),
    "mxfp4a16": Conversion(MXFP4, "compressed-tensors.mxfp4", None),
    "nvfp4a16": Conversion(NVFP4, "modelopt.nvfp4", None, "search"),
}
INT8_HEAD = Conversion(INT8_ROW, "scaledmm.int8_row", None)

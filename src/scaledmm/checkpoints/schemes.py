"""The formats of quantised weights, and how each tool stores them and rounds its activations."""

from __future__ import annotations

from dataclasses import dataclass, replace

from scaledmm.core.dtypes import E2M1, E4M3, I8, DType
from scaledmm.core.layouts import PLAIN
from scaledmm.core.operands import Scale
from scaledmm.core.quantisers import RULES
from scaledmm.core.recipes import BLOCK_1X16, BLOCK_1X32, BLOCK_1X128, BLOCK_128X128, ROW_WISE, TENSOR_WISE, ScalingType


@dataclass(frozen=True)
class Format:
    """A weight is `elements * scales`, times one more float32 if it has a global scale."""

    element: DType
    scaling: ScalingType
    activations: ScalingType  # what `F.scaled_mm` pairs it with
    global_scale: bool = False

    @property
    def scale(self) -> Scale:
        """Tools store scales in the plain layout."""
        return replace(self.scaling.scale, layout=PLAIN)


FP8_TENSOR = Format(E4M3, TENSOR_WISE, TENSOR_WISE)
FP8_ROW = Format(E4M3, ROW_WISE, ROW_WISE)
FP8_BLOCK = Format(E4M3, BLOCK_128X128, BLOCK_1X128)
MXFP8 = Format(E4M3, BLOCK_1X32, BLOCK_1X32)
MXFP4 = Format(E2M1, BLOCK_1X32, BLOCK_1X32)
NVFP4 = Format(E2M1, BLOCK_1X16, BLOCK_1X16, global_scale=True)
INT8_ROW = Format(I8, ROW_WISE, ROW_WISE)
INT8_ACTIVATIONS = "scaledmm.int8_block"  # the rule for activations that `F.scaled_mm` has no recipe for


@dataclass(frozen=True)
class Scheme:
    """One way to store and run a linear. The strings after `rule` name its tensors."""

    format: Format
    rule: str | None  # a row of quantisers.RULES; None keeps the activations unquantised
    elements: str = "weight"
    scales: str = "weight_scale"
    global_scale: str | None = None
    calibration: str | float | None = None  # what a calibrated rule takes; a number comes from the config
    leftover: str | None = None  # what the tool may have stored, and does not use
    globals_divide: bool = False  # whether the global scales of both operands are stored as their inverses
    power_of_two_scales: bool = False  # whether float32 scales may be stored as E8M0

    @property
    def weight_only(self) -> Scheme:
        return replace(self, rule=None, calibration=None)

    @property
    def with_int8_activations(self) -> Scheme:
        unused = self.calibration if isinstance(self.calibration, str) else self.leftover
        return replace(self, rule=INT8_ACTIVATIONS, calibration=None, leftover=unused)


@dataclass(frozen=True)
class Conversion:
    """A value of `quantize`: how an ordinary checkpoint's weights are rounded, and then its activations."""

    format: Format
    weight_rule: str
    rule: str | None

    @property
    def lacks_calibration(self) -> bool:
        """Whether the activations' rule wants a global scale, which only calibration could give."""
        return self.rule is not None and RULES[self.rule].calibrated


CONVERSIONS = {
    "fp8": Conversion(FP8_ROW, "compressed-tensors.fp8_row", "compressed-tensors.fp8_row"),
    "mxfp8": Conversion(MXFP8, "compressed-tensors.mxfp8", "compressed-tensors.mxfp8"),
    "mxfp4": Conversion(MXFP4, "compressed-tensors.mxfp4", "compressed-tensors.mxfp4"),
    "nvfp4": Conversion(NVFP4, "modelopt.nvfp4", "modelopt.nvfp4"),
    "mxfp4a8": Conversion(MXFP4, "compressed-tensors.mxfp4", INT8_ACTIVATIONS),
    "nvfp4a8": Conversion(NVFP4, "modelopt.nvfp4", INT8_ACTIVATIONS),
    "mxfp4a16": Conversion(MXFP4, "compressed-tensors.mxfp4", None),
    "nvfp4a16": Conversion(NVFP4, "modelopt.nvfp4", None),
}
INT8_HEAD = Conversion(INT8_ROW, "scaledmm.int8_row", None)

"""The formats of quantised weights, and how each tool stores them and rounds its activations."""

from __future__ import annotations

from dataclasses import dataclass, replace

from scaledmm.description import Scale
from scaledmm.dtypes import E2M1, E4M3, E8M0, F32, DType


@dataclass(frozen=True)
class Format:
    """A weight is `elements * scales`, times one more float32 if it has a global scale."""

    element: DType
    scale: Scale  # in the plain layout
    global_scale: bool = False


FP8_TENSOR = Format(E4M3, Scale(F32, None, None))
FP8_ROW = Format(E4M3, Scale(F32, 1, None))
FP8_BLOCK = Format(E4M3, Scale(F32, 128, 128))
MXFP8 = Format(E4M3, Scale(E8M0, 1, 32))
MXFP4 = Format(E2M1, Scale(E8M0, 1, 32))
NVFP4 = Format(E2M1, Scale(E4M3, 1, 16), global_scale=True)


@dataclass(frozen=True)
class Scheme:
    """One way to store and run a linear. The strings after `rule` name its tensors."""

    format: Format
    rule: str | None  # a row of quantisers.RULES; None keeps the activations wide
    elements: str = "weight"
    scales: str = "weight_scale"
    global_scale: str | None = None
    calibration: str | None = None  # what a calibrated rule takes
    globals_divide: bool = False  # whether the global scales of both operands are stored as their inverses

    @property
    def weight_only(self) -> Scheme:
        return replace(self, rule=None, calibration=None)


@dataclass(frozen=True)
class Recipe:
    """A value of `quantize`: how an ordinary checkpoint's weights are rounded, and then its activations."""

    format: Format
    weight_rule: str
    rule: str | None


RECIPES = {
    "fp8": Recipe(FP8_ROW, "compressed-tensors.fp8_row", "compressed-tensors.fp8_row"),
    "mxfp8": Recipe(MXFP8, "compressed-tensors.mxfp8", "compressed-tensors.mxfp8"),
    "mxfp4": Recipe(MXFP4, "compressed-tensors.mxfp4", "compressed-tensors.mxfp4"),
    "nvfp4": Recipe(NVFP4, "modelopt.nvfp4", "modelopt.nvfp4"),
    "mxfp4a16": Recipe(MXFP4, "compressed-tensors.mxfp4", None),
    "nvfp4a16": Recipe(NVFP4, "modelopt.nvfp4", None),
}

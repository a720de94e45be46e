"""The formats of quantised weights."""

from __future__ import annotations

from dataclasses import dataclass, replace

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import E2M1, E2M3_PACKED, E4M3, I8, DType
from scaledmm.formats.layouts import PLAIN
from scaledmm.formats.operands import Scale
from scaledmm.formats.recipes import (
    BLOCK_1X16,
    BLOCK_1X32,
    BLOCK_1X128,
    BLOCK_128X128,
    ROW_WISE,
    TENSOR_WISE,
    ScalingType,
)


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

    @property
    def named_element(self) -> str | None:
        """What scaledmm's operators must be told, since a weight's dtype cannot say a type that torch lacks."""
        return self.element.name if self.element.scalar_type is None else None


FP8_TENSOR = Format(E4M3, TENSOR_WISE, TENSOR_WISE)
FP8_ROW = Format(E4M3, ROW_WISE, ROW_WISE)
FP8_BLOCK = Format(E4M3, BLOCK_128X128, BLOCK_1X128)
MXFP8 = Format(E4M3, BLOCK_1X32, BLOCK_1X32)
MXINT8 = Format(dtypes.MXINT8, BLOCK_1X32, BLOCK_1X32)
MXFP6 = Format(E2M3_PACKED, BLOCK_1X32, BLOCK_1X32)
MXFP4 = Format(E2M1, BLOCK_1X32, BLOCK_1X32)
NVFP4 = Format(E2M1, BLOCK_1X16, BLOCK_1X16, global_scale=True)
INT8_ROW = Format(I8, ROW_WISE, ROW_WISE)
INT8_ACTIVATIONS = "scaledmm.int8_block"  # the rule for activations that `F.scaled_mm` has no recipe for

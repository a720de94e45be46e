"""How a tool stores a quantised linear, and rounds its activations."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, replace

from scaledmm.formats.formats import (
    INT8_ACTIVATIONS,
    Format,
)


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
    other_scales: str | None = None  # another name of `scales`

    @property
    def tensors(self) -> list[str]:
        names = self.elements, self.scales, self.other_scales, self.global_scale, self.calibration, self.leftover
        return [name for name in names if isinstance(name, str)]

    def scales_of(self, linear: str, stored: Container[str]) -> str:
        """The name of a linear's scales, among these."""
        return other if (other := f"{linear}.{self.other_scales}") in stored else f"{linear}.{self.scales}"

    @property
    def weight_only(self) -> Scheme:
        return replace(self, rule=None, calibration=None)

    @property
    def with_int8_activations(self) -> Scheme:
        unused = self.calibration if isinstance(self.calibration, str) else self.leftover
        return replace(self, rule=INT8_ACTIVATIONS, calibration=None, leftover=unused)

"""Eager results for every recipe, on any CPU. It shares no layout or decode code with the compiler that it checks."""

from scaledmm.reference.functional import scaled_grouped_mm, scaled_mm

__all__ = ["scaled_grouped_mm", "scaled_mm"]

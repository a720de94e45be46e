"""The description of a convolution in one or two dimensions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from scaledmm.formats.dtypes import DType
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ops.description import Argument, Description


@dataclass(frozen=True)
class Window:
    """How a filter moves along one axis."""

    size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        """From the filter's first tap to its last."""
        return (self.size - 1) * self.dilation

    def outputs(self, length: Any) -> Any:
        return (length + (2 * self.padding - self.reach - 1)) // self.stride + 1


@dataclass(frozen=True)
class Convolution(Description):
    dtype: DType
    input: Shape  # [batch, channels, ...], with static channels
    filters: int
    windows: tuple[Window, ...]
    groups: int = 1
    bias: bool = False

    @property
    def channels(self) -> int:
        return self.input[1] or 0

    @property
    def arguments(self) -> dict[str, Argument]:
        weight = self.filters, self.channels // self.groups, *(window.size for window in self.windows)
        found = {"input": Argument(self.dtype, self.input), "weight": Argument(self.dtype, weight)}
        return found | ({"bias": Argument(self.dtype, (self.filters,))} if self.bias else {})

    def summary(self) -> dict[str, Any]:
        sizes = {name: "x".join(str(getattr(each, name)) for each in self.windows) for name in ("size", "stride")}
        return {"channels": self.channels, "filters": self.filters, **sizes, "groups": self.groups}

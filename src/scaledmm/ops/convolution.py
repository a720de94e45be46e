"""The descriptions of the ops that move a window over an image of one or two dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

from scaledmm.formats.dtypes import DType
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ops.description import Argument, Description
from scaledmm.ops.matmul import Matmul, Role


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
        return {"channels": self.channels, "filters": self.filters, **_columns(self.windows), "groups": self.groups}


@dataclass(frozen=True)
class MaxPooling(Description):
    dtype: DType
    input: Shape  # [batch, channels, height, width]
    windows: tuple[Window, ...]

    @property
    def arguments(self) -> dict[str, Argument]:
        return {"input": Argument(self.dtype, self.input)}

    def summary(self) -> dict[str, Any]:
        return {"channels": self.input[1], **_columns(self.windows)}


@dataclass(frozen=True)
class Patches:
    """A row for each place of two windows on an image, which holds the pixels under them, each padded to `depth`."""

    image: Shape  # [batch, height, width, channels], with static channels
    windows: tuple[Window, ...]
    depth: int

    @property
    def channels(self) -> int:
        return self.image[3] or 0

    @property
    def geometry(self) -> list[list[int]]:
        """The windows' sizes, strides, paddings and dilations."""
        return list(map(list, zip(*map(astuple, self.windows), strict=True)))

    def places(self, lengths: Sequence[Any]) -> list[Any]:
        return [window.outputs(length) for window, length in zip(self.windows, lengths, strict=True)]

    @property
    def rows(self) -> int | None:
        return None if None in self.image else (self.image[0] or 0) * math.prod(self.places(self.image[1:3]))

    @property
    def k(self) -> int:
        return math.prod(window.size for window in self.windows) * self.depth

    @property
    def are_pixels(self) -> bool:
        """Whether the rows are the image as it lies."""
        return self.k == self.channels and all((each.stride, each.padding) == (1, 0) for each in self.windows)

    @property
    def is_valid(self) -> bool:
        return 0 < self.channels <= self.depth and all(
            min(each.size, each.stride, each.dilation, each.padding + 1) > 0
            and (length is None or (length > 0 and each.outputs(length) > 0))
            for each, length in zip(self.windows, self.image[1:], strict=False)
        )


@dataclass(frozen=True)
class QuantisedConvolution(Description):
    """A matmul whose A is the patches of an image. It takes the image, and gives the matmul's [M, N]."""

    matmul: Matmul
    patches: Patches

    @property
    def arguments(self) -> dict[Role, Argument]:
        arguments = self.matmul.arguments
        return arguments | {Role.A: Argument(arguments[Role.A].dtype, self.patches.image)}

    @property
    def is_empty(self) -> bool:
        return self.matmul.is_empty

    @property
    def rounds_pixels(self) -> bool:
        """Whether each block of A lies within a pixel, so that a pixel is rounded alike in all its patches."""
        a = self.matmul.a
        return bool(a.quantiser and a.scale and a.scale.block_k and self.patches.depth % a.scale.block_k == 0)

    def summary(self) -> dict[str, Any]:
        sizes = {"channels": self.patches.channels, "filters": self.matmul.n, **_columns(self.patches.windows)}
        return {"recipe": self.matmul.summary()["recipe"], **sizes}


def _columns(windows: Sequence[Window]) -> dict[str, str]:
    return {name: "x".join(str(getattr(each, name)) for each in windows) for name in ("size", "stride")}

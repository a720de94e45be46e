"""`torch.ops.scaledmm.patches`, by which a quantised convolution is a linear. Importing this registers it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scaledmm.ops.convolution import Window


@torch.library.custom_op("scaledmm::patches", mutates_args=())
def patches(
    image: Tensor, size: list[int], stride: list[int], padding: list[int], dilation: list[int], depth: int
) -> Tensor:
    """A row for each place of a window on `image` [batch, height, width, channels], with the pixels under it.

    Each pixel's channels are padded with zeros to `depth`, so that no block of a row holds two pixels.
    """
    windows = list(map(Window, size, stride, padding, dilation))
    counts = places(image, windows, depth)
    padded = F.pad(image, [0, depth - image.shape[3], *[padding[1]] * 2, *[padding[0]] * 2])
    rows, columns = (
        [slice(at, at + (count - 1) * each.stride + 1, each.stride) for at in range(0, each.reach + 1, each.dilation)]
        for each, count in zip(windows, counts, strict=True)
    )
    return torch.cat([padded[:, y, x] for y, x in itertools.product(rows, columns)], 3).flatten(0, 2).contiguous()


@patches.register_fake
def _shape(image: Tensor, *settings: Any) -> Tensor:
    *geometry, depth = settings
    counts = places(image, list(map(Window, *geometry)), depth)
    return image.new_empty(image.shape[0] * math.prod(counts), math.prod(geometry[0]) * depth)


def places(image: Tensor, windows: Sequence[Window], depth: int) -> list[Any]:
    """How many each window has along its axis."""
    torch._check(image.dim() == 4 and len(windows) == 2, lambda: "patches takes a batch of images and two windows")
    torch._check(image.shape[3] <= depth, lambda: f"the image has {image.shape[3]} channels, and room for {depth}")
    counts = [window.outputs(length) for window, length in zip(windows, image.shape[1:], strict=False)]
    for count in counts:
        torch._check(count > 0, lambda: "the padded input is smaller than the filter")
    return counts


PATCHES = torch.ops.scaledmm.patches.default

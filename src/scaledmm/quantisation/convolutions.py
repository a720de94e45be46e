"""A convolution as a linear of its image's patches. Blocks lie along the channels, so each pixel is rounded alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scaledmm.errors import InputError
from scaledmm.formats.layouts import round_up
from scaledmm.importer.custom_ops.patches import patches, places
from scaledmm.ops.convolution import Window

# Those of torch's modules that say how a convolution is applied.
SETTINGS = (
    *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode"),
    *("transposed", "output_padding", "_reversed_padding_repeated_twice"),
)
_BLOCK = 32  # whole blocks of every recipe
_LEAST_CHANNELS = 16  # with fewer, as in an image's colours, a block would be mostly padding


def is_convolution(module: nn.Module) -> bool:
    """Whether it is one that quantising makes faster. A group's few channels would not fill a kernel's panel."""
    kind: Any = module
    return type(module) in (nn.Conv1d, nn.Conv2d) and kind.groups == 1 and kind.in_channels >= _LEAST_CHANNELS


def as_matrix(weight: Tensor) -> Tensor:
    """[filters, channels, ...] as a row for each filter, in the order of a patch."""
    return F.pad(weight.movedim(1, -1), (0, -weight.shape[1] % _BLOCK)).flatten(1)


def as_filters(matrix: Tensor, settings: Any) -> Tensor:
    return matrix.unflatten(1, (*settings.kernel_size, -1))[..., : settings.in_channels].movedim(-1, 1).contiguous()


def convolved(settings: Any, linear: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """What a module with these SETTINGS gives, if `linear` multiplies by its weight `as_matrix`."""
    rank, widths = len(settings.kernel_size), settings._reversed_padding_repeated_twice
    if input.ndim not in (rank + 1, rank + 2) or input.shape[-rank - 1] != settings.in_channels:
        wanted = f"[batch, {settings.in_channels}, {'length' if rank == 1 else 'height, width'}]"
        raise InputError(f"a convolution's input is {list(input.shape)}; it must be {wanted}")
    if input.ndim == rank + 1:
        return convolved(settings, linear, input[None])[0]
    padding = widths[::-2]
    if settings.padding_mode != "zeros" or widths[::2] != widths[1::2]:
        mode = "constant" if settings.padding_mode == "zeros" else settings.padding_mode
        input, padding = F.pad(input, widths, mode), [0] * rank
    image, depth = input.permute(0, *range(2, rank + 2), 1), round_up(settings.in_channels, _BLOCK)
    windows = [Window(), *map(Window, settings.kernel_size, settings.stride, padding, settings.dilation)][-2:]
    image = image if rank == 2 else image[:, None]
    geometry = ([getattr(each, name) for each in windows] for name in ("size", "stride", "padding", "dilation"))
    rows = linear(patches(image, *geometry, depth))
    result = rows.view(image.shape[0], *places(image, windows, depth)[-rank:], settings.out_channels)
    return result.permute(0, rank + 1, *range(1, rank + 1)).clone(memory_format=torch.contiguous_format)

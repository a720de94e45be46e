"""A quantised weight, and the steps to it that rounding methods share. They work on values, and pack them last."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from scaledmm.formats.dtypes import E2M1, E4M3, DType
from scaledmm.formats.formats import Format
from scaledmm.quantisation.lazy import torch_dtype
from scaledmm.reference.quantisers import stored_elements

NV_RANGE = E2M1.largest * E4M3.largest  # the largest element times the largest block scale
_EXPONENT, _MANTISSA_BITS = 0x7F800000, 23  # of float32


@dataclass(frozen=True)
class QuantisedWeight:
    elements: Tensor  # [N, stored K]
    scales: Tensor  # a plain matrix, one a block
    values: Tensor | None = None  # the float32 weight that they stand for, where the method had it at hand


def global_scale(values: Tensor) -> Tensor:
    """The float32 over the blocks' scales, for a format that has one.

    It is a power of two, so that bfloat16 holds every value of the weight, and two layers can come to share one.
    """
    _, exponent = torch.frexp(values.abs().amax().float().clamp(min=2.0**-100).reshape(1) / NV_RANGE)
    return exponent.float().exp2()


def row_steps(x: Tensor) -> Tensor:
    """What brings each row of activations into NVFP4's range, in place of a calibrated global scale."""
    return x.float().abs().amax(1, keepdim=True).clamp(min=2.0**-100) / NV_RANGE


def nearest_values(x: Tensor, element: DType) -> Tensor:
    """The element type's values, as float32. A tie goes to the even code, and what is too large saturates."""
    x = x.clamp(-element.largest, element.largest)
    if element.encoding is None:
        return x.div_(element.least).round_().mul_(element.least)
    # A sum with a number whose last place is the type's own drops the bits below that place.
    power = (x.view(torch.int32) & _EXPONENT).view(torch.float32).clamp_(min=2.0 ** (1 - element.encoding.bias))
    power.mul_(1.5 * 2.0 ** (_MANTISSA_BITS - element.encoding.mantissa_bits))
    return x.add_(power).sub_(power)


def for_each_element(scales: Tensor, format: Format, k: int) -> Tensor:
    return scales.repeat_interleave(format.scale.block_k or k, 1)[:, :k]


def packed(elements: Tensor, scales: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Of float32 values that the format's types hold."""
    return stored_elements(elements, format.element), scales.to(torch_dtype(format.scale.dtype))


def joined(pieces: tuple[Tensor, ...]) -> Tensor:
    """PyTorch concatenates FP4 only as bytes."""
    return torch.cat([piece.view(torch.uint8) for piece in pieces]).view(pieces[0].dtype)


def in_pieces(values: Tensor, most: int = 1 << 17) -> tuple[Tensor, ...]:
    """Whole rows, few enough to stay in a cache."""
    return values.split(max(1, most // values.shape[1]))

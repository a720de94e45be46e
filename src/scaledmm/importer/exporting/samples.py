"""Inputs to try a module on, made from its example, and whether two results are the same."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from scaledmm.core.signature import Signature
from scaledmm.importer.exporting import originals
from scaledmm.importer.exporting.snapshots import bytes_of
from scaledmm.reference import floats

_FLOAT32_NOISE = 2.0**-16  # of sums in another order


def shapes(signature: Signature, sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
    return replace(signature, example=dict(sizes)).example_shapes()


def example_at(sizes: Mapping[str, int], signature: Signature, original: ExportedProgram) -> list[Tensor]:
    examples = zip(originals.example_tensors(original), shapes(signature, sizes), strict=True)
    return [_resized(example, shape) for example, shape in examples]


def _resized(example: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut or repeated along each axis."""
    if example.dtype == floats.FP4:
        return _resized(example.view(torch.uint8), shape).view(floats.FP4)
    repeated = example.repeat([math.ceil(new / max(old, 1)) for old, new in zip(example.shape, shape, strict=True)])
    resized = torch.empty_permuted(shape, example.dim_order(), dtype=example.dtype, device=example.device)
    return resized.copy_(repeated[tuple(map(slice, shape))])


def variations() -> list[Callable[[Tensor], Tensor]]:
    """Integers may be indices, so they stay within the example's, and are also tried as zeros."""
    generator = torch.Generator().manual_seed(0)

    def random(example: Tensor) -> Tensor:
        if example.dtype in (floats.FP4, floats.E8M0) or not example.numel():
            return example
        if example.is_floating_point():
            values = torch.randn(example.shape, generator=generator)
        else:
            highest = max(int(example.max()), 1)
            values = torch.randint(
                min(int(example.min()), highest - 1), highest + 1, example.shape, generator=generator
            )
        return torch.empty_like(example).copy_(values)

    return [lambda x: x, random, lambda x: random(x) if x.is_floating_point() else torch.zeros_like(x)]


def are_close(got: Sequence[Any], expected: Sequence[Any]) -> bool:
    return len(got) == len(expected) and all(map(_is_close, got, expected))


def _is_close(got: Any, expected: Any) -> bool:
    if not (isinstance(got, Tensor) and isinstance(expected, Tensor)):
        return type(got) is type(expected) and got == expected
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype not in (*floats.HIGH_PRECISION, torch.float64):
        return torch.equal(bytes_of(got), bytes_of(expected))
    precision = max(torch.finfo(expected.dtype).eps, _FLOAT32_NOISE)
    typical = float(expected.double().nan_to_num(0, 0, 0).abs().nanmedian().nan_to_num(0))
    return torch.allclose(got.double(), expected.double(), 2 * precision, precision * typical, equal_nan=True)

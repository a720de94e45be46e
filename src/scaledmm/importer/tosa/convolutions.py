"""`tosa.conv2d_block_scaled` as a matmul: a row of A is the patch of the image under one place of the kernel.

Blocks lie along the channels, so a patch is whole blocks, and its elements and scales are copied as they are.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.formats import dtypes
from scaledmm.formats.operands import Operand
from scaledmm.formats.recipes import MX_SCALE
from scaledmm.importer.tosa.batches import Batches, product
from scaledmm.importer.tosa.constants import Constants
from scaledmm.importer.tosa.matmuls import E8M0_ONE, batches_of
from scaledmm.ir import tensors, tosa, windows
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import before, operands, origin, producer, replace
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32
from scaledmm.ir.values import Value
from scaledmm.ops.convolution import Window
from scaledmm.ops.matmul import Matmul, Role

NAME = "tosa.conv2d_block_scaled"


@dataclasses.dataclass(frozen=True)
class _Axis:
    """How the kernel moves along the height or the width."""

    size: Size
    kernel: int
    padding: Sequence[int]  # before and after
    stride: int
    dilation: int

    @property
    def room(self) -> Size:
        return self.size + sum(self.padding) - (self.kernel - 1) * self.dilation - 1

    @property
    def places(self) -> Size:
        return self.room // self.stride + 1


def describe(operation: mlir.Operation, constants: Constants) -> None:
    *planes, bias, pad, stride, dilation = operands(operation)
    with before(operation):
        image, image_scales, weight, weight_scales = (batches_of(each, operation, constants) for each in planes)
        count, *kernel, channels = _static(planes[2], operation)
        batch, *sizes, _ = tensors.sizes(tosa.stored(planes[0]))
        padding, strides, dilations = (_numbers(each, operation) for each in (pad, stride, dilation))
        axes = [_Axis(sizes[i], kernel[i], padding[2 * i : 2 * i + 2], strides[i], dilations[i]) for i in (0, 1)]
        _check(operation, axes)
        given = {
            Role.A: _patches(image, [batch, *sizes, image.dtype.stored_size(channels)], axes, 0, operation),
            Role.A_SCALE: _patches(image_scales, [batch, *sizes, channels // tosa.BLOCK], axes, E8M0_ONE, operation),
            Role.B: _rows(weight, [count, *kernel, weight.dtype.stored_size(channels)], operation),
            Role.B_SCALE: _rows(weight_scales, [count, *kernel, channels // tosa.BLOCK], operation),
            Role.BIAS: _bias(bias, count, operation),
        }
        shape = [batch, *(axis.places for axis in axes), count]
        rows, k = math.prod(shape[:3]), math.prod(kernel) * channels
        a, b = Operand(image.dtype, MX_SCALE), Operand(weight.dtype, MX_SCALE)
        matmul = Matmul(a, b, rows if isinstance(rows, int) else None, count, k, dtypes.F32, dtypes.F32)
        result = tensors.reshape(product(operation, matmul, given, constants), shape)
        replace(operation, [tosa.as_result(result, operation.result)])


def _static(weight: Value, operation: mlir.Operation) -> list[int]:
    if None in weight.type.shape:
        reason = f"{NAME} has a weight of dynamic size; only the batch, the height and the width may vary between calls"
        raise UnsupportedProgramError(Diagnostic(origin(operation), reason))
    return [size for size in weight.type.shape if size is not None]


def _numbers(shape: Value, operation: mlir.Operation) -> list[int]:
    if (literal := producer(shape, "tosa.const_shape")) is None:
        reason = f"the padding, the stride and the dilation of {NAME} must each be a tosa.const_shape"
        raise UnsupportedProgramError(Diagnostic(origin(operation), reason))
    return list(literal.attributes["values"])  # TOSA's verifier has checked their ranges


def _check(operation: mlir.Operation, axes: Sequence[_Axis]) -> None:
    for axis in axes:
        tosa.require_sizes(axis.size >= 1, operation)
        tosa.require_sizes(axis.room >= 0, operation)
        tosa.require_equal(axis.room % axis.stride, 0, operation)


def _of_shape(plane: Batches, shape: Sequence[Size], operation: mlir.Operation) -> Value:
    assert plane.value is not None
    for found, needed in zip(tensors.sizes(plane.value), shape, strict=True):
        tosa.require_equal(found, needed, operation)
    return plane.value


def _patches(
    plane: Batches, shape: Sequence[Any], axes: Sequence[_Axis], padding: int, operation: mlir.Operation
) -> Batches:
    """Of the elements or the scales, whose bytes have this `shape`. `padding` is the byte outside the image."""
    source, (batch, _, _, depth) = _of_shape(plane, shape, operation), shape
    places, kernel = [axis.places for axis in axes], [axis.kernel for axis in axes]
    moves = [Window(axis.kernel, axis.stride, axis.padding[0], axis.dilation) for axis in axes]
    patches = windows.patches(source, moves, places, depth, padding)
    rows = tensors.reshape(patches, [1, batch * math.prod(places), math.prod(kernel) * depth])
    return Batches(rows, plane.dtype, None)


def _rows(plane: Batches, shape: Sequence[int], operation: mlir.Operation) -> Batches:
    """Of the weight's elements or scales: a row for each output channel."""
    flat = [1, shape[0], math.prod(shape[1:])]
    value = tensors.reshape(_of_shape(plane, shape, operation), flat)
    return Batches(value, plane.dtype, plane.constant and (plane.constant[0], plane.constant[1].reshape(flat)))


def _bias(bias: Value, count: int, operation: mlir.Operation) -> Batches:
    """A bias of one element serves every channel."""
    size = tensors.dim(bias, 0)
    tosa.require_equal((size - 1) * (size - count), 0, operation)
    return Batches(
        tensors.generate([1, 1, count], F32, lambda *at: tensors.extract(bias, at[2] % size)), dtypes.F32, None
    )

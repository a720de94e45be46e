"""Quantised convolutions as TOSA: one `tosa.conv2d_block_scaled`, or else the patches that their matmul takes."""

from __future__ import annotations

import functools
import math

import numpy as np

from scaledmm.core.weights import Array, Weight
from scaledmm.exporter import constants
from scaledmm.exporter.bridge import replace_by_tosa, to_tosa
from scaledmm.exporter.rows import layout
from scaledmm.exporter.rows.extents import size_of, sizes_of
from scaledmm.exporter.rows.products import fitted
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.ir import dialect, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before
from scaledmm.ir.torch_ops import OPAQUE
from scaledmm.ir.types import F32, tensor
from scaledmm.ir.values import Value, emit
from scaledmm.kernels.tosa import quantisers
from scaledmm.lowering.describing.convolutions import read_patches
from scaledmm.ops.convolution import Patches, QuantisedConvolution, Window
from scaledmm.ops.matmul import Role
from scaledmm.ops.registry import QUANTISED_CONVOLUTION


def write_convolutions(program: Program) -> None:
    for operation in program.operations(OPAQUE, QUANTISED_CONVOLUTION.ir_name):
        with before(operation):
            if operation.name != OPAQUE:
                made = _one_op(program, operation)
            elif call := read_patches(operation):
                made = _patches(call.patches, to_tosa(call.image, operation))
            else:
                continue
            *places, width = sizes_of(made)
            replace_by_tosa(operation, layout.reshaped(made, [math.prod(places), width]))


def _one_op(program: Program, operation: mlir.Operation) -> Value:
    convolution, given = dialect.description_of(operation), dialect.arguments_of(operation)
    matmul, patches = convolution.matmul, convolution.patches
    sizes, strides, margins, gaps = patches.geometry
    image = _deepened(patches, to_tosa(given[Role.A], operation))
    places = patches.places(sizes_of(image)[1:3])
    image, widths = fitted(image, [window.reach + 1 for window in patches.windows], strides, margins)
    weight = functools.partial(_weight, program, convolution, given)
    filters = [
        weight(Role.B, (matmul.n, *sizes, patches.depth), matmul.b.element.in_tosa),
        weight(Role.B_SCALE, (matmul.n, *sizes, patches.depth // tosa.BLOCK), dtypes.E8M0),
    ]
    bias = to_tosa(given[Role.BIAS], operation) if matmul.bias else tosa.const(0, tensor((matmul.n,), F32))
    pixels = quantisers.quantise(matmul.a.quantiser, image, None, successor=False)
    operands = [*pixels, *filters, layout.reshaped(tosa.cast(bias, dtypes.F32), [matmul.n])]
    type = tensor((patches.image[0], *(size if isinstance(size, int) else None for size in places), matmul.n), F32)
    shapes = map(tosa.shape, (widths, strides, gaps))
    return tosa.cast(emit("tosa.conv2d_block_scaled", [*operands, *shapes], type, **tosa.block_size()), matmul.result)


def _weight(
    program: Program,
    convolution: QuantisedConvolution,
    given: dict[Role, Value],
    role: Role,
    shape: tuple[int, ...],
    dtype: DType,
) -> Value:
    source = str(dialect.weight_name(given[role]))

    def load() -> Array:
        return constants.converted(convolution.matmul, role, program.weights[source].load()).reshape(-1).view(np.uint8)

    program.weights[name := f"{source}/tosa.filters"] = Weight(dtypes.U8, (math.prod(shape),), load)
    return dialect.weight(name, tensor(shape, tosa.element(dtype)))


def _deepened(patches: Patches, image: Value) -> Value:
    return layout.padded(image, 3, 0, patches.depth - patches.channels, 0)


def _patches(patches: Patches, image: Value) -> Value:
    """The columns' taps are joined first, so that the channels end up in a patch's order."""
    image = _deepened(patches, image)
    for axis in 2, 1:
        image = _taps(image, axis, patches.windows[axis - 1])
    return image


def _taps(x: Value, axis: int, window: Window) -> Value:
    """TOSA's slice has no step, so the axis is cut into runs as long as the stride, of which each gives its first."""
    count, stride = window.outputs(size_of(x, axis)), window.stride
    x = layout.padded(x, axis, window.padding, window.padding + stride - 1, 0)

    def tap(start: int) -> Value:
        part, sizes = layout.sliced(x, axis, start, count * stride), sizes_of(x)
        if stride == 1:
            return part
        runs = layout.reshaped(part, [*sizes[:axis], count, stride, *sizes[axis + 1 :]])
        return layout.reshaped(layout.sliced(runs, axis + 1, 0, 1), [*sizes[:axis], count, *sizes[axis + 1 :]])

    return layout.joined(list(map(tap, range(0, window.reach + 1, window.dilation))), 3)

"""A convolution on a CPU, as a matmul of its filters by an image that is never unfolded.

One pass pads the image, and deals its pixels out into a plane for each phase of the strides. Each tap of a filter then
reads one plane at a fixed offset, so a row of the unfolded image is a run of memory. Output rows are as long as the
planes' rows, and are cropped at the end.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from scaledmm.core.target import Target
from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import tensors, vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, dispatch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import F32, vector
from scaledmm.ir.values import Value, as_value, constant
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu import isa
from scaledmm.kernels.cpu.access import store_up_to
from scaledmm.kernels.cpu.gemm import Gemm, encode, engine_for, left_operand
from scaledmm.kernels.cpu.matmul.engines import Floats, Pairs
from scaledmm.kernels.kernel import Kernel
from scaledmm.ops.convolution import Convolution, Window

_WIDEST_STRIDE = 4  # at which whole vectors are worth loading


def select(convolution: Convolution, target: Target) -> Kernel:
    engine = engine_for(isa.best_for(target), convolution.dtype, _taps(convolution))
    return Kernel(f"{engine.isa.name} {engine.name}", functools.partial(_build, convolution, engine))


def _taps(convolution: Convolution) -> int:
    return convolution.channels // convolution.groups * math.prod(window.size for window in convolution.windows)


@dataclass(frozen=True)
class _Axis:
    window: Window
    length: Size  # of the image

    @property
    def phases(self) -> int:
        return min(self.window.stride, self.window.reach + 1)

    @property
    def outputs(self) -> Size:
        return self.window.outputs(self.length)

    @property
    def extent(self) -> Size:
        """Of a plane."""
        return self.outputs + self.window.reach // self.window.stride

    def tap(self, index: Value) -> tuple[Value, Value]:
        """The phase that a tap reads, and how far ahead of the output."""
        return index * self.window.dilation % self.window.stride, index * self.window.dilation // self.window.stride

    def inside(self, phase: Value) -> tuple[Value, Value]:
        """The range of a plane's positions that are not padding."""
        first, last = (
            ceil_div((self.window.padding - phase + edge).max(0), self.window.stride) for edge in (0, self.length)
        )
        return first, last.min(self.extent)

    def source(self, phase: Value, position: Value) -> Value:
        return position * self.window.stride + phase - self.window.padding


@dataclass(frozen=True)
class _Planes:
    """The padded image: [batch][channel][row phase][column phase][row][column], with spare room after each channel."""

    convolution: Convolution
    engine: Floats | Pairs
    height: Size
    width: Size

    @property
    def rows(self) -> _Axis:
        return _Axis((Window(), *self.convolution.windows)[-2], self.height)

    @property
    def columns(self) -> _Axis:
        return _Axis(self.convolution.windows[-1], self.width)

    @property
    def channel_size(self) -> Size:
        """A whole number of panels, with one to spare for the last to read past the planes."""
        rows, columns, panel = self.rows, self.columns, self.gemm.panel
        return (ceil_div(rows.extent * columns.extent * (rows.phases * columns.phases), panel) + 1) * panel

    @property
    def gemm(self) -> Gemm:
        """Of one group of one image."""
        convolution, rows, columns = self.convolution, self.rows, self.columns
        pixels = (rows.outputs - 1) * columns.extent + columns.outputs
        return Gemm(self.engine, convolution.filters // convolution.groups, pixels, _taps(convolution))

    def at(self, row_phase: Value, column_phase: Value, row: Value, column: Value) -> Value:
        plane = row_phase * self.columns.phases + column_phase
        return (plane * self.rows.extent + row) * self.columns.extent + column

    def fill(self, image: Buffer, planes: Buffer) -> None:
        """The workgroup's channel."""
        rows, columns, lanes, dtype = self.rows, self.columns, self.engine.isa.lanes, self.convolution.dtype
        image = image.window(workgroup() * self.height * self.width)
        planes = planes.window(workgroup() * self.channel_size)

        def copy_row(row_phase: Value, phase: Value, row: Value) -> None:
            (first, last), start = columns.inside(phase), rows.source(row_phase, row) * self.width

            def copy(count: int, column: Value) -> None:
                span = (count - 1) * stride + 1
                pixels = vectors.shuffle(
                    image.load(start + columns.source(phase, column), span), range(0, span, stride)
                )
                planes.store(self.at(row_phase, phase, row, column), codecs.decode(pixels, dtype))

            if (stride := columns.window.stride) <= _WIDEST_STRIDE:
                whole = first + (last - first).max(0) // lanes * lanes
                loop(first, whole, lanes, functools.partial(copy, lanes))
                first = whole
            loop(first, last, 1, functools.partial(copy, 1))

        def copy_plane(plane: Value) -> None:
            row_phase = plane // columns.phases
            loop(*rows.inside(row_phase), 1, functools.partial(copy_row, row_phase, plane % columns.phases))

        loop(0, self.channel_size, lanes, lambda at: planes.store(at, constant(0.0, vector(lanes, F32))))
        loop(0, rows.phases * columns.phases, 1, copy_plane)

    def multiply(self, planes: Buffer, weight: Buffer, *rest: Buffer) -> None:
        convolution, rows, columns, gemm = self.convolution, self.rows, self.columns, self.gemm
        (*bias, result), first_filter = rest, workgroup(2) % convolution.groups * gemm.m
        planes = planes.window(workgroup(2) * (convolution.channels // convolution.groups) * self.channel_size)

        def read(tap: Value, pixel: Value) -> Value:
            line = tap // columns.window.size
            row_phase, row = rows.tap(line % rows.window.size)
            column_phase, column = columns.tap(tap % columns.window.size)
            start = line // rows.window.size * self.channel_size + self.at(row_phase, column_phase, row, column)
            return planes.load(start + pixel, gemm.panel)

        def write(filter: Value, pixel: Value, sums: Value) -> None:
            if bias:
                sums += vectors.splat(codecs.decode(bias[0].item(first_filter + filter), convolution.dtype), gemm.panel)
            start = (workgroup(2) * gemm.m + filter) * self.stored_pixels
            store_up_to(result, start, pixel, encode(self.engine, sums, convolution.dtype), gemm.n)

        gemm.run(weight.window(first_filter * gemm.k), read, write)

    @property
    def stored_pixels(self) -> Size:
        return self.gemm.n if len(self.convolution.windows) == 1 else self.rows.outputs * self.columns.extent


def _build(convolution: Convolution, engine: Floats | Pairs, symbol: str, given: Mapping[str, Value]) -> list[Value]:
    batch, channels, *pixels = tensors.sizes(given["input"])
    sizes, planes_of = [1, *pixels][-2:], functools.partial(_Planes, convolution, engine)
    layout, count = planes_of(*sizes), as_value(batch) * channels
    (planes,) = dispatch(
        f"{symbol}_pad",
        [count],
        sizes,
        [given["input"]],
        [([count * layout.channel_size], F32)],
        lambda height, width, *buffers: planes_of(height, width).fill(*buffers),
    )
    inputs = [
        planes,
        left_operand(engine, given["weight"], convolution.dtype),
        *([given["bias"]] if "bias" in given else []),
    ]
    shape = [batch, convolution.filters, *[layout.rows.outputs, layout.columns.outputs][-len(pixels) :]]
    stored = shape if len(pixels) == 1 else [*shape[:-1], layout.columns.extent]
    (result,) = dispatch(
        f"{symbol}_multiply",
        layout.gemm.grid(batch * convolution.groups),
        sizes,
        inputs,
        [(stored, given["input"].type.element)],
        lambda height, width, *buffers: planes_of(height, width).multiply(*buffers),
    )
    return [tensors.part(result, [0] * len(shape), shape)]

"""A quantised convolution on the matmul's microkernels. The image is never unfolded.

The pass that quantises A gives each pixel the records of a matmul's row, and leaves a border of zeros around them.
A block of a patch is then a block of one pixel, which lies at the same distance from every patch's first pixel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from scaledmm.core.target import Target
from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import tensors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, dispatch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I32, Type, vector
from scaledmm.ir.values import Value, as_value, constant, select
from scaledmm.kernels.cpu import isa, rows
from scaledmm.kernels.cpu.matmul import fusing, kernel_of, make_plan, multiply
from scaledmm.kernels.cpu.matmul.plan import CHUNK, CpuPlan
from scaledmm.kernels.cpu.matmul.sources import Source
from scaledmm.kernels.cpu.matmul.tiles import Tile
from scaledmm.kernels.kernel import Inline, Kernel, NoKernel, Site, kernel_name
from scaledmm.kernels.rows.tracing import trace
from scaledmm.ops.convolution import Patches, QuantisedConvolution, Window
from scaledmm.ops.matmul import Role


def select_kernel(convolution: QuantisedConvolution, target: Target) -> Kernel | NoKernel:
    matmul, patches = convolution.matmul, convolution.patches
    plan = make_plan(matmul, isa.best_for(target))
    if isinstance(plan, NoKernel):
        return plan
    if not (convolution.rounds_pixels and matmul.b.constant and plan.block == plan.grain) or plan.row_exponents:
        return NoKernel("a whole patch shares a scale")
    if _of_pixels(plan, patches).k != patches.depth:
        return NoKernel("a pixel is padded by whole blocks")
    return replace(kernel_of(plan), build=Inline(functools.partial(_build, plan, patches), for_few_rows=False))


def _of_pixels(plan: CpuPlan, patches: Patches) -> CpuPlan:
    return replace(plan, matmul=replace(plan.matmul, k=patches.channels))


@dataclass(frozen=True)
class _Axis:
    """Of the prepared image. A window of one pixel never reads those between its places, so they are left out."""

    window: Window
    length: Size

    @property
    def skip(self) -> int:
        return self.window.stride if self.window.size == 1 else 1

    @property
    def stride(self) -> int:
        return self.window.stride // self.skip

    @property
    def places(self) -> Size:
        return self.window.outputs(self.length)

    @property
    def extent(self) -> Size:
        return self.places if self.skip > 1 else self.length + 2 * self.window.padding

    @property
    def inside(self) -> tuple[Value, Value]:
        """The range of positions that are not padding."""
        first, last = (as_value(ceil_div(edge + self.window.padding, self.skip)) for edge in (0, self.length))
        return first.min(self.extent), last.min(self.extent)

    def source(self, position: Value) -> Value:
        return position * self.skip - self.window.padding


@dataclass(frozen=True)
class _Image:
    pixels: CpuPlan
    batch: Size
    rows: _Axis
    columns: _Axis

    @classmethod
    def of(cls, plan: CpuPlan, patches: Patches, batch: Size, *lengths: Size) -> _Image:
        return cls(_of_pixels(plan, patches), batch, *map(_Axis, patches.windows, lengths))

    @property
    def count(self) -> Size:
        """Of the prepared pixels."""
        return self.batch * self.rows.extent * self.columns.extent

    @property
    def m(self) -> Size:
        return self.batch * self.rows.places * self.columns.places

    def prepare(self, prepare: Callable[..., None], prepared: Buffer) -> None:
        """The workgroup's row of pixels."""
        rows, columns, plan = self.rows, self.columns, self.pixels
        y, (top, bottom), (left, right) = workgroup(0), rows.inside, columns.inside
        start = (workgroup(1) * rows.extent + y) * columns.extent
        right = select((y >= top) & (y < bottom), right, left)
        line = (workgroup(1) * rows.length + rows.source(y)) * columns.length

        def clear(x: Value) -> None:
            def chunk(index: Value) -> None:
                prepared.store(plan.record_at(index, start + x, self.count), constant(0, vector(plan.record, I32)))

            loop(0, plan.chunks, 1, chunk)

        def source(pixel: Value) -> Value:
            return line + columns.source(pixel - start)

        loop(0, left, 1, clear)
        prepare(self.count, start + left, start + right, source)
        loop(right, columns.extent, 1, clear)

    def patch_at(self, row: Value) -> Value:
        """The first record of the first pixel of a row of A. Those past the last repeat it."""
        rows, columns, row = self.rows, self.columns, row.min(self.m - 1)
        line, x = row // columns.places, row % columns.places
        y = line // rows.places * rows.extent + line % rows.places * rows.stride
        return (y * columns.extent + x * columns.stride) * self.pixels.record

    def block_at(self, k: Value) -> tuple[Value, Value]:
        """From `patch_at` to the record that holds a patch's k-th value, and where in that record's chunk it is."""
        tap, channel = k // self.pixels.k, k % self.pixels.k
        rows, columns = self.rows.window, self.columns.window
        pixel = tap // columns.size * rows.dilation * self.columns.extent + tap % columns.size * columns.dilation
        return as_value(self.pixels.record_at(channel // CHUNK, pixel, self.count)), channel % CHUNK


@dataclass(frozen=True)
class _Shifted:
    """A source of B whose positions are those of a pixel's chunk."""

    b: Source
    by: Value

    def words(self, at: Value, count: int) -> Iterator[Value]:
        return self.b.words(at + self.by, count)

    def scales(self, at: Value) -> list[Value]:
        return self.b.scales(at + self.by)


@dataclass(frozen=True)
class _Block(Tile):
    patches: Sequence[Value]

    def _record(self, row: int) -> Size:
        return self.patches[row] + self.record

    def _prefetch_next_tile(self, at: Value) -> None:
        """Its pixels are mostly this tile's neighbours."""


@dataclass(frozen=True)
class _Tile(Tile):
    image: _Image
    k: Value  # of the chunk's first value
    patches: Sequence[Value]

    def _add_block(self, at: Value, length: Value, totals: Sequence[Value]) -> list[Value]:
        record, within = self.image.block_at(self.k + at)
        b: Any = _Shifted(self.b, at - within)
        block = _Block(self.plan, self.prepared, record, self.height, b, self.patches)
        return block._add_block(within, within + self.plan.span, totals)


@dataclass(frozen=True)
class _Band(multiply.Band):
    image: _Image

    def tile(self, b: Source, chunk: Value, height: int, first: Value) -> Tile:
        patches = [self.image.patch_at(first + row) for row in range(height)]
        return _Tile(self.plan, self.prepared, 0, height, b, self.image, chunk * CHUNK, patches)


def _prepared(site: Site, patches: Patches, image_of: Callable[..., _Image], stored: Value) -> Value:
    """Where every pixel is read, this also computes the batch norm, the activation and the residual before it."""
    *sizes, channels = tensors.sizes(stored)
    image, pixels = image_of(*sizes), tensors.reshape(stored, [math.prod(sizes), channels])
    takes_in = image.rows.skip == image.columns.skip == 1 and fusing.takes_in(image.pixels)
    traced = trace(site, [pixels], rows.limits(image.pixels.isa)) if takes_in else None

    def run(prepare: Callable[..., None], prepared: Buffer, *sizes: Size) -> None:
        image_of(*sizes).prepare(prepare, prepared)

    grid, words = [image.rows.extent, image.batch], image.pixels.row_factor_at(0, image.count)
    return fusing.launch(image.pixels, site, {Role.A: pixels}, traced, fusing.Order(patches, sizes, grid, words, run))


def _build(plan: CpuPlan, patches: Patches, site: Site, arguments: Mapping[Role, Value]) -> list[Value]:
    sizes, image_of = tensors.sizes(arguments[Role.A])[:3], functools.partial(_Image.of, plan, patches)
    image, prepared = image_of(*sizes), _prepared(site, patches, image_of, arguments[Role.A])
    extras = {role: arguments[role] for role in multiply.EXTRAS if role in arguments}

    def body(batch: Size, height: Size, width: Size, prepared: Buffer, packed: Buffer, *rest: Buffer) -> None:
        image, first = image_of(batch, height, width), workgroup(1) * multiply.band_height(plan)
        band = multiply.Band.at(plan, image.m, first, prepared, packed, dict(zip(extras, rest, strict=False)), rest[-1])
        _Band(**{field.name: getattr(band, field.name) for field in fields(band)}, image=image).run()

    grid = [multiply.workgroups_across(plan), ceil_div(image.m, multiply.band_height(plan))]
    inputs, output = (
        [prepared, arguments[Role.B], *extras.values()],
        ([image.m, plan.n], Type(plan.matmul.result.storage)),
    )
    return dispatch(kernel_name("scaledmm_convolve", plan.matmul, patches), grid, sizes, inputs, [output], body)

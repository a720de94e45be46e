"""The pixels under one tap of a window, for a vector of its places, straight from the image.

Places count along the result's rows and on into the next, so nothing is cropped. Those of one row read one run of the
image. A run is loaded whole, and a mask takes the place of padding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scaledmm.formats.dtypes import DType
from scaledmm.ir import vectors
from scaledmm.ir.control import loop, when
from scaledmm.ir.dispatch import Buffer
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I32, INDEX, vector
from scaledmm.ir.values import Value, as_value, constant, select
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.matmul.plan import LINE
from scaledmm.ops.convolution import Window

_WIDEST_STRIDE = 4  # at which whole runs are worth loading
_AHEAD = 4  # channels
_MOST_TAPS = 9  # that are unrolled


@dataclass(frozen=True)
class Geometry:
    """Of a window on one channel. An image of one dimension has a single row."""

    rows: Window
    columns: Window
    height: Size
    width: Size

    @classmethod
    def of(cls, windows: Sequence[Window], lengths: Sequence[Size]) -> Geometry:
        rows, columns = (Window(), *windows)[-2:]
        return cls(rows, columns, *[1, *lengths][-2:])

    @property
    def pixels(self) -> Size:
        return self.height * self.width

    @property
    def line(self) -> Size:
        """The places in a row."""
        return self.columns.outputs(self.width)

    @property
    def places(self) -> Size:
        return self.rows.outputs(self.height) * self.line

    @property
    def unrolled(self) -> tuple[int, int]:
        """The rows and columns of the taps that one piece of code reads: the window, one row of it, or one tap."""
        rows, columns = self.rows.size, self.columns.size
        return (rows, columns) if rows * columns <= _MOST_TAPS else (1, columns if columns <= _MOST_TAPS else 1)

    @property
    def parts(self) -> int:
        """How many such pieces a window has."""
        return self.rows.size * self.columns.size // math.prod(self.unrolled)

    @property
    def is_one_run(self) -> bool:
        """Whether each row's run starts where the last one's ends."""
        keeps_width = self.columns.stride == self.rows.stride == 1 and self.columns.reach == 2 * self.columns.padding
        return keeps_width or (isinstance(self.height, int) and self.rows.outputs(self.height) == 1)


class Places:
    """`lanes` of them, from `first` on. What all taps and channels share is computed here, once."""

    def __init__(self, geometry: Geometry, image: Buffer, dtype: DType, first: Value, lanes: int) -> None:
        self.geometry, self.image, self.dtype, self.lanes = geometry, image, dtype, lanes
        rows, columns, line = geometry.rows, geometry.columns, geometry.line
        each = self._splat(first) + constant(range(lanes), vector(lanes, I32))
        self._row = each // self._splat(line)
        self._y = self._row * rows.stride - rows.padding
        self._x = (each - self._row * self._splat(line)) * columns.stride - columns.padding
        self._first_row = first // line
        self._last_row = (
            self._first_row if geometry.is_one_run else (first + lanes - 1).min(geometry.places - 1) // line
        )
        self._origin = first * columns.stride - (geometry.width * rows.padding + columns.padding)
        ends = self._run(self._first_row), self._run(self._last_row)
        self._lowest = ends[0].min(ends[1])
        self._highest = ends[0].max(ends[1]) + (geometry.width * rows.reach + columns.reach + lanes * columns.stride)

    def fold(
        self,
        channel: Value,
        part: Value,
        outside: float,
        step: Callable[..., Sequence[Value] | None],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        """`carried = step(tap, pixels, *carried)` for the taps of one part of the window, with pixels in float32.

        `channel` counts through the batch. Where a run would reach past an end of the tensor, no runs are loaded.
        """
        (rows, columns), (row, column) = self.geometry.unrolled, self._first_tap(part)

        def by_runs() -> Sequence[Value]:
            found = carried
            for tap in range(rows * columns):
                pixels = self._by_runs(channel, row + tap // columns, column + tap % columns, outside)
                found = step(tap, pixels, *found) or ()
            return found

        def one_tap(tap: Value, *found: Value) -> Sequence[Value] | None:
            return step(tap, self._one_by_one(channel, row + tap // columns, column + tap % columns, outside), *found)

        def one_by_one() -> list[Value]:
            return loop(0, rows * columns, 1, one_tap, carried)

        if self.geometry.columns.stride > _WIDEST_STRIDE:
            return one_by_one()
        start = channel * self.geometry.pixels
        is_within = (start + self._lowest >= 0) & (start + self._highest <= self.image.size)
        return when(is_within, by_runs, one_by_one, [each.type for each in carried])

    def prefetch_next(self, channel: Value, part: Value) -> None:
        """Channels lie too far apart for a core to foresee: what a later one reads now, and this one next time."""
        (row, column), span = self._first_tap(part), self.lanes * self.geometry.columns.stride
        if self.geometry.columns.stride > _WIDEST_STRIDE:
            return
        rows, line = self.geometry.unrolled[0], 8 * LINE // self.image.element.bits
        for ahead in range(0, span + line, line):
            for each in range(rows):
                self.image.prefetch(
                    self._start(channel + _AHEAD, row + each, column) + self._run(self._first_row) + ahead
                )
        for ahead in range(span, 2 * span, line):
            self.image.prefetch(
                self._start(channel, row + rows - 1, column) + self._run(self._last_row) + ahead, level=2
            )

    def _first_tap(self, part: Value) -> tuple[Value, Value]:
        """Its row and column. Those that cannot vary are constants, so that their masks are computed once."""
        across = self.geometry.columns.size // self.geometry.unrolled[1]
        return part // across if self.geometry.parts > 1 else as_value(0), part % across

    def _by_runs(self, channel: Value, row: Size, column: Size, outside: float) -> Value:
        geometry, stride = self.geometry, self.geometry.columns.stride
        start = self._start(channel, row, column)

        def run(line: Value) -> Value:
            span = self.lanes * stride
            return vectors.shuffle(self.image.load(start + self._run(line), span), range(0, span, stride))

        def merge(line: Value, so_far: Value) -> list[Value]:
            return [select(self._row.eq(self._splat(line)), run(line), so_far)]

        stored = run(self._first_row)
        if not geometry.is_one_run:
            (stored,) = loop(self._first_row + 1, self._last_row + 1, 1, merge, [stored])
        return select(self._tap(row, column)[2], codecs.decode(stored, self.dtype), outside)

    def _one_by_one(self, channel: Value, row: Size, column: Size, outside: float) -> Value:
        y, x, inside = self._tap(row, column)
        offsets, start = select(inside, y * self._splat(self.geometry.width) + x, 0), channel * self.geometry.pixels
        stored = [self.image.item(start + vectors.lane(offsets, lane).to(INDEX)) for lane in range(self.lanes)]
        return select(inside, codecs.decode(vectors.from_lanes(stored), self.dtype), outside)

    def _start(self, channel: Value, row: Size, column: Size) -> Value:
        geometry = self.geometry
        within = geometry.width * (row * geometry.rows.dilation) + column * geometry.columns.dilation
        return channel * geometry.pixels + within

    def _tap(self, row: Size, column: Size) -> tuple[Value, Value, Value]:
        geometry = self.geometry
        y = self._y + self._splat(row * geometry.rows.dilation)
        x = self._x + self._splat(column * geometry.columns.dilation)
        return y, x, y.is_index_of(self._splat(geometry.height)) & x.is_index_of(self._splat(geometry.width))

    def _run(self, line: Value) -> Value:
        """Where the first lane would read for the first tap, if all lanes were of this row."""
        geometry = self.geometry
        return self._origin + line * (geometry.width * geometry.rows.stride - geometry.line * geometry.columns.stride)

    def _splat(self, size: Size) -> Value:
        return vectors.splat(as_value(size).to(I32), self.lanes)

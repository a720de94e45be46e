"""One kernel's choices, and the layout in memory of its packed B and its prepared A.

B is cut into panels of columns, two registers wide, and K into chunks.

Packed B, in bytes:    elements [stream][panel][round][strip][column][unit], block scales [panel][block][column],
                       factors [column]
Prepared A, in words:  records [chunk][row], factors [row]
A record:              elements, the scales' parts [part][block], the words that sums start from [block]

A factor is a float32 that multiplies a whole row or column of the result. A round is a few values along K, whose
strips are dealt out among the streams: a core fetches four places in memory at once much faster than one.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from scaledmm.formats.dtypes import BF16, E4M3, F32, DType
from scaledmm.formats.layouts import ceil_div, round_up
from scaledmm.formats.operands import Operand, Scale
from scaledmm.ir.tensors import Size, static
from scaledmm.ir.values import select
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.isa import NEAR, Isa
from scaledmm.kernels.cpu.matmul.decoders import SCALE_NANS, Decoder, NanCodes
from scaledmm.kernels.cpu.matmul.engines import Bytes, Engine, Floats, Integers, Pairs
from scaledmm.kernels.cpu.matmul.scalings import BlockScaling, Factors, scaling_for
from scaledmm.ops.matmul import Matmul

CHUNK = 256  # values along K: a decoded chunk of a panel stays in L1, and short sums keep the error small
MIDDLE, SHORT = 4, 2  # rows of the tiles that take what the tall ones leave, or a whole small batch
_MOST_GAIN = 2.0**111  # by which any low-precision float can be multiplied
LINE = 64  # bytes of a cache line
_STREAMS = 4
_SMALL_BYTES = 5 << 20
_WIDE = (F32, BF16)  # types with all of float32's range
_UNROLLED = 96  # panel-wide multiply-adds in a loop's body, at most


def block_scale(operand: Operand) -> Scale | None:
    """The operand's scale, if it changes along K."""
    return operand.scale if operand.scale and operand.scale.block_k else None


def outer_scale(operand: Operand) -> Scale | None:
    """The operand's scale, if it can wait until the sum is complete."""
    return None if block_scale(operand) else operand.scale


def bits_above_one(dtype: DType) -> int:
    """No finite value of a type exceeds two to this power."""
    return math.ceil(math.log2(dtype.largest))


@dataclass(frozen=True)
class CpuPlan:
    matmul: Matmul
    n: Size  # if it is dynamic, each function that is built puts its own value here
    engine: Engine
    decoder: Decoder
    abreast: int = 1  # panels that a tile takes as one. Only a tile's own plan has more

    @property
    def isa(self) -> Isa:
        return self.engine.isa

    @property
    def a_gain(self) -> float:
        """A prepared value of A over the true one. As far as float32 allows, it cancels the decoder's gain."""
        if isinstance(self.engine, Integers):
            return 1 / self.matmul.a.element.least
        return min(1 / self.decoder.gain, _MOST_GAIN)

    @property
    def sum_gain(self) -> float:
        """A sum of products over the true one."""
        return self.a_gain * self.decoder.gain

    @functools.cached_property
    def row_exponents(self) -> tuple[int, int] | None:
        """The range into which a power of two brings the exponent of each row's largest value, if A needs that.

        Products are summed before B's scales apply, and `vdpbf16ps` drops subnormals. So a row is lowered until no sum
        can overflow, and lifted as far as none can that would not have. The row's factor undoes it.
        """
        a, b = self.matmul.a, self.matmul.b
        of_a, of_b, terms = block_scale(a), block_scale(b), self.k.bit_length()
        is_b_bounded = of_b is None or of_b.dtype == E4M3
        if not (of_a.dtype in _WIDE and is_b_bounded if of_a else a.scale is None and a.element in _WIDE):
            return None
        if b.element in _WIDE:
            return (-2 - terms, 127) if isinstance(self.engine, Pairs) else None
        most = 126 - terms - bits_above_one(b.element) - bits_above_one(E4M3) * bool(of_b and is_b_bounded)
        return (most if is_b_bounded else most - 128), most

    @functools.cached_property
    def block_scales(self) -> list[Scale]:
        return [scale for scale in map(block_scale, (self.matmul.a, self.matmul.b)) if scale]

    @functools.cached_property
    def scaling(self) -> BlockScaling | None:
        a, b = (scale.dtype if scale else None for scale in map(block_scale, (self.matmul.a, self.matmul.b)))
        return scaling_for(a, b, self.isa, bool(self.row_exponents)) if a or b else None

    @property
    def missed_scales(self) -> NanCodes | None:
        """If B's block scales are read by `quick_scales`, the NaNs among them, which go to the factors instead."""
        scale = block_scale(self.matmul.b)
        if scale is None or not (self.parts and self.isa.halves and isinstance(self.scaling, Factors)):
            return None
        return SCALE_NANS.get(scale.dtype)

    @property
    def scale_gain(self) -> float:
        """One of B's decoded block scales over the true one. A's scales undo it."""
        return codecs.float16_gain(E4M3) if self.missed_scales == SCALE_NANS[E4M3] else 1

    @property
    def parts(self) -> int:
        """How many floats each of A's block scales becomes."""
        return self.scaling.parts if self.scaling and block_scale(self.matmul.a) else 0

    @property
    def block(self) -> int:
        """How many values along K are summed before a scale is applied. One of A's blocks may span several."""
        return min((scale.block_k for scale in self.block_scales if scale.block_k), default=CHUNK)

    @property
    def span(self) -> int:
        """How many values along K share one step of the totals: two of B's blocks, if they share a scale of A."""
        scale, pair = block_scale(self.matmul.a), 2 * self.block
        return pair if scale and scale.block_k == pair and self.k % pair == 0 else self.block

    @property
    def blocks(self) -> int:
        return ceil_div(self.matmul.k, self.block)

    @property
    def grain(self) -> int:
        """K is padded with zeros to a multiple of this."""
        return min(self.block, 32)

    @property
    def k(self) -> int:
        return round_up(self.matmul.k, self.grain)

    @property
    def chunks(self) -> int:
        return ceil_div(self.k, CHUNK)

    @property
    def panel(self) -> int:
        return 2 * self.isa.lanes * self.abreast

    @property
    def panels(self) -> Size:
        return ceil_div(self.n, self.panel)

    @property
    def tall(self) -> int:
        """The rows of a tile whose sums fill the registers. With block scales, each sum has a total beside it."""
        if self.span > self.block:  # and then a third value
            return MIDDLE
        if self.isa.registers == 16:  # most need twelve sums in flight, even if their totals must go to the stack
            return 4 if isinstance(self.engine, Bytes) and self.engine.row.widen else 6
        return 6 if self.scaling else 12

    @property
    def lone_panels(self) -> int:
        """How many a lone row takes at once: two, if each sum would wait for the last. Short blocks overlap anyway."""
        return 1 + (isinstance(self.engine, Floats) or (isinstance(self.engine, Pairs) and self.block > 32))

    @property
    def lone_ahead(self) -> int:
        """How far ahead a lone row asks in each stream. With fewer streams, as many bytes must be on their way."""
        return max(NEAR, self.isa.ahead * _STREAMS // (self.streams * self.lone_panels))

    @property
    def most_streamed(self) -> int:
        """Up to this many rows, each tile decodes B for itself."""
        return self.isa.registers // 4

    def step(self, height: int) -> int:
        """How many values along K the innermost loop of a tile of this height takes at a time."""
        words = 16 if height * 16 <= _UNROLLED else 8
        return min(self.grain, max(words * self.engine.depth, self.strip_depth))

    # Packed B.

    @property
    def strip_depth(self) -> int:
        return len(self.decoder.order)

    @property
    def strip_bytes(self) -> int:
        return self.panel * self.decoder.unit

    @property
    def strips(self) -> int:
        return self.k // self.strip_depth

    @property
    def round(self) -> int:
        """How many values along K are read together: those of a step of the tallest tile."""
        return self.step(self.tall)

    @property
    def round_strips(self) -> int:
        return self.round // self.strip_depth

    @property
    def streams(self) -> int:
        return max(1, min(_STREAMS, self.round_strips, self.round_strips * self.strip_bytes // LINE))

    @property
    def share(self) -> int:
        """The bytes of one round that lie together in each stream."""
        return self.round_strips // self.streams * self.strip_bytes

    @property
    def scale_bytes(self) -> int:
        """Of one block of a panel."""
        scale = block_scale(self.matmul.b)
        return self.panel * np.dtype(scale.dtype.numpy).itemsize if scale else 0

    @property
    def has_column_factors(self) -> bool:
        return bool(outer_scale(self.matmul.b) or self.decoder.missed or self.missed_scales)

    @property
    def stream_bytes(self) -> Size:
        return self.panels * (self.k // self.round) * self.share

    def round_at(self, panel: Size, round: Size) -> Size:
        """In the first stream."""
        return (panel * (self.k // self.round) + round) * self.share

    def within_round(self, strip: Size) -> Size:
        """From `round_at` to one of the round's strips."""
        byte = strip * self.strip_bytes
        return byte // self.share * self.stream_bytes + byte % self.share

    def strip_at(self, panel: Size, strip: Size) -> Size:
        return self.round_at(panel, strip // self.round_strips) + self.within_round(strip % self.round_strips)

    def scales_at(self, panel: Size, block: Size) -> Size:
        return self.streams * self.stream_bytes + (panel * self.blocks + block) * self.scale_bytes

    def column_factors_at(self, panel: Size) -> Size:
        return self.scales_at(self.panels, 0) + panel * (self.panel * 4)

    @property
    def packed_bytes(self) -> Size:
        return self.column_factors_at(self.panels if self.has_column_factors else 0)

    @property
    def is_small(self) -> bool:
        """Whether B is read so soon that each wait of the threads shows."""
        return isinstance(self.n, int) and static(self.packed_bytes) <= _SMALL_BYTES

    # Prepared A.

    @property
    def has_starts(self) -> bool:
        return self.decoder.offset != 0

    def part_at(self, part: int) -> int:
        """Within a record. The words that sums start from follow the last part."""
        return CHUNK // self.engine.depth + part * (CHUNK // self.block)

    @property
    def starts_at(self) -> int:
        return self.part_at(self.parts)

    @property
    def record(self) -> int:
        return self.part_at(self.parts + self.has_starts)

    def record_at(self, chunk: Size, row: Size, m: Size) -> Size:
        return (chunk * prepared_rows(m) + row) * self.record

    def row_factor_at(self, row: Size, m: Size) -> Size:
        return self.record_at(self.chunks, 0, m) + row

    @property
    def row_words(self) -> int:
        """Of a lone row."""
        return self.chunks * self.record + 1


def prepared_rows(m: Size) -> Size:
    """The last row is repeated to fill a short tile. A lone row has a tile of its own."""
    if isinstance(m, int):
        return m if m == 1 else round_up(m, SHORT)
    return select(m.eq(1), m, round_up(m, SHORT))

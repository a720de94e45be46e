"""How a strip of packed B becomes an engine's words.

A strip is `unit` bytes of each column of a panel, one column after another, a word at a time. A decoder may give a
column's values in any order, and all scaled by a power of two: A is prepared to match.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from scaledmm.core.weights import Array, number_type
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType, Specials
from scaledmm.formats.operands import Operand
from scaledmm.ir import vectors
from scaledmm.ir.types import F16, F32, I8, I16, I32, Type
from scaledmm.ir.values import Value, select
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.isa import Isa
from scaledmm.kernels.cpu.matmul import six_bits
from scaledmm.kernels.cpu.matmul.engines import Bytes, Engine, Pairs, Shorts
from scaledmm.kernels.exact import BIAS, MANTISSA_BITS


@dataclass(frozen=True)
class NanCodes:
    """The codes for which `code | ignored == pattern`."""

    ignored: int
    pattern: int

    def found_in(self, codes: Array) -> Array:
        """For each row of bytes."""
        found: Array = ((codes | self.ignored) == self.pattern).any(axis=1)
        return found


@dataclass(frozen=True)
class Decoder:
    unit: int
    order: tuple[int, ...]  # where along K the values of the words lie, counted from the strip's start
    decode: Callable[[Value], list[Value]]  # from the strip's bytes
    gain: float = 1.0  # a decoded value over the true one
    missed: NanCodes | None = None  # NaNs that it reads as numbers; packing makes their column's factor NaN
    offset: int = 0  # that it adds, for a `Dot` of unsigned bytes
    codes: tuple[int, ...] = ()  # if the strip is in the form of `six_bits.py`: what each of B's codes is stored as


_NANS = {Specials.ALL_ONES: NanCodes(0x80, 0xFF), Specials.NEGATIVE_ZERO: NanCodes(0, 0x80)}  # of an FP8 type
SCALE_NANS = {dtypes.E4M3: _NANS[Specials.ALL_ONES], dtypes.E8M0: NanCodes(0, codecs.NAN_SCALE)}
_EVEN_THEN_ODD = (0, 2, 4, 6, 1, 3, 5, 7)
# The first two bytes of each of four columns, and then their last two.
_PAIRS_OF_COLUMNS = (0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)


def decoder_for(b: Operand, engine: Engine, a: DType) -> Decoder | None:
    """From B's elements to the type of the engine's `Dot`, if that can be done exactly. `a` is the other factor's type.

    FP6 takes six bits if it is constant, and a byte if it is packed on each call, in whichever form it comes.
    """
    isa, element = engine.isa, b.element.in_tosa
    if isinstance(engine, Bytes):
        return _to_bytes(element, engine, b.constant)
    if isinstance(engine, Shorts):
        return _to_shorts(element)
    if isinstance(engine, Pairs):
        return _to_pairs(element, isa)
    if isa.fast_subnormals and element.family == "FP8" and element.specials in _NANS and a.low_precision:
        return _to_tiny_floats(element, isa)
    return _six_bits_to_floats(element) if element.family == "FP6" and b.constant else _to_floats(element, isa)


def e4m3_scales(isa: Isa, codes: Value) -> Value:
    """What `codecs.decode` gives, in a third of the instructions."""
    if not isa.halves:
        return codecs.decode(codes, dtypes.E4M3)
    is_nan = (codes.to(I16, signed=True) & 0x7F).eq(0x7F)
    halves = select(is_nan, -1, _as_half_bits(codes, dtypes.E4M3))
    return halves.bitcast(F16).to(F32) * (1 / codecs.float16_gain(dtypes.E4M3))


def quick_scales(codes: Value, dtype: DType) -> Value:
    """With NaN read as some other value. An E4M3 scale is multiplied by `codecs.float16_gain`."""
    if dtype == dtypes.E8M0:
        return (codes.to(I32) << MANTISSA_BITS).max(1 << MANTISSA_BITS - 1).bitcast(F32)
    return _as_half_bits(codes, dtype).bitcast(F16).to(F32)


def _to_bytes(element: DType, engine: Bytes, is_constant: bool) -> Decoder | None:
    if not (element.step or element.low_precision) or element.specials is not Specials.NONE:
        return None
    isa, gain = engine.isa, 1 / element.least
    largest = 128 if element.step else int(element.largest * gain)  # a quantiser leaves -128 out, but others may not
    if largest > engine.largest_b or (8, 16) not in isa.lookups:
        return None
    offset = largest if engine.row.unsigned else 0
    if element.step:
        return Decoder(4, (0, 1, 2, 3), lambda raw: [raw ^ offset], gain, offset=offset)
    table = (gain * _values(element)).astype(int).tolist()

    def looked_up(entries: list[int], codes: Value) -> Value:
        return isa.lookup([entry + offset for entry in entries], codes)

    def nibbles(raw: Value) -> list[Value]:
        return [looked_up(table, codes) for codes in _low_and_high_nibbles(raw)]

    def whole_bytes(raw: Value) -> list[Value]:
        size = select((raw & 16).eq(0), isa.lookup(table[:16], raw), isa.lookup(table[16:32], raw))
        return [select((raw & 32).eq(0), offset + size, offset - size)]

    if element.bits == 4:
        return Decoder(4, _EVEN_THEN_ODD, nibbles, gain, offset=offset)
    if element.family != "FP6":
        return None
    if not is_constant:
        return Decoder(4, (0, 1, 2, 3), whole_bytes, gain, offset=offset)
    bases, codes = six_bits.as_sums(table)

    def planes(raw: Value) -> list[Value]:
        return [looked_up(bases, low) + high for low, high in six_bits.fields(raw)]

    return Decoder(six_bits.UNIT, six_bits.ORDER, planes, gain, offset=offset, codes=codes)


def _to_shorts(element: DType) -> Decoder | None:
    def decode(raw: Value) -> list[Value]:
        """Each byte in the upper half of an int16."""
        pairs = vectors.reinterpret(raw, I16)
        return [pairs << 8, pairs & 0xFF00]

    return Decoder(4, (0, 2, 1, 3), decode, 256 / element.step) if element.step else None


def _six_bits_to_floats(element: DType) -> Decoder:
    def decode(raw: Value) -> list[Value]:
        words = (low.bitcast(I32) & 0x0F0F0F0F | high.bitcast(I32) << 2 for low, high in six_bits.fields(raw))
        return [codecs.decode(word >> shift, element) for word in words for shift in range(0, 32, 8)]

    return Decoder(six_bits.UNIT, six_bits.ORDER, decode, codes=tuple(range(64)))


def _to_pairs(element: DType, isa: Isa) -> Decoder | None:
    if element == dtypes.BF16:
        return Decoder(4, (0, 1), lambda raw: [raw.bitcast(I32)])
    if element.bits == 4 and (16, 32) in isa.lookups:
        table = _bfloat16_bits(element).tolist() * 2

        def nibbles(raw: Value) -> list[Value]:
            return [isa.lookup(table, raw.bitcast(I16) >> shift).bitcast(I32) for shift in (0, 4, 8, 12)]

        return Decoder(4, (0, 4, 1, 5, 2, 6, 3, 7), nibbles)
    if element.family != "FP8" or (8, 128) not in isa.lookups:
        return None
    bits = _bfloat16_bits(element)

    def magnitudes_and_signs(raw: Value) -> list[Value]:
        low, high = (isa.lookup(half.tolist(), raw).bitcast(I32) for half in (bits[:128] & 255, bits[:128] >> 8))
        high = high | raw.bitcast(I32) & 0x80808080
        return [low & 0x00FF00FF | high << 8 & 0xFF00FF00, low >> 8 & 0x00FF00FF | high & 0xFF00FF00]

    missed = _NANS[element.specials] if element.specials is Specials.NEGATIVE_ZERO else None
    return Decoder(4, (0, 2, 1, 3), magnitudes_and_signs, missed=missed)


def _to_floats(element: DType, isa: Isa) -> Decoder | None:
    if element.group > 1:
        return _nibbles_to_floats(element, isa) if element.bits == 4 else None
    if element == dtypes.BF16:
        return Decoder(4, (0, 1), _pair_to_floats)
    if isa.halves and codecs.fits_float16_fields(element):
        return _through_halves(element, isa)
    storage = Type(element.storage)
    return Decoder(storage.bits // 8, (0,), lambda raw: [codecs.decode(raw.bitcast(storage), element)])


def _through_halves(element: DType, isa: Isa) -> Decoder:
    shift, fields = _half_fields(element)

    def decode(raw: Value) -> list[Value]:
        return [(half & fields).bitcast(F16).to(F32) for half in isa.spread_bytes(raw, shift)]

    return Decoder(2, (0, 1), decode, codecs.float16_gain(element), _NANS.get(element.specials))


def _pair_to_floats(raw: Value) -> list[Value]:
    """Two bfloat16 values in each word."""
    return [raw.bitcast(I32) << 16, raw.bitcast(I32) & ~0xFFFF]


def _to_tiny_floats(element: DType, isa: Isa) -> Decoder:
    """With its fields in a float32's, an FP8 code is its value times about 2^-120, which a low-precision A can undo."""
    encoding = element.encoding
    assert encoding is not None
    shift = 8 - encoding.exponent_bits
    fields = 0x80000000 | 0x7F000000 >> shift

    def decode(raw: Value) -> list[Value]:
        even, odd = (vectors.reinterpret(half, I32) for half in isa.spread_bytes(raw, 8 - shift))
        return [word & fields for word in (even << 16, odd << 16, even, odd)]

    return Decoder(4, (0, 1, 2, 3), decode, 2.0 ** (encoding.bias - BIAS), _NANS[element.specials])


def _nibbles_to_floats(element: DType, isa: Isa) -> Decoder:
    def by_lookup(raw: Value) -> list[Value]:
        bits = _values(element).view(np.uint32).tolist()
        return [isa.lookup(bits, raw.bitcast(I32) >> shift) for shift in range(0, 32, 4)]

    def through_bytes(raw: Value) -> list[Value]:
        """Looks up both bytes of each value's bfloat16. The shuffles stay within 16 bytes, where they are cheap."""
        bits, groups = _bfloat16_bits(element), range(0, 8 * isa.lanes, 16)
        raw = vectors.shuffle(raw, (group + at for group in groups for at in _PAIRS_OF_COLUMNS))
        words = []
        for codes in _low_and_high_nibbles(raw):
            low, high = (isa.lookup(byte.tolist(), codes) for byte in (bits & 255, bits >> 8))
            for half in 0, 8:
                order = (group + half + at // 2 + at % 2 * groups.stop for group in groups for at in range(16))
                words += _pair_to_floats(vectors.shuffle(low, order, high))
        return words

    def by_arithmetic(raw: Value) -> list[Value]:
        return [codecs.decode(raw.bitcast(I32) >> shift, element) for shift in range(0, 32, 4)]

    if (32, 16) in isa.lookups:
        return Decoder(4, tuple(range(8)), by_lookup)
    if (8, 16) in isa.lookups:
        return Decoder(4, _EVEN_THEN_ODD, through_bytes)
    return Decoder(4, tuple(range(8)), by_arithmetic)


def _low_and_high_nibbles(raw: Value) -> tuple[Value, Value]:
    """Each in the low four bits of a byte; a lookup ignores the rest."""
    return raw, (raw.bitcast(I16) >> 4).bitcast(I8)


def _half_fields(element: DType) -> tuple[int, int]:
    """The shift and the mask that put an FP8 code's fields in a float16's: its value times `codecs.float16_gain`."""
    assert element.encoding is not None
    shift = 10 - element.encoding.mantissa_bits
    return shift, 0x8000 | 0x7F << shift


def _as_half_bits(codes: Value, element: DType) -> Value:
    shift, fields = _half_fields(element)
    return codes.to(I16, signed=True) << shift & fields


def _bfloat16_bits(element: DType) -> Array:
    return _values(element).astype(ml_dtypes.bfloat16).view(np.uint16)


def _values(element: DType) -> Array:
    """The float32 that each code means."""
    codes = np.arange(1 << element.bits, dtype=np.uint8)
    return codes.view(number_type(element)).astype(np.float32)

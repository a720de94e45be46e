"""How a strip of packed B becomes an engine's words.

A strip is `unit` bytes of each column of a panel, one column after another. A decoder may give a column's values
in any order, and all scaled by a power of two: A is prepared to match.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from scaledmm.core.weights import Array, number_type
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.ir import vectors
from scaledmm.ir.types import F16, F32, I8, I16, I32, Type
from scaledmm.ir.values import Value, select
from scaledmm.kernels import codecs
from scaledmm.kernels.cpu.isa import Isa
from scaledmm.kernels.cpu.matmul.engines import Bytes, Engine, Pairs
from scaledmm.kernels.exact import BIAS
from scaledmm.ops.matmul import Matmul


@dataclass(frozen=True)
class NanCodes:
    """The codes for which `code | ignored == pattern`."""

    ignored: int
    pattern: int


@dataclass(frozen=True)
class Decoder:
    unit: int
    order: tuple[int, ...]  # where along K the values of the words lie, counted from the strip's start
    decode: Callable[[Value], list[Value]]  # from the strip's bytes
    gain: float = 1.0  # a decoded value over the true one
    missed: NanCodes | None = None  # NaNs that it reads as numbers; packing makes their column's factor NaN


_E4M3_NANS, _FNUZ_NANS = NanCodes(0x80, 0xFF), NanCodes(0, 0x80)
_NANS = {dtypes.E4M3: _E4M3_NANS, dtypes.E4M3FNUZ: _FNUZ_NANS, dtypes.E5M2FNUZ: _FNUZ_NANS}
_EVEN_THEN_ODD = (0, 2, 4, 6, 1, 3, 5, 7)
# The first two bytes of each of four columns, and then their last two.
_PAIRS_OF_COLUMNS = (0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)
_HALF_BIAS = 15


def decoder_for(matmul: Matmul, engine: Engine) -> Decoder:
    element = matmul.b.element
    if isinstance(engine, Bytes):
        return Decoder(4, _EVEN_THEN_ODD, lambda raw: _doubled_nibbles(engine.isa, raw, engine.offset), gain=2.0)
    if isinstance(engine, Pairs):
        return _to_pairs(element, engine.isa)
    if engine.isa.fast_subnormals and element in _NANS and matmul.a.element.low_precision:
        return _to_tiny_floats(element)
    return _to_floats(element, engine.isa)


def e4m3_scales(isa: Isa, codes: Value) -> Value:
    """What `codecs.decode` gives, in a third of the instructions."""
    if not isa.halves:
        return codecs.decode(codes, dtypes.E4M3)
    is_nan = (codes.to(I16, signed=True) & 0x7F).eq(0x7F)
    halves = select(is_nan, -1, _as_half_bits(codes, dtypes.E4M3))
    return halves.bitcast(F16).to(F32) * (1 / _half_gain(dtypes.E4M3))


def _to_pairs(element: DType, isa: Isa) -> Decoder:
    if element == dtypes.BF16:
        return Decoder(4, (0, 1), lambda raw: [raw.bitcast(I32)])
    bits = _bfloat16_bits(element)
    if element == dtypes.E2M1:

        def nibbles(raw: Value) -> list[Value]:
            return [isa.lookup(bits.tolist() * 2, raw.bitcast(I16) >> shift).bitcast(I32) for shift in (0, 4, 8, 12)]

        return Decoder(4, (0, 4, 1, 5, 2, 6, 3, 7), nibbles)

    def magnitudes_and_signs(raw: Value) -> list[Value]:
        low, high = (isa.lookup(half.tolist(), raw).bitcast(I32) for half in (bits[:128] & 255, bits[:128] >> 8))
        high = high | raw.bitcast(I32) & 0x80808080
        return [low & 0x00FF00FF | high << 8 & 0xFF00FF00, low >> 8 & 0x00FF00FF | high & 0xFF00FF00]

    return Decoder(
        4, (0, 2, 1, 3), magnitudes_and_signs, missed=_FNUZ_NANS if math.isnan(_values(element)[128]) else None
    )


def _to_floats(element: DType, isa: Isa) -> Decoder:
    if element == dtypes.E2M1:
        return _nibbles_to_floats(isa)
    if element == dtypes.BF16:
        return Decoder(4, (0, 1), _pair_to_floats)
    if isa.halves and element in (dtypes.E4M3, dtypes.E4M3FNUZ, dtypes.E5M2):
        return Decoder(
            1,
            (0,),
            lambda raw: [_as_half_bits(raw, element).bitcast(F16).to(F32)],
            _half_gain(element),
            _NANS.get(element),
        )
    storage = Type(element.storage)
    return Decoder(storage.bits // 8, (0,), lambda raw: [codecs.decode(raw.bitcast(storage), element)])


def _pair_to_floats(raw: Value) -> list[Value]:
    """Two bfloat16 values in each word."""
    return [raw.bitcast(I32) << 16, raw.bitcast(I32) & ~0xFFFF]


def _to_tiny_floats(element: DType) -> Decoder:
    """With its fields in a float32's, an FP8 code is its value times about 2^-120, which a low-precision A can undo."""
    encoding = element.encoding
    assert encoding is not None
    shift = 8 - encoding.exponent_bits
    fields = 0x80000000 | 0x7F000000 >> shift

    def decode(raw: Value) -> list[Value]:
        pairs = vectors.reinterpret(raw, I16)
        even, odd = (vectors.reinterpret(high.shift_right_signed(shift), I32) for high in (pairs << 8, pairs))
        return [word & fields for word in (even << 16, odd << 16, even, odd)]

    return Decoder(4, (0, 1, 2, 3), decode, 2.0 ** (encoding.bias - BIAS), _NANS[element])


def _nibbles_to_floats(isa: Isa) -> Decoder:
    def by_lookup(raw: Value) -> list[Value]:
        bits = _values(dtypes.E2M1).view(np.uint32).tolist()
        return [isa.lookup(bits, raw.bitcast(I32) >> shift) for shift in range(0, 32, 4)]

    def through_bytes(raw: Value) -> list[Value]:
        """Looks up both bytes of each value's bfloat16. The shuffles stay within 16 bytes, where they are cheap."""
        bits, groups = _bfloat16_bits(dtypes.E2M1), range(0, 8 * isa.lanes, 16)
        raw = vectors.shuffle(raw, (group + at for group in groups for at in _PAIRS_OF_COLUMNS))
        words = []
        for codes in _low_and_high_nibbles(raw):
            low, high = (isa.lookup(byte.tolist(), codes) for byte in (bits & 255, bits >> 8))
            for half in 0, 8:
                order = (group + half + at // 2 + at % 2 * groups.stop for group in groups for at in range(16))
                words += _pair_to_floats(vectors.shuffle(low, order, high))
        return words

    def by_arithmetic(raw: Value) -> list[Value]:
        return [codecs.decode(raw.bitcast(I32) >> shift, dtypes.E2M1) for shift in range(0, 32, 4)]

    if (32, 16) in isa.lookups:
        return Decoder(4, tuple(range(8)), by_lookup)
    if (8, 16) in isa.lookups:
        return Decoder(4, _EVEN_THEN_ODD, through_bytes)
    return Decoder(4, tuple(range(8)), by_arithmetic)


def _doubled_nibbles(isa: Isa, raw: Value, offset: int) -> list[Value]:
    table = (2 * _values(dtypes.E2M1) + offset).astype(int).tolist()
    return [isa.lookup(table, codes).bitcast(I32) for codes in _low_and_high_nibbles(raw)]


def _low_and_high_nibbles(raw: Value) -> tuple[Value, Value]:
    """Each in the low four bits of a byte; a lookup ignores the rest."""
    return raw, (raw.bitcast(I16) >> 4).bitcast(I8)


def _as_half_bits(codes: Value, element: DType) -> Value:
    """An FP8 code with its fields in a float16's is its value times `_half_gain`, subnormals included."""
    assert element.encoding is not None
    bits = codes.to(I16, signed=True) << 10 - element.encoding.mantissa_bits
    return bits & ~0x4000 if element.encoding.exponent_bits == 4 else bits


def _half_gain(element: DType) -> float:
    assert element.encoding is not None
    return 2.0 ** (element.encoding.bias - _HALF_BIAS)


def _bfloat16_bits(element: DType) -> Array:
    return _values(element).astype(ml_dtypes.bfloat16).view(np.uint16)


def _values(element: DType) -> Array:
    """The float32 that each code means."""
    codes = np.arange(16 if element == dtypes.E2M1 else 256, dtype=np.uint8)
    return codes.view(number_type(element)).astype(np.float32)

"""Decodes a lane's run of weights in registers, for a 16-bit unit."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType, Encoding, Specials
from scaledmm.formats.packing import recut
from scaledmm.ir import vectors
from scaledmm.ir.types import F16, F32, I8, I16, I32
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels import codecs, exact
from scaledmm.kernels.gpu.matmul.plan import GpuPlan, ScalePlacement

_SIGNS = 0x80008000


def narrowed(value: Value, dtype: DType) -> Value:
    """A float32 that is exact in `dtype`, as that type. For bfloat16 that is its upper half, as an integer."""
    if dtype == dtypes.BF16:
        return (value.bitcast(I32) >> 16).to(I16)
    return value.to(F16) if dtype == dtypes.F16 else value


def lead(factor: Value) -> Value:
    """The power of two in a float32, kept from 2^-64 to 1. Any element times it is exact in bfloat16."""
    return (
        (factor.bitcast(I32) & exact.INFINITY).max(exact.BIAS - 64 << exact.MANTISSA_BITS).min(exact.ONE).bitcast(F32)
    )


def without_lead(factor: Value) -> Value:
    return factor * (2 * exact.ONE - lead(factor).bitcast(I32)).bitcast(F32)


def times_block_scales(plan: GpuPlan, block_sum: Value, scales: Sequence[tuple[Value, DType]]) -> Value:
    """`scales` are as stored. Two E8M0 scales go in by halves, since their product may lie beyond float32."""
    if plan.e8m0_sides(ScalePlacement.BLOCK_SUMS) == 2:
        a, b = (codecs.halves(stored) for stored, _ in scales)
        return block_sum * (a[0] * b[1]) * (a[1] * b[0])
    factor = functools.reduce(operator.mul, (codecs.decode(*scale) for scale in scales))
    return block_sum * (without_lead(factor) if plan.leads_with_scale else factor)


def six_bits_to_bytes(parts: Sequence[Value]) -> list[Value]:
    """Words of four codes, from a string of integers that holds them packed. A byte's high bits are not cleared."""
    width = parts[0].type.bits
    groups = recut([part.to(I32) for part in parts], width, 24)
    halves = [group & 0xFFF | group << 4 & 0x0FFF0000 for group in groups]
    return [half & 0x00FF00FF | half << 2 & 0xFF00FF00 for half in halves]


def decoded_pairs(
    word: Value, element: DType, decoded: DType, scale: Value | None, gain: Value | None, backend: str
) -> list[Value]:
    """The values in a word, times a float32 scale and a `lead`, two to a word. FP4 comes in the order 0, 4, 1, 5..."""
    if element == decoded:
        return [word]
    if gain is not None and (scale is not None or element != dtypes.E4M3):
        scale, gain = gain if scale is None else scale * gain, None
    if element.bits == 4 and (encoding := element.encoding):
        pairs = [word << shift for shift in (12, 8, 4, 0)]
        if (backend, decoded) == ("cuda", dtypes.BF16):
            return [_fp4_in_bfloat16(pair, encoding, scale) for pair in pairs]
        values = [_halves(_fp4_in_fields(pair, encoding, 10), 1 / codecs.float16_gain(element)) for pair in pairs]
    else:
        values = [_bytes(word >> shift & 0xFF | (word >> shift & 0xFF00) << 8, element, gain) for shift in (0, 16)]
    return [_word([narrowed(x if scale is None else x * scale, decoded) for x in pair]) for pair in values]


def _halves(word: Value, factor: Value | float) -> list[Value]:
    """Set into a float16's fields, a code is its value times a power of two, subnormals included."""
    return [half.to(I16).bitcast(F16).to(F32) * factor for half in (word, word >> 16)]


def _bytes(codes: Value, element: DType, gain: Value | None) -> list[Value]:
    """`codes` has one in the low byte of each half. Only E4M3 takes a gain, since it has a product to join."""
    if element == dtypes.E5M2:
        return _halves(codes << 8, 1.0)
    if element == dtypes.E4M3:
        values = _halves(codes << 8 & _SIGNS | codes << 7 & 0x3F803F80, 2.0**8 if gain is None else gain * 2.0**8)
        return [select((codes >> 16 * i & 0x7F).eq(0x7F), float("nan"), x) for i, x in enumerate(values)]
    if (encoding := element.encoding) and encoding.specials is Specials.NONE and encoding.exponent_bits < 5:
        size = encoding.magnitude_bits
        fields = (codes & ((1 << size) - 1) * 0x00010001) << 10 - encoding.mantissa_bits
        return _halves(codes << 15 - size & _SIGNS | fields, 1 / codecs.float16_gain(element))
    return [codecs.decode(code.to(I8), element) for code in (codes, codes >> 16)]


def _fp4_in_fields(pair: Value, encoding: Encoding, mantissa_bits: int) -> Value:
    """Moves the code at the top of each half to the bottom of a 16-bit type's exponent and the top of its mantissa."""
    lowest = mantissa_bits - encoding.mantissa_bits
    return pair & _SIGNS | pair >> 12 - lowest & 0x00070007 << lowest


def _fp4_in_bfloat16(pair: Value, encoding: Encoding, scale: Value | None) -> Value:
    """Set into a bfloat16's fields, a code is its value times 2^(bias - 127)."""
    values = _multiplied(_fp4_in_fields(pair, encoding, 7), as_value((254 - encoding.bias << 7) * 0x00010001, I32))
    return values if scale is None else _multiplied(values, _word([narrowed(scale, dtypes.BF16)] * 2))


def _multiplied(first: Value, second: Value) -> Value:
    """Pairs of bfloat16. Before sm_90 there is no plain product of them."""
    operands = [first, second, as_value(_SIGNS, I32)]
    return vectors.assembly("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, I32, ordered=False)


def _word(halves: Sequence[Value]) -> Value:
    low, high = (half.bitcast(I16).to(I32) for half in halves)
    return low | high << 16

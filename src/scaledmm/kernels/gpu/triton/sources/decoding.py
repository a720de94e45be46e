"""From stored codes to values. A FORMAT holds the fields of an element's record: see `elements.fields`."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .loading import load_scales, load_tile


@triton.jit
def decode(stored, FORMAT: tl.constexpr, gain=1.0):
    """Codes in the low bits as float32, times a gain of at most 1. Values with no FORMAT stay as they are."""
    if FORMAT is None:
        values = stored
    elif FORMAT.step is not None:
        values = stored.to(tl.int8, bitcast=True).to(tl.float32) * (gain * FORMAT.step)
    else:
        codes = stored.to(tl.uint32) & 255
        if FORMAT.is_exponent:
            bits = tl.where(codes == 0, 1 << 22, tl.where(codes == 255, 0x7FC00000, codes << 23))
            values = bits.to(tl.float32, bitcast=True) * gain
        elif FORMAT.is_cut_float16:
            values = (codes << 10 - FORMAT.mantissa_bits).to(tl.uint16).to(tl.float16, bitcast=True).to(
                tl.float32
            ) * gain
        else:
            values = _small_float(codes, gain, FORMAT)
    return values


@triton.jit
def _small_float(codes, gain, FORMAT: tl.constexpr):
    ONES: tl.constexpr = (1 << FORMAT.magnitude_bits) - 1
    if FORMAT.specials == "NONE":
        values = _number(codes, gain, FORMAT)
    elif FORMAT.specials == "ALL_ONES":
        values = tl.where(codes & ONES == ONES, float("nan"), _number(codes, gain, FORMAT))
    elif FORMAT.specials == "NEGATIVE_ZERO":
        values = tl.where(codes & 2 * ONES + 1 == ONES + 1, float("nan"), _number(codes, gain, FORMAT))
    else:
        tl.static_assert(FORMAT.specials == "IEEE")
        INFINITY: tl.constexpr = ONES >> FORMAT.mantissa_bits << FORMAT.mantissa_bits
        special = tl.where(codes & ONES == INFINITY, float("inf"), float("nan"))
        values = _number(codes, gain, FORMAT) * tl.where(codes & ONES < INFINITY, 1.0, special)
    return values


@triton.jit
def _number(codes, gain, FORMAT: tl.constexpr):
    """With its fields in a float32's, a code is its value times 2^(bias - 127), subnormals included."""
    SIGN: tl.constexpr = FORMAT.magnitude_bits
    bits = codes >> SIGN << 31 | (codes & (1 << SIGN) - 1) << 23 - FORMAT.mantissa_bits
    return bits.to(tl.float32, bitcast=True) * (gain * 2.0 ** (127 - FORMAT.bias))


@triton.jit
def decoded_tile(side, gains, k, SIDE: tl.constexpr, PLAN: tl.constexpr):
    """Each row is multiplied by its gain, which joins the block scales, or else a product that decoding has anyway."""
    K: tl.constexpr = PLAN.k
    TILE_K: tl.constexpr = PLAN.tile_k
    ROWS: tl.constexpr = SIDE.tile
    gain = 1.0 if SIDE.scaling == "ELEMENTS" else gains[:, None]
    if SIDE.pairs is not None:
        values = _interleaved(load_tile(side, k, SIDE, PLAN), SIDE.element, SIDE.pairs)
        if SIDE.scaling != "ELEMENTS":
            values *= _upper_half(gain) if values.dtype == tl.bfloat16 else gain
    elif SIDE.bits == 4:
        pairs = load_tile(side, k, SIDE, PLAN)
        values = decode(tl.join(pairs & 15, pairs >> 4).reshape(ROWS, TILE_K), SIDE.element, gain)
    elif SIDE.bits == 6:
        values = decode(_six_bit_codes(side.elements, side.row, k, K, TILE_K), SIDE.element, gain)
    else:
        values = decode(load_tile(side, k, SIDE, PLAN), SIDE.element, gain)
    if SIDE.scaling == "ELEMENTS":
        stored = load_scales(side, k, SIDE, PLAN)
        BLOCKS: tl.constexpr = stored.shape[1]
        factors = decode(stored, SIDE.scale).to(tl.float32) * gains[:, None]
        if values.dtype == tl.bfloat16:
            factors = _upper_half(factors)
        values = values.reshape(ROWS, BLOCKS, TILE_K // BLOCKS) * factors[:, :, None]
        values = values.reshape(ROWS, TILE_K)
    if PLAN.decoded == "bfloat16":
        if values.dtype == tl.float32:
            values = _upper_half(values)
    else:
        values = values.to(tl.float16 if PLAN.decoded == "float16" else tl.float32)
    return values


@triton.jit
def _upper_half(values):
    """Of float32 values that are exact in bfloat16."""
    return (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _six_bit_codes(elements, rows, k, K: tl.constexpr, TILE_K: tl.constexpr):
    """Each in the low bits of a word. Sixteen lie in three words, as four groups of four."""
    place = (rows[:, None] * (K // 16) + k // 16 + tl.arange(0, TILE_K // 16)[None, :]) * 3
    words = elements + place
    first, second, third = tl.load(words), tl.load(words + 1), tl.load(words + 2)
    groups = tl.join(tl.join(first, second >> 16 | third << 16), tl.join(first >> 24 | second << 8, third >> 8))
    return tl.join(tl.join(groups, groups >> 12), tl.join(groups >> 6, groups >> 18)).reshape(rows.shape[0], TILE_K)


@triton.jit
def _interleaved(words, FORMAT: tl.constexpr, PAIRS: tl.constexpr):
    """FP4, as pairs of a 16-bit type, two values an operation. Each eight come in the order 0, 4, 1, 5, 2, 6, 3, 7."""
    pairs = tl.join(tl.join(words << 12, words << 4), tl.join(words << 8, words))
    # With its bits at the bottom of the exponent and the top of the mantissa, a code is its value times a power of two.
    LOWEST: tl.constexpr = (7 if PAIRS == "bfloat16" else 10) - FORMAT.mantissa_bits
    pairs = pairs & 0x80008000 | pairs >> 12 - LOWEST & 0x00070007 << LOWEST
    tiny = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    if PAIRS == "bfloat16":
        tiny = tiny.to(tl.bfloat16, bitcast=True)
        values = tiny * tl.full((1,), 254 - FORMAT.bias << 7, tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        values = tiny.to(tl.float16, bitcast=True).to(tl.float32) * 2.0 ** (15 - FORMAT.bias)
    return values.reshape(words.shape[0], words.shape[1] * 8)


@triton.jit
def halves(scales):
    """As `codecs.halves`, of decoded E8M0 scales. The product of two whole ones may lie beyond float32."""
    codes = scales.to(tl.int32, bitcast=True) >> 23 & 255
    second = tl.minimum(codes >> 1, 126) + 64
    first = (codes + 127 - second << 23).to(tl.float32, bitcast=True)
    return tl.where(codes == 255, float("nan"), first), (second << 23).to(tl.float32, bitcast=True)

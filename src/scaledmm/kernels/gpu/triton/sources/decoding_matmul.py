"""The scaled matmul for operands that a GPU's matrix units do not take: each tile is decoded on its way to them."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .matmul import finish, outer_factors, tile_indices


@triton.jit
def decoding_matmul(
    x, x_scale, x_global, x_bias, y, y_scale, y_global, y_bias, out, x_rows, y_rows, start, stop,
    K: tl.constexpr, BLOCK: tl.constexpr, DECODED: tl.constexpr, LEAD: tl.constexpr,
    X_FORMAT: tl.constexpr, X_SCALE_FORMAT: tl.constexpr, Y_FORMAT: tl.constexpr, Y_SCALE_FORMAT: tl.constexpr,
    X_SCALING: tl.constexpr, Y_SCALING: tl.constexpr, TRANSPOSED: tl.constexpr,
    SHIFT: tl.constexpr, TILE_X: tl.constexpr, TILE_Y: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """X times Y transposed. A format is the name of a low-precision type, whose pointer is one to bytes.

    With LEAD, B is decoded times the power of two in the factor of its sums: see `GpuPlan.leads_with_scale`.
    For SHIFT, see `GpuPlan.shift`.
    """
    X_LEADS: tl.constexpr = LEAD and TRANSPOSED
    Y_LEADS: tl.constexpr = LEAD and not TRANSPOSED
    BY_BLOCKS: tl.constexpr = X_SCALING == "BLOCK_SUMS" or Y_SCALING == "BLOCK_SUMS"
    x_index, y_index = tile_indices(x_rows, y_rows, TILE_X, TILE_Y)
    x_row, y_row = tl.minimum(x_index, x_rows - 1).to(tl.int64), tl.minimum(y_index, y_rows - 1).to(tl.int64)
    total = tl.zeros((TILE_X, TILE_Y), tl.float32)
    x_gain = _lead(outer_factors(x_scale, x_global, x_row, X_SCALING), X_LEADS)
    y_gain = _lead(outer_factors(y_scale, y_global, y_row, Y_SCALING), Y_LEADS)
    if X_SCALING == "ELEMENTS":
        x_gain *= SHIFT if TRANSPOSED else 1 / SHIFT
    if Y_SCALING == "ELEMENTS":
        y_gain *= 1 / SHIFT if TRANSPOSED else SHIFT
    for k in range(start, stop, TILE_K):
        if BY_BLOCKS:
            left_scale = _sum_scale(x_scale, x_row, k, K, BLOCK, X_SCALE_FORMAT, X_SCALING)
            right_scale = _sum_scale(y_scale, y_row, k, K, BLOCK, Y_SCALE_FORMAT, Y_SCALING)
            x_gain, y_gain = _lead(left_scale, X_LEADS), _lead(right_scale, Y_LEADS)
        left = _tile(x, x_scale, x_gain, x_row, k, K, BLOCK, TILE_K, X_FORMAT, X_SCALE_FORMAT, X_SCALING, DECODED)
        right = _tile(y, y_scale, y_gain, y_row, k, K, BLOCK, TILE_K, Y_FORMAT, Y_SCALE_FORMAT, Y_SCALING, DECODED).T
        if X_SCALING == "BLOCK_SUMS" and X_SCALE_FORMAT == "float8_e8m0fnu" and Y_SCALE_FORMAT == X_SCALE_FORMAT:
            x_first, x_second = _halves_of_scale(left_scale)
            y_first, y_second = _halves_of_scale(right_scale)
            part = tl.dot(left, right, input_precision="ieee") * (x_first[:, None] * y_second[None, :])
            total += part * (x_second[:, None] * y_first[None, :])
        elif BY_BLOCKS:
            left_scale, right_scale = _without_lead(left_scale, X_LEADS), _without_lead(right_scale, Y_LEADS)
            total += tl.dot(left, right, input_precision="ieee") * (left_scale[:, None] * right_scale[None, :])
        else:
            total = tl.dot(left, right, total, input_precision="ieee")
    x_factors = _without_lead(outer_factors(x_scale, x_global, x_row, X_SCALING), X_LEADS and not BY_BLOCKS)
    y_factors = _without_lead(outer_factors(y_scale, y_global, y_row, Y_SCALING), Y_LEADS and not BY_BLOCKS)
    finish(total, x_factors, x_bias, y_factors, y_bias, out, x_rows, y_rows, x_index, y_index, x_row, y_row, TRANSPOSED)


@triton.jit
def _halves_of_scale(scales):
    """As `codecs.halves`, of decoded E8M0 scales. The product of two whole ones may lie beyond float32."""
    codes = scales.to(tl.int32, bitcast=True) >> 23 & 255
    second = tl.minimum(codes >> 1, 126) + 64
    first = (codes + 127 - second << 23).to(tl.float32, bitcast=True)
    return tl.where(codes == 255, float("nan"), first), (second << 23).to(tl.float32, bitcast=True)


@triton.jit
def _lead(factors, LEADS: tl.constexpr):
    """The power of two in each, kept from 2^-64 to 1."""
    if LEADS:
        bits = tl.minimum(tl.maximum(factors.to(tl.int32, bitcast=True) & 255 << 23, 63 << 23), 127 << 23)
        found = bits.to(tl.float32, bitcast=True)
    else:
        found = tl.full(factors.shape, 1, tl.float32)
    return found


@triton.jit
def _without_lead(factors, LEADS: tl.constexpr):
    return factors * ((254 << 23) - _lead(factors, LEADS).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _tile(
    elements, scales, gains, rows, k, K: tl.constexpr, BLOCK: tl.constexpr, TILE_K: tl.constexpr,
    FORMAT: tl.constexpr, SCALE_FORMAT: tl.constexpr, SCALING: tl.constexpr, DECODED: tl.constexpr,
):  # fmt: skip
    """Each row is multiplied by its gain, which joins the block scales, or else a product that decoding has anyway."""
    gain = 1.0 if SCALING == "ELEMENTS" else gains[:, None]
    if FORMAT == "pairs of bfloat16" or FORMAT == "pairs of float16":
        values = _interleaved(elements, rows, k, K, TILE_K, FORMAT)
        if SCALING != "ELEMENTS":
            values *= _upper_half(gain) if values.dtype == tl.bfloat16 else gain
    elif FORMAT == "float4_e2m1fn_x2":
        pairs = tl.load(elements + rows[:, None] * (K // 2) + k // 2 + tl.arange(0, TILE_K // 2)[None, :])
        values = decode(tl.join(pairs & 15, pairs >> 4).reshape(rows.shape[0], TILE_K), FORMAT, gain)
    else:
        values = decode(tl.load(elements + rows[:, None] * K + k + tl.arange(0, TILE_K)[None, :]), FORMAT, gain)
    if SCALING == "ELEMENTS":
        BLOCKS: tl.constexpr = (TILE_K + BLOCK - 1) // BLOCK
        first = tl.multiple_of(k // BLOCK, BLOCKS)
        stored = tl.load(scales + rows[:, None] * (K // BLOCK) + first + tl.arange(0, BLOCKS)[None, :])
        factors = decode(stored, SCALE_FORMAT).to(tl.float32) * gains[:, None]
        if values.dtype == tl.bfloat16:
            factors = _upper_half(factors)
        values = values.reshape(rows.shape[0], BLOCKS, TILE_K // BLOCKS) * factors[:, :, None]
        values = values.reshape(rows.shape[0], TILE_K)
    if DECODED == "bfloat16":
        if values.dtype == tl.float32:
            values = _upper_half(values)
    else:
        values = values.to(tl.float16 if DECODED == "float16" else tl.float32)
    return values


@triton.jit
def _upper_half(values):
    """Of float32 values that are exact in bfloat16."""
    return (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _interleaved(elements, rows, k, K: tl.constexpr, TILE_K: tl.constexpr, FORMAT: tl.constexpr):
    """FP4, two values an operation. Each eight come in the order 0, 4, 1, 5, 2, 6, 3, 7."""
    place = rows[:, None] * (K // 8) + tl.multiple_of(k // 8, TILE_K // 8) + tl.arange(0, TILE_K // 8)[None, :]
    words = tl.load(elements.to(tl.pointer_type(tl.uint32)) + place)
    pairs = tl.join(tl.join(words << 12, words << 4), tl.join(words << 8, words))
    # With its bits at the bottom of the exponent and the top of the mantissa, a code is its value times 2^(1 - bias).
    if FORMAT == "pairs of bfloat16":
        tiny = _halves(pairs & 0x80008000 | pairs >> 6 & 0x01C001C0).to(tl.bfloat16, bitcast=True)
        values = tiny * tl.full((1,), 0x7E80, tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        tiny = _halves(pairs & 0x80008000 | pairs >> 3 & 0x0E000E00).to(tl.float16, bitcast=True)
        values = tiny.to(tl.float32) * 2.0**14
    return values.reshape(rows.shape[0], TILE_K)


@triton.jit
def _halves(words):
    return tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))


@triton.jit
def _sum_scale(scales, rows, k, K: tl.constexpr, BLOCK: tl.constexpr, FORMAT: tl.constexpr, SCALING: tl.constexpr):
    if SCALING == "BLOCK_SUMS":
        found = decode(tl.load(scales + rows * (K // BLOCK) + k // BLOCK), FORMAT).to(tl.float32)
    else:
        found = tl.full(rows.shape, 1, tl.float32)
    return found


@triton.jit
def decode(stored, FORMAT: tl.constexpr, gain=1.0):
    """Low-precision codes as float32, times a gain of at most 1. Other values stay as they are."""
    if FORMAT is None:
        values = stored
    else:
        codes = stored.to(tl.uint32) & 255
        if FORMAT == "float8_e8m0fnu":
            bits = tl.where(codes == 0, 1 << 22, tl.where(codes == 255, 0x7FC00000, codes << 23))
            values = bits.to(tl.float32, bitcast=True) * gain
        elif FORMAT == "float4_e2m1fn_x2":
            values = _number(codes, gain, 3, 1, 1)
        elif FORMAT == "float6_e2m3fn":
            values = _number(codes, gain, 5, 3, 1)
        elif FORMAT == "float6_e3m2fn":
            values = _number(codes, gain, 5, 2, 3)
        elif FORMAT == "mxint8":
            values = stored.to(tl.int8, bitcast=True).to(tl.float32) * (gain * 2.0**-6)
        elif FORMAT == "float8_e4m3fn":
            values = tl.where(codes & 127 == 127, float("nan"), _number(codes, gain, 7, 3, 7))
        elif FORMAT == "float8_e5m2":
            values = (codes << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * gain
        elif FORMAT == "float8_e4m3fnuz":
            values = tl.where(codes == 128, float("nan"), _number(codes, gain, 7, 3, 8))
        else:
            tl.static_assert(FORMAT == "float8_e5m2fnuz")
            values = tl.where(codes == 128, float("nan"), _number(codes, gain, 7, 2, 16))
    return values


@triton.jit
def _number(codes, gain, MAGNITUDE_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr, BIAS: tl.constexpr):
    """With its fields in a float32's, a code is its value times 2^(BIAS - 127), subnormals included."""
    bits = codes >> MAGNITUDE_BITS << 31 | (codes & (1 << MAGNITUDE_BITS) - 1) << 23 - MANTISSA_BITS
    return bits.to(tl.float32, bitcast=True) * (gain * 2.0 ** (127 - BIAS))

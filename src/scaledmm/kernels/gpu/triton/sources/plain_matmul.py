"""One matmul. The grid's second axis splits K, and each split has a result of its own."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .decoding_matmul import decoding_matmul
from .matmul import matmul


@triton.jit
def plain_matmul(
    x, x_scale, x_global, x_bias, y, y_scale, y_global, y_bias, out, x_rows, y_rows,
    K: tl.constexpr, SPLIT_K: tl.constexpr, BLOCK: tl.constexpr,
    FORMAT: tl.constexpr, PER_BYTE: tl.constexpr, PROMOTE: tl.constexpr, DECODED: tl.constexpr, LEAD: tl.constexpr,
    X_FORMAT: tl.constexpr, X_SCALE_FORMAT: tl.constexpr, Y_FORMAT: tl.constexpr, Y_SCALE_FORMAT: tl.constexpr,
    X_SCALING: tl.constexpr, Y_SCALING: tl.constexpr, TRANSPOSED: tl.constexpr,
    SHIFT: tl.constexpr, TILE_X: tl.constexpr, TILE_Y: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    if tl.minimum(x_rows, y_rows) == 0:
        return
    if SPLIT_K == K:
        start: tl.constexpr = 0
        stop: tl.constexpr = K
    else:
        start = tl.program_id(1) * SPLIT_K
        stop = tl.minimum(start + SPLIT_K, K)
        out += tl.program_id(1).to(tl.int64) * x_rows * y_rows
    operands = x, x_scale, x_global, x_bias, y, y_scale, y_global, y_bias, out, x_rows, y_rows
    if DECODED is None:
        matmul(
            *operands, start, stop, K, BLOCK, FORMAT, PER_BYTE, X_SCALING, Y_SCALING, TRANSPOSED, PROMOTE,
            TILE_X, TILE_Y, TILE_K,
        )  # fmt: skip
    else:
        decoding_matmul(
            *operands, start, stop, K, BLOCK, DECODED, LEAD, X_FORMAT, X_SCALE_FORMAT, Y_FORMAT, Y_SCALE_FORMAT,
            X_SCALING, Y_SCALING, TRANSPOSED, SHIFT, TILE_X, TILE_Y, TILE_K,
        )  # fmt: skip

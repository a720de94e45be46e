"""The grouped matmul. The grid's second axis counts tasks: one tile's worth of one group's rows."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .decoding_matmul import decoding_matmul
from .matmul import matmul


@triton.jit
def grouped_matmul(
    a, a_scale, a_global, b, b_scale, b_global, bias, offsets, out, m,
    GROUPS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
    A_WIDTH: tl.constexpr, A_SCALES: tl.constexpr, B_WIDTH: tl.constexpr, B_SCALES: tl.constexpr,
    FORMAT: tl.constexpr, PER_BYTE: tl.constexpr, PROMOTE: tl.constexpr, DECODED: tl.constexpr, LEAD: tl.constexpr,
    X_FORMAT: tl.constexpr, X_SCALE_FORMAT: tl.constexpr, Y_FORMAT: tl.constexpr, Y_SCALE_FORMAT: tl.constexpr,
    X_SCALING: tl.constexpr, Y_SCALING: tl.constexpr, TRANSPOSED: tl.constexpr,
    SHIFT: tl.constexpr, TILE_X: tl.constexpr, TILE_Y: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """A row of an operand has WIDTH elements and SCALES scales. X is A and Y is B, unless TRANSPOSED swaps them."""
    TILE_M: tl.constexpr = TILE_Y if TRANSPOSED else TILE_X
    TILE_N: tl.constexpr = TILE_X if TRANSPOSED else TILE_Y
    # 1. Find this block's rows.
    group, first, rows = _task(offsets, m, GROUPS, TILE_M)
    out += first * N
    if group == GROUPS:
        row, column = tl.arange(0, TILE_M)[:, None], tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)[None, :]
        tl.store(out + row * N + column, 0, mask=(row < rows) & (column < N))
    elif rows > 0:
        # 2. Move to those rows of A, and to their group's B.
        a, b = a + first * A_WIDTH, b + group * (N * B_WIDTH)
        if a_scale is not None:
            a_scale += first * A_SCALES
        if a_global is not None:
            a_global += group
        if b_scale is not None:
            b_scale += group * (N * B_SCALES)
        if b_global is not None:
            b_global += group
        if bias is not None:
            bias += group * N
        # 3. Multiply them as a plain matmul.
        if TRANSPOSED:
            operands = b, b_scale, b_global, bias, a, a_scale, a_global, None, out, N, rows
        else:
            operands = a, a_scale, a_global, None, b, b_scale, b_global, bias, out, rows, N
        if DECODED is None:
            matmul(
                *operands, 0, K, K, BLOCK, FORMAT, PER_BYTE, X_SCALING, Y_SCALING, TRANSPOSED, PROMOTE,
                TILE_X, TILE_Y, TILE_K,
            )  # fmt: skip
        else:
            decoding_matmul(
                *operands, 0, K, K, BLOCK, DECODED, LEAD, X_FORMAT, X_SCALE_FORMAT, Y_FORMAT, Y_SCALE_FORMAT,
                X_SCALING, Y_SCALING, TRANSPOSED, SHIFT, TILE_X, TILE_Y, TILE_K,
            )  # fmt: skip


@triton.jit
def _task(offsets, m, GROUPS: tl.constexpr, TILE: tl.constexpr):
    """Its group, its first row and how many it has. The rows past the last offset count as one more group.

    Offsets are clamped to the rows that there are. A task that is left over has no rows.
    """
    group = tl.arange(0, triton.next_power_of_2(GROUPS + 1))
    ends = tl.where(group < GROUPS, tl.load(offsets + tl.minimum(group, GROUPS - 1)), m)
    starts = tl.where(group > GROUPS, m, tl.load(offsets + tl.minimum(tl.maximum(group, 1), GROUPS) - 1))
    starts = tl.minimum(tl.maximum(tl.where(group == 0, 0, starts), 0), m)
    sizes = tl.minimum(tl.maximum(ends, starts), m) - starts
    tasks = tl.cdiv(sizes, TILE)
    skipped = (tl.program_id(1) - (tl.cumsum(tasks, 0) - tasks)) * TILE
    own = (skipped >= 0) & (skipped < sizes)
    first, rows = (
        tl.sum(tl.where(own, starts + skipped, 0)),
        tl.sum(tl.where(own, tl.minimum(sizes - skipped, TILE), 0)),
    )
    return tl.sum(tl.where(own, group, 0)).to(tl.int64), first.to(tl.int64), rows

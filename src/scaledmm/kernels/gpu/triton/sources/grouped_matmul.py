"""The grouped matmul. The grid's second axis counts tasks: one tile's worth of one group's rows."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .matmul import matmul


@triton.jit
def grouped_matmul(
    a, a_scale, a_global, b, b_scale, b_global, bias, offsets, out, m,
    GROUPS: tl.constexpr, N: tl.constexpr, PLAN: tl.constexpr,
    A_WIDTH: tl.constexpr, A_SCALES: tl.constexpr, B_WIDTH: tl.constexpr, B_SCALES: tl.constexpr,
):  # fmt: skip
    """A row of an operand has WIDTH elements and SCALES scales. X is A and Y is B, unless the plan is transposed."""
    TILE_M: tl.constexpr = PLAN.y.tile if PLAN.transposed else PLAN.x.tile
    TILE_N: tl.constexpr = PLAN.x.tile if PLAN.transposed else PLAN.y.tile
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
        if PLAN.transposed:
            matmul(b, b_scale, b_global, bias, a, a_scale, a_global, None, out, N, rows, 0, PLAN.k, PLAN)
        else:
            matmul(a, a_scale, a_global, None, b, b_scale, b_global, bias, out, rows, N, 0, PLAN.k, PLAN)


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

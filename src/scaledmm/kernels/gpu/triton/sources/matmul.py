"""The scaled matmul, X times Y transposed. `by_triton.constants` makes its PLAN."""

# mypy: disable-error-code="no-untyped-def"

from collections import namedtuple

import triton
import triton.language as tl

from .decoding import decode, decoded_tile, halves
from .epilogue import finish, lead, outer_factors, without_lead

_GROUP = tl.constexpr(8)  # tiles of X that run side by side, so that they share Y's tiles in the L2 cache
# An operand's pointers and its number of rows; then the rows that this block is `at`, and the `row` that each reads.
_Side = namedtuple("_Side", "elements scales global_scale bias rows at row")


@triton.jit
def plain_matmul(
    x, x_scale, x_global, x_bias, y, y_scale, y_global, y_bias, out, x_rows, y_rows,
    SPLIT_K: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """The grid's second axis splits K, and each split has a result of its own."""
    if tl.minimum(x_rows, y_rows) == 0:
        return
    if PLAN.k == SPLIT_K:
        start: tl.constexpr = 0
        stop: tl.constexpr = PLAN.k
    else:
        start = tl.program_id(1) * SPLIT_K
        stop = tl.minimum(start + SPLIT_K, PLAN.k)
        out += tl.program_id(1).to(tl.int64) * x_rows * y_rows
    matmul(x, x_scale, x_global, x_bias, y, y_scale, y_global, y_bias, out, x_rows, y_rows, start, stop, PLAN)


@triton.jit
def matmul(
    x, x_scale, x_global, x_bias, y, y_scale, y_global, y_bias, out, x_rows, y_rows, start, stop, PLAN: tl.constexpr
):  # fmt: skip
    """One tile of the result, summed from `start` to `stop` along K."""
    # 1. Find the tile. Rows past the end read the last row, which keeps masks out of the loop.
    x_at, y_at = _tile_indices(x_rows, y_rows, PLAN.tile_x, PLAN.tile_y)
    left = _Side(x, x_scale, x_global, x_bias, x_rows, x_at, tl.minimum(x_at, x_rows - 1).to(tl.int64))
    right = _Side(y, y_scale, y_global, y_bias, y_rows, y_at, tl.minimum(y_at, y_rows - 1).to(tl.int64))
    # 2. Sum.
    if PLAN.decoded is None:
        total = _sums_of_bytes(left, right, start, stop, PLAN)
    else:
        total = _sums_of_decoded(left, right, start, stop, PLAN)
    # 3. Scale and store.
    finish(total, left, right, out, PLAN)


@triton.jit
def _tile_indices(x_rows, y_rows, TILE_X: tl.constexpr, TILE_Y: tl.constexpr):
    per_group = _GROUP * tl.cdiv(y_rows, TILE_Y)
    first, within = tl.program_id(0) // per_group * _GROUP, tl.program_id(0) % per_group
    height = tl.minimum(tl.cdiv(x_rows, TILE_X) - first, _GROUP)
    return (first + within % height) * TILE_X + tl.arange(0, TILE_X), within // height * TILE_Y + tl.arange(0, TILE_Y)


@triton.jit
def _sums_of_bytes(x, y, start, stop, PLAN: tl.constexpr):
    """For operands that the matrix unit takes as they are."""
    PER_BYTE: tl.constexpr = 8 // PLAN.x.bits
    depth = tl.arange(0, PLAN.tile_k // PER_BYTE)
    x_tile = x.elements + x.row[:, None] * (PLAN.k // PER_BYTE) + depth[None, :]
    y_tile = y.elements + y.row[None, :] * (PLAN.k // PER_BYTE) + depth[:, None]
    total = tl.zeros((PLAN.tile_x, PLAN.tile_y), tl.float32)
    for k in range(start, stop, PLAN.tile_k):
        first = tl.multiple_of(k // PER_BYTE, PLAN.tile_k // PER_BYTE)
        left, right = tl.load(x_tile + first), tl.load(y_tile + first)
        if PLAN.x.scaling == "UNIT":
            blocks = tl.multiple_of(k // PLAN.block, PLAN.tile_k // PLAN.block)
            blocks += tl.arange(0, PLAN.tile_k // PLAN.block)[None, :]
            left_scale = tl.load(x.scales + x.row[:, None] * (PLAN.k // PLAN.block) + blocks)
            right_scale = tl.load(y.scales + y.row[:, None] * (PLAN.k // PLAN.block) + blocks)
            total = tl.dot_scaled(left, left_scale, PLAN.x.element.name, right, right_scale, PLAN.y.element.name, total)
        elif PLAN.sums_blocks:
            left_scale, right_scale = _masked_scale(x, k, PLAN.x, PLAN), _masked_scale(y, k, PLAN.y, PLAN)
            total += tl.dot(left, right) * (left_scale[:, None] * right_scale[None, :])
        elif PLAN.promotes:
            # Left to Triton, this gets a wait injected on sm_90 and is not done on sm_89. The limit keeps it apart.
            total += tl.dot(left, right, max_num_imprecise_acc=PLAN.tile_k)
        else:
            total = tl.dot(left, right, total)
    return total


@triton.jit
def _masked_scale(side, k, SIDE: tl.constexpr, PLAN: tl.constexpr):
    """Not clamped: a thread may hold dozens of these, and clamped addresses would each take registers."""
    if SIDE.scaling == "BLOCK_SUMS":
        block, inside = k // PLAN.block, side.at < side.rows
        place = side.scales + block + side.at.to(tl.int64) * (PLAN.k // PLAN.block)
        found = tl.load(place, mask=inside, other=0).to(tl.float32)
    else:
        found = tl.full(side.at.shape, 1, tl.float32)
    return found


@triton.jit
def _sums_of_decoded(x, y, start, stop, PLAN: tl.constexpr):
    """Each tile is decoded on its way to the unit, times its side's lead and its shift: see `GpuPlan`."""
    total = tl.zeros((PLAN.tile_x, PLAN.tile_y), tl.float32)
    x_gain, y_gain = lead(outer_factors(x, PLAN.x), PLAN.x.leads), lead(outer_factors(y, PLAN.y), PLAN.y.leads)
    if PLAN.x.scaling == "ELEMENTS":
        x_gain *= PLAN.x.shift
    if PLAN.y.scaling == "ELEMENTS":
        y_gain *= PLAN.y.shift
    for k in range(start, stop, PLAN.tile_k):
        if PLAN.sums_blocks:
            left_scale, right_scale = _decoded_scale(x, k, PLAN.x, PLAN), _decoded_scale(y, k, PLAN.y, PLAN)
            x_gain, y_gain = lead(left_scale, PLAN.x.leads), lead(right_scale, PLAN.y.leads)
        left = decoded_tile(x.elements, x.scales, x_gain, x.row, k, PLAN.x, PLAN)
        right = decoded_tile(y.elements, y.scales, y_gain, y.row, k, PLAN.y, PLAN).T
        if PLAN.scales_by_halves:
            x_first, x_second = halves(left_scale)
            y_first, y_second = halves(right_scale)
            part = tl.dot(left, right, input_precision="ieee") * (x_first[:, None] * y_second[None, :])
            total += part * (x_second[:, None] * y_first[None, :])
        elif PLAN.sums_blocks:
            left_scale, right_scale = without_lead(left_scale, PLAN.x.leads), without_lead(right_scale, PLAN.y.leads)
            total += tl.dot(left, right, input_precision="ieee") * (left_scale[:, None] * right_scale[None, :])
        else:
            total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def _decoded_scale(side, k, SIDE: tl.constexpr, PLAN: tl.constexpr):
    if SIDE.scaling == "BLOCK_SUMS":
        stored = tl.load(side.scales + side.row * (PLAN.k // PLAN.block) + k // PLAN.block)
        found = decode(stored, SIDE.scale).to(tl.float32)
    else:
        found = tl.full(side.row.shape, 1, tl.float32)
    return found

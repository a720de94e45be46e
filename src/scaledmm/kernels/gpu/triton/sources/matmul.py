"""The scaled matmul, X times Y transposed. `by_triton.constants` makes its PLAN."""

# mypy: disable-error-code="no-untyped-def"

from collections import namedtuple

import triton
import triton.language as tl

from .decoding import decode, decoded_tile, halves
from .epilogue import finish, lead, outer_factors, without_lead
from .loading import load_scales, load_tile, opened, opened_scales

_GROUP = tl.constexpr(8)  # tiles of X that run side by side, so that they share Y's tiles in the L2 cache
_Operand = namedtuple("_Operand", "elements scales global_scale bias rows")
# With a tile's `first` row, the rows that the tile is `at`, and the `row` that each of those reads.
_Side = namedtuple("_Side", "elements scales global_scale bias rows first at row")


@triton.jit
def plain_matmul(
    x, x_scale, x_global, x_bias, y, y_scale, y_global, y_bias, out, x_rows, y_rows,
    SPLIT_K: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """The grid's second axis splits K, and each split has a result of its own."""
    if not PLAN.persistent and tl.minimum(x_rows, y_rows) == 0:  # Hopper's warp specialisation allows no return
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
    """This block's tiles of the result, summed from `start` to `stop` along K."""
    x_tiles, y_tiles = opened(x, x_rows, PLAN.x, PLAN), opened(y, y_rows, PLAN.y, PLAN)
    if PLAN.swizzled:
        x_scale, y_scale = opened_scales(x_scale, x_rows, PLAN.x, PLAN), opened_scales(y_scale, y_rows, PLAN.y, PLAN)
    left = _Operand(x_tiles, x_scale, x_global, x_bias, x_rows)
    right = _Operand(y_tiles, y_scale, y_global, y_bias, y_rows)
    if PLAN.persistent:
        # One block for each multiprocessor goes through the tiles. The grid is that of the target's largest product.
        tiles = tl.cdiv(x_rows, PLAN.x.tile) * tl.cdiv(y_rows, PLAN.y.tile)
        present = tl.inline_asm_elementwise("mov.u32 $0, %nsmid;", "=r", [], tl.int32, is_pure=True, pack=1)
        blocks = tl.minimum(tl.num_programs(0), present)
        first = tl.where(tl.program_id(0) < blocks, tl.program_id(0), tiles)
        finished = first  # counted apart, so that the next tile's loads need not wait for this one's stores
        for tile in tl.range(
            first, tiles, blocks,
            flatten=PLAN.flatten, warp_specialize=PLAN.specialised == "tiles", disallow_acc_multi_buffer=PLAN.one_sum,
        ):  # fmt: skip
            _finish(_sums(left, right, tile, start, stop, PLAN), left, right, finished, out, PLAN)
            finished += blocks
    else:
        _finish(_sums(left, right, tl.program_id(0), start, stop, PLAN), left, right, tl.program_id(0), out, PLAN)


@triton.jit
def _sums(left, right, tile, start, stop, PLAN: tl.constexpr):
    x_first, y_first = _corner(tile, left.rows, right.rows, PLAN.x.tile, PLAN.y.tile)
    x, y = _side(left, x_first, PLAN.x.tile), _side(right, y_first, PLAN.y.tile)
    if PLAN.decoded is None:
        total = _sums_of_stored(x, y, start, stop, PLAN)
    else:
        total = _sums_of_decoded(x, y, start, stop, PLAN)
    return total


@triton.jit
def _finish(total, left, right, tile, out, PLAN: tl.constexpr):
    x_first, y_first = _corner(tile, left.rows, right.rows, PLAN.x.tile, PLAN.y.tile)
    x = _side(left, x_first, PLAN.x.tile)
    if PLAN.by_halves:
        HALF: tl.constexpr = PLAN.y.tile // 2
        first, second = total.reshape(PLAN.x.tile, 2, HALF).permute(0, 2, 1).split()
        finish(first, x, _side(right, y_first, HALF), out, PLAN)
        finish(second, x, _side(right, y_first + HALF, HALF), out, PLAN)
    else:
        finish(total, x, _side(right, y_first, PLAN.y.tile), out, PLAN)


@triton.jit
def _corner(tile, x_rows, y_rows, TILE_X: tl.constexpr, TILE_Y: tl.constexpr):
    per_group = _GROUP * tl.cdiv(y_rows, TILE_Y)
    first, within = tile // per_group * _GROUP, tile % per_group
    height = tl.maximum(tl.minimum(tl.cdiv(x_rows, TILE_X) - first, _GROUP), 1)  # a pipeline looks past the last tile
    return (first + within % height) * TILE_X, within // height * TILE_Y


@triton.jit
def _side(operand, first, COUNT: tl.constexpr):
    """Rows past the end read the last row, which keeps masks out of the loop."""
    at = first + tl.arange(0, COUNT)
    return _Side(*operand, first, at, tl.minimum(at, operand.rows - 1).to(tl.int64))  # type: ignore[call-arg]


@triton.jit
def _sums_of_stored(x, y, start, stop, PLAN: tl.constexpr):
    """For operands that the matrix unit takes as they are."""
    total = tl.zeros((PLAN.x.tile, PLAN.y.tile), tl.float32)
    for k in range(start, stop, PLAN.tile_k):
        left, right = load_tile(x, k, PLAN.x, PLAN), load_tile(y, k, PLAN.y, PLAN).T
        if PLAN.x.scaling == "UNIT":
            left_scale, right_scale = load_scales(x, k, PLAN.x, PLAN), load_scales(y, k, PLAN.y, PLAN)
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
    if SIDE.scaling == "BLOCK_SUMS" and SIDE.one_scale:
        place = side.scales + k // PLAN.block + side.first.to(tl.int64) * (PLAN.k // PLAN.block)
        found = tl.load(place).to(tl.float32)[None]
    elif SIDE.scaling == "BLOCK_SUMS":
        block, inside = k // PLAN.block, side.at < side.rows
        place = side.scales + block + side.at.to(tl.int64) * (PLAN.k // PLAN.block)
        found = tl.load(place, mask=inside, other=0).to(tl.float32)
    else:
        found = tl.full((1,), 1, tl.float32)
    return found


@triton.jit
def _sums_of_decoded(x, y, start, stop, PLAN: tl.constexpr):
    """Each tile is decoded on its way to the unit, times its side's lead and its shift: see `GpuPlan`."""
    total = tl.zeros((PLAN.x.tile, PLAN.y.tile), tl.float32)
    x_gain, y_gain = lead(outer_factors(x, PLAN.x), PLAN.x.leads), lead(outer_factors(y, PLAN.y), PLAN.y.leads)
    if PLAN.x.scaling == "ELEMENTS":
        x_gain *= PLAN.x.shift
    if PLAN.y.scaling == "ELEMENTS":
        y_gain *= PLAN.y.shift
    for k in tl.range(start, stop, PLAN.tile_k, warp_specialize=PLAN.specialised == "steps"):
        if PLAN.sums_blocks:
            left_scale, right_scale = _decoded_scale(x, k, PLAN.x, PLAN), _decoded_scale(y, k, PLAN.y, PLAN)
            x_gain, y_gain = lead(left_scale, PLAN.x.leads), lead(right_scale, PLAN.y.leads)
        left = decoded_tile(x, x_gain, k, PLAN.x, PLAN)
        right = decoded_tile(y, y_gain, k, PLAN.y, PLAN).T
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

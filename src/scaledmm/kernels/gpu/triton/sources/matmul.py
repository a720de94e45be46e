"""The scaled matmul for operands that the matrix units take as they are."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

_GROUP = tl.constexpr(8)  # tiles of X that run side by side, so that they share Y's tiles in the L2 cache


@triton.jit
def matmul(
    x, x_scale, x_global, x_bias, y, y_scale, y_global, y_bias, out, x_rows, y_rows, start, stop,
    K: tl.constexpr, BLOCK: tl.constexpr, FORMAT: tl.constexpr, PER_BYTE: tl.constexpr,
    X_SCALING: tl.constexpr, Y_SCALING: tl.constexpr, TRANSPOSED: tl.constexpr, PROMOTE: tl.constexpr,
    TILE_X: tl.constexpr, TILE_Y: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """X times Y transposed, summed from `start` to `stop` along K."""
    x_index, y_index = tile_indices(x_rows, y_rows, TILE_X, TILE_Y)
    # Rows past the end read the last row, which keeps masks out of the loop.
    x_row, y_row = tl.minimum(x_index, x_rows - 1).to(tl.int64), tl.minimum(y_index, y_rows - 1).to(tl.int64)
    depth = tl.arange(0, TILE_K // PER_BYTE)
    x_tile = x + x_row[:, None] * (K // PER_BYTE) + depth[None, :]
    y_tile = y + y_row[None, :] * (K // PER_BYTE) + depth[:, None]
    total = tl.zeros((TILE_X, TILE_Y), tl.float32)
    for k in range(start, stop, TILE_K):
        first = tl.multiple_of(k // PER_BYTE, TILE_K // PER_BYTE)
        left, right = tl.load(x_tile + first), tl.load(y_tile + first)
        if X_SCALING == "UNIT":
            blocks = tl.multiple_of(k // BLOCK, TILE_K // BLOCK) + tl.arange(0, TILE_K // BLOCK)[None, :]
            left_scale = tl.load(x_scale + x_row[:, None] * (K // BLOCK) + blocks)
            right_scale = tl.load(y_scale + y_row[:, None] * (K // BLOCK) + blocks)
            total = tl.dot_scaled(left, left_scale, FORMAT, right, right_scale, FORMAT, total)
        elif X_SCALING == "BLOCK_SUMS" or Y_SCALING == "BLOCK_SUMS":
            left_scale = _block_scale(x_scale, k // BLOCK, x_index, x_rows, K // BLOCK, X_SCALING)
            right_scale = _block_scale(y_scale, k // BLOCK, y_index, y_rows, K // BLOCK, Y_SCALING)
            total += tl.dot(left, right) * (left_scale[:, None] * right_scale[None, :])
        elif PROMOTE:
            # Left to Triton, this gets a wait injected on sm_90 and is not done on sm_89. The limit keeps it apart.
            total += tl.dot(left, right, max_num_imprecise_acc=TILE_K)
        else:
            total = tl.dot(left, right, total)
    x_factors = outer_factors(x_scale, x_global, x_row, X_SCALING)
    y_factors = outer_factors(y_scale, y_global, y_row, Y_SCALING)
    finish(total, x_factors, x_bias, y_factors, y_bias, out, x_rows, y_rows, x_index, y_index, x_row, y_row, TRANSPOSED)


@triton.jit
def finish(
    total, x_factors, x_bias, y_factors, y_bias, out, x_rows, y_rows, x_index, y_index, x_row, y_row,
    TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """Scales a tile's sums, and stores them. The factors meet first, so that a huge one and a tiny one cancel."""
    total *= x_factors[:, None] * y_factors[None, :]
    if x_bias is not None:
        total += tl.load(x_bias + x_row[:, None]).to(tl.float32)
    if y_bias is not None:
        total += tl.load(y_bias + y_row[None, :]).to(tl.float32)
    x_index, y_index = x_index[:, None], y_index[None, :]
    place = y_index.to(tl.int64) * x_rows + x_index if TRANSPOSED else x_index.to(tl.int64) * y_rows + y_index
    tl.store(out + place, total.to(out.dtype.element_ty), mask=(x_index < x_rows) & (y_index < y_rows))


@triton.jit
def tile_indices(x_rows, y_rows, TILE_X: tl.constexpr, TILE_Y: tl.constexpr):
    per_group = _GROUP * tl.cdiv(y_rows, TILE_Y)
    first, within = tl.program_id(0) // per_group * _GROUP, tl.program_id(0) % per_group
    height = tl.minimum(tl.cdiv(x_rows, TILE_X) - first, _GROUP)
    return (first + within % height) * TILE_X + tl.arange(0, TILE_X), within // height * TILE_Y + tl.arange(0, TILE_Y)


@triton.jit
def _block_scale(scales, block, index, rows, BLOCKS: tl.constexpr, SCALING: tl.constexpr):
    """Masked, not clamped: a thread may hold dozens of these, and clamped addresses would each take registers."""
    if SCALING == "BLOCK_SUMS":
        found = tl.load(scales + block + index.to(tl.int64) * BLOCKS, mask=index < rows, other=0).to(tl.float32)
    else:
        found = tl.full(index.shape, 1, tl.float32)
    return found


@triton.jit
def outer_factors(scales, global_scale, rows, SCALING: tl.constexpr):
    """For each row, the product of the scales that are the same along K."""
    factors = tl.full(rows.shape, 1, tl.float32)
    if SCALING == "RESULT":
        factors *= tl.load(scales + rows).to(tl.float32)
    if SCALING == "SINGLE":
        factors *= tl.load(scales).to(tl.float32)
    if global_scale is not None:
        factors *= tl.load(global_scale)
    return factors

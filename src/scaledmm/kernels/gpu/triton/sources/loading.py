"""How a tile of an operand arrives: by TMA, behind a descriptor that the block makes, or by each thread's own loads."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def opened(elements, rows, SIDE: tl.constexpr, PLAN: tl.constexpr):
    """The elements as `load_tile` takes them, in the words that are decoded at once."""
    if SIDE.pairs is not None or SIDE.bits == 6:
        elements = elements.to(tl.pointer_type(tl.uint32))
    if SIDE.tma:
        PER_WORD: tl.constexpr = _per_word(elements.dtype.element_ty, SIDE)
        WIDTH: tl.constexpr = PLAN.k // PER_WORD
        shape = [tl.maximum(rows, 1), WIDTH]
        found = tl.make_tensor_descriptor(elements, shape, [WIDTH, 1], [SIDE.tile, PLAN.tile_k // PER_WORD])
    else:
        found = elements
    return found


@triton.jit
def load_tile(side, k, SIDE: tl.constexpr, PLAN: tl.constexpr):
    """[rows, words], from the `k`-th value on. TMA gives zeros for rows past the end."""
    if SIDE.tma:
        tile = side.elements.load([apart(side.first), k // _per_word(side.elements.dtype, SIDE)])
    else:
        PER_WORD: tl.constexpr = _per_word(side.elements.dtype.element_ty, SIDE)
        tile = _columns(side.elements, side, k // PER_WORD, PLAN.k // PER_WORD, PLAN.tile_k // PER_WORD)
    return tile


@triton.jit
def apart(row):
    """A copy of a box's first row, which the compiler cannot tell from another value.

    When Triton shares a tile out among Hopper's warps, it moves that value by half a tile for all who use it. Indices
    that are counted from it would be moved twice.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [row], tl.int32, is_pure=True, pack=1)


@triton.jit
def opened_scales(scales, rows, SIDE: tl.constexpr, PLAN: tl.constexpr):
    """Swizzled ones lie in groups of 128 rows by 4 blocks. A side of TMA's box is at most 256 long."""
    if SIDE.tma and PLAN.swizzled:
        GROUPS: tl.constexpr = PLAN.k // PLAN.block // 4
        BOX: tl.constexpr = [SIDE.tile // 128, PLAN.tile_k // PLAN.block // 4, 2, 256]
        shape = [tl.cdiv(tl.maximum(rows, 1), 128), GROUPS, 2, 256]
        found = tl.make_tensor_descriptor(scales, shape, [GROUPS * 512, 512, 256, 1], BOX)
    else:
        found = scales
    return found


@triton.jit
def load_scales(side, k, SIDE: tl.constexpr, PLAN: tl.constexpr):
    """[rows, blocks], for the same tile. The swizzle is `layouts.SWIZZLE_32_4_4`."""
    WIDTH: tl.constexpr = PLAN.k // PLAN.block
    BLOCKS: tl.constexpr = (PLAN.tile_k + PLAN.block - 1) // PLAN.block
    if not PLAN.swizzled:
        found = _columns(side.scales, side, k // PLAN.block, WIDTH, BLOCKS)
    elif SIDE.tma:
        groups = side.scales.load([side.first // 128, k // (4 * PLAN.block), 0, 0])
        groups = groups.reshape(SIDE.tile // 128, BLOCKS // 4, 32, 4, 4)
        found = groups.permute(0, 3, 2, 1, 4).reshape(SIDE.tile, BLOCKS)
    else:
        row, block = side.row[:, None], tl.arange(0, BLOCKS)[None, :]
        start = row // 128 * (WIDTH * 128) + row % 32 * 16 + row % 128 // 32 * 4
        found = tl.load(side.scales + k // (4 * PLAN.block) * 512 + start + (block // 4 * 512 + block % 4))
    return found


@triton.jit
def _columns(matrix, side, first, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    """One pointer and offsets of 32 bits are what AMD's buffer loads take. `first` is a multiple of COUNT."""
    TILE: tl.constexpr = side.row.shape[0]
    within = tl.minimum(tl.arange(0, TILE), tl.maximum(side.rows - 1 - side.first, 0))
    if TILE * WIDTH >= 2**31:
        within = within.to(tl.int64)
    corner = matrix + side.first.to(tl.int64) * WIDTH + tl.multiple_of(first, COUNT)
    return tl.load(corner + (within[:, None] * WIDTH + tl.arange(0, COUNT)[None, :]))


@triton.constexpr_function
def _per_word(type, side):
    return type.primitive_bitwidth // side.bits if side.bits < 8 else 1

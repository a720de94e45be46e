"""Attention with a running softmax, on tensors and on a cache. The scores never leave the registers."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .decoding import decode
from .loading import apart

_NO_SCORE = tl.constexpr(float("-inf"))
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def attention(
    query, key, value, mask, out, batches, heads, queries, keys,
    QUERY: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, MASK: tl.constexpr, OUT: tl.constexpr,
    MASK_ROWS: tl.constexpr, MASK_COLUMNS: tl.constexpr, CAUSAL: tl.constexpr, SCALE: tl.constexpr,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
    TMA: tl.constexpr, SPECIALISED: tl.constexpr, WHOLE_TILES: tl.constexpr, BY_HALVES: tl.constexpr,
):  # fmt: skip
    """A block takes a tile of one head's queries. `_head` explains the constants that are named after tensors."""
    # 1. Find the queries. The last ones go first, since under a causal mask they have the most keys.
    is_empty = tl.minimum(tl.minimum(batches, heads), queries) == 0
    if is_empty:  # specialised warps cannot return early, so they take a tile that lies past the end
        heads, queries, keys = 1, 0, 0
    tiles = tl.maximum(tl.cdiv(queries, TILE_Q), 1)
    stack, first = tl.program_id(0) // tiles, tl.where(is_empty, 1, tiles - 1 - tl.program_id(0) % tiles) * TILE_Q
    place = stack // heads, stack % heads, heads
    query, query_stride = _head(query, *place, queries, HEAD_DIM, QUERY)
    key, key_stride = _head(key, *place, keys, HEAD_DIM, KEY)
    value, value_stride = _head(value, *place, keys, VALUE_DIM, VALUE)
    row = first + tl.arange(0, TILE_Q)
    if mask is not None:
        mask, mask_stride = _head(mask, *place, queries if MASK_ROWS else 1, keys if MASK_COLUMNS else 1, MASK)
        mask += tl.minimum(row, queries - 1)[:, None] * mask_stride * MASK_ROWS
    own = _tile(_opened(query, queries, query_stride, TILE_Q, HEAD_DIM, TMA), first, TILE_Q, HEAD_DIM, TMA)
    key_rows = _opened(key, keys, key_stride, TILE_K, HEAD_DIM, TMA)
    value_rows = _opened(value, keys, value_stride, TILE_K, VALUE_DIM, TMA)
    # 2. Go through the keys. With nothing to add to the scores, their scale joins the exponent's own factor.
    LATE: tl.constexpr = mask is None and SCALE > 0
    top, total, sums = _nothing_yet(TILE_Q, VALUE_DIM)
    end = tl.minimum(keys, first + TILE_Q) if CAUSAL else keys
    for start in tl.range(0, end, TILE_K, warp_specialize=SPECIALISED):
        column = start + tl.arange(0, TILE_K)
        scores = tl.dot(own, _tile(key_rows, start, TILE_K, HEAD_DIM, TMA).T, input_precision="ieee")
        if not LATE:
            scores *= SCALE
        if mask is not None:
            given = tl.load(mask + column[None, :] * MASK_COLUMNS, mask=column[None, :] < keys, other=0)
            if given.dtype.is_int():
                scores += tl.where(given != 0, 0.0, _NO_SCORE)
            else:
                scores += given.to(tl.float32)
        # Only the last tiles hold keys that a query does not see, but Triton specialises no loop with a branch.
        if (CAUSAL or not WHOLE_TILES) and (
            SPECIALISED or start + TILE_K > (tl.minimum(keys, first + 1) if CAUSAL else keys)
        ):
            last = tl.minimum(row, keys - 1)[:, None] if CAUSAL else keys - 1
            scores = tl.where(tl.arange(0, TILE_K)[None, :] <= last - start, scores, _NO_SCORE)
        values = _tile(value_rows, start, TILE_K, VALUE_DIM, TMA)
        top, total, sums = _absorbed(top, total, sums, scores, values, SCALE if LATE else 1.0, BY_HALVES)
    # 3. Store.
    out, out_stride = _head(out, *place, queries, VALUE_DIM, OUT)
    _store(out, row * out_stride, row < queries, _mean(sums, total), VALUE_DIM)


@triton.jit
def cached_attention(
    query, keys, values, positions, sequences, sinks, scales, out, log_totals, tokens,
    ROWS: tl.constexpr, CONTEXT: tl.constexpr, WINDOW: tl.constexpr, SLOTS: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr, ROTATED: tl.constexpr,
    TOKENS: tl.constexpr, SPLITS: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """A block takes the queries of TOKENS tokens that share a head of the cache, and one split of their context.

    The queries are float32, and the cache is [rows, heads, slots, dim]. With splits, the results are each split's
    mean and the logarithm of its total weight.
    """
    if tokens == 0:
        return
    type: tl.constexpr = tl.bfloat16 if DTYPE == "bfloat16" else tl.float16 if DTYPE == "float16" else tl.float32
    RING: tl.constexpr = None if SLOTS == CONTEXT else SLOTS
    row, split = tl.arange(0, TILE_Q), tl.program_id(2)
    token = tl.program_id(0) * TOKENS + row // GROUP
    live = (row < TOKENS * GROUP) & (token < tokens)
    token, head = tl.minimum(token, tokens - 1), tl.program_id(1) * GROUP + row % GROUP
    position, sequence = _clamped(positions + token, CONTEXT), _clamped(sequences + token, ROWS)
    place = token * (KV_HEADS * GROUP) + head
    exact = _rows(query, place * HEAD_DIM, live, HEAD_DIM)
    own = exact.to(type)
    rest = (exact - own.to(tl.float32)).to(type)  # what a 16-bit type drops of a rotated query
    factor = SCALE if scales is None else SCALE * tl.load(scales)
    for each in range(tl.min(tl.where(live, sequence, ROWS)), tl.max(tl.where(live, sequence, 0)) + 1):
        # 1. Find this split's part of the positions that the sequence's tokens see.
        mine = live & (sequence == each)
        earliest = tl.min(tl.where(mine, position, CONTEXT))
        first = tl.maximum(earliest - (WINDOW - 1), 0)
        end = tl.max(tl.where(mine, position + 1, first))
        share = tl.cdiv(end - first, SPLITS * TILE_K) * TILE_K
        first_slot = (each * KV_HEADS + tl.program_id(1)).to(tl.int64) * SLOTS
        key_rows = _opened(keys + first_slot * HEAD_DIM, end, HEAD_DIM, TILE_K, HEAD_DIM, TMA)
        value_rows = _opened(values + first_slot * VALUE_DIM, end, VALUE_DIM, TILE_K, VALUE_DIM, TMA)
        top, total, sums = _nothing_yet(TILE_Q, VALUE_DIM)
        if sinks is not None:
            top = tl.where(split == 0, tl.load(sinks + head), top)
            total = tl.where(top == _NO_SCORE, 0.0, 1.0)
        # 2. Go through it. Slots past the end hold any bits, and are not read.
        for start in range(first + split * share, tl.minimum(first + (split + 1) * share, end), TILE_K):
            key = decode(_tile(key_rows, start, TILE_K, HEAD_DIM, TMA, RING), FORMAT).to(type).T
            scores = tl.dot(own, key, input_precision="ieee")
            if ROTATED and DTYPE != "float32":
                scores = tl.dot(rest, key, scores)
            scores *= factor
            if SOFTCAP is not None:
                scores = _tanh(scores * (1 / SOFTCAP)) * SOFTCAP
            if (start + TILE_K > earliest + 1) | (start < end - WINDOW):
                age = (position - start)[:, None] - tl.arange(0, TILE_K)[None, :]
                scores = tl.where((age >= 0) & (age < WINDOW), scores, _NO_SCORE)
            value = decode(_tile(value_rows, start, TILE_K, VALUE_DIM, TMA, RING), FORMAT).to(type)
            top, total, sums = _absorbed(top, total, sums, scores, value, 1.0)
        # 3. Store the rows of this sequence.
        mean = _mean(sums, total) if scales is None else _mean(sums, total) * tl.load(scales + 1)
        _store(out, (place * SPLITS + split) * VALUE_DIM, mine, mean, VALUE_DIM)
        if log_totals is not None:
            tl.store(log_totals + place * SPLITS + split, top + tl.log(total), mask=mine)
        tl.debug_barrier()  # an AMD wave that stores nothing skips its last product, and the wait for its reads of LDS


@triton.jit
def _head(tensor, batch, head, heads, tokens, width, LAYOUT: tl.constexpr):
    """One head's first row, and the distance to its next.

    LAYOUT says whether the tensor has the batch's axis, how many heads share each of its own (0 for all of them), and
    whether its tokens come before its heads.
    """
    count = tl.cast(1 if LAYOUT[1] == 0 else heads // LAYOUT[1], tl.int64)
    own = 0 if LAYOUT[1] == 0 else head // LAYOUT[1]
    if LAYOUT[0]:
        tensor += batch * count * tokens * width
    if LAYOUT[2]:
        found = tensor + own * width, count * width
    else:
        found = tensor + tl.cast(own, tl.int64) * tokens * width, tl.cast(width, tl.int64)
    return found


@triton.jit
def _opened(tensor, count, stride, TILE: tl.constexpr, WIDTH: tl.constexpr, TMA: tl.constexpr):
    """`count` rows, as `_tile` takes them."""
    if TMA:
        found = tl.make_tensor_descriptor(tensor, [tl.maximum(count, 1), WIDTH], [stride, 1], [TILE, _padded(WIDTH)])
    else:
        found = tensor, count, stride
    return found


@triton.jit
def _tile(opened, first, TILE: tl.constexpr, WIDTH: tl.constexpr, TMA: tl.constexpr, RING: tl.constexpr = None):
    """Rows past the last are zeros. In a RING of slots, the rows wrap around."""
    if TMA:
        found = opened.load([apart(first), 0])
    else:
        tensor, count, stride = opened
        row = first + tl.arange(0, TILE)
        found = _rows(tensor, (row if RING is None else row % RING).to(tl.int64) * stride, row < count, WIDTH)
    return found


@triton.jit
def _rows(tensor, starts, live, WIDTH: tl.constexpr):
    """Padded with zeros, to a width that the units take."""
    column = tl.arange(0, _padded(WIDTH))[None, :]
    return tl.load(tensor + starts[:, None] + column, mask=live[:, None] & (column < WIDTH), other=0)


@triton.jit
def _store(tensor, starts, live, rows, WIDTH: tl.constexpr):
    column = tl.arange(0, _padded(WIDTH))[None, :]
    tl.store(tensor + starts[:, None] + column, rows.to(tensor.dtype.element_ty), mask=live[:, None] & (column < WIDTH))


@triton.constexpr_function
def _padded(width):
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def _clamped(pointers, SIZE: tl.constexpr):
    return tl.minimum(tl.maximum(tl.load(pointers), 0), SIZE - 1).to(tl.int32)


@triton.jit
def _nothing_yet(TILE_Q: tl.constexpr, VALUE_DIM: tl.constexpr):
    """Each query's largest score, and its total weight and weighted sum relative to that."""
    top = tl.full((TILE_Q,), _NO_SCORE, tl.float32)
    return top, tl.zeros((TILE_Q,), tl.float32), tl.zeros((TILE_Q, _padded(VALUE_DIM)), tl.float32)


@triton.jit
def _absorbed(top, total, sums, scores, values, SCALE: tl.constexpr, BY_HALVES: tl.constexpr = False):
    """Subtracting first keeps the largest weight at 1, however large the scores are."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    base = tl.where(new_top == _NO_SCORE, 0.0, new_top)
    weights, fading = tl.exp2((scores - base[:, None]) * (SCALE * _LOG2_E)), tl.exp2((top - base) * (SCALE * _LOG2_E))
    if BY_HALVES:  # sums that live in tensor memory then pass through half as many registers
        left, right = sums.reshape(sums.shape[0], 2, sums.shape[1] // 2).permute(0, 2, 1).split()
        sums = tl.join(left * fading[:, None], right * fading[:, None]).permute(0, 2, 1).reshape(sums.shape)
    else:
        sums *= fading[:, None]
    sums = tl.dot(weights.to(values.dtype), values, sums, input_precision="ieee")
    return new_top, total * fading + tl.sum(weights, 1), sums


@triton.jit
def _mean(sums, total):
    """A query that sees no key gives zeros, as in eager."""
    return sums * tl.where(total == 0, 0.0, 1 / total)[:, None]


@triton.jit
def _tanh(x):
    """Near 0 the quotient would cancel, and the series is exact."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp(2 * x) + 1))

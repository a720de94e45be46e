"""Attention with a running softmax, on tensors and on a cache. The scores never leave the registers."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .decoding import decode

_NO_SCORE = tl.constexpr(float("-inf"))


@triton.jit
def attention(
    query, key, value, mask, out, batches, heads, queries, keys,
    QUERY: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, MASK: tl.constexpr, OUT: tl.constexpr,
    MASK_ROWS: tl.constexpr, MASK_COLUMNS: tl.constexpr, CAUSAL: tl.constexpr, SCALE: tl.constexpr,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """A block takes a tile of one head's queries. `_head` explains the constants that are named after tensors."""
    tiles = tl.cdiv(queries, TILE_Q)
    if tl.minimum(tl.minimum(batches, heads), tiles) == 0:
        return
    stack, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TILE_Q
    place = stack // heads, stack % heads, heads
    query, query_stride = _head(query, *place, queries, HEAD_DIM, QUERY)
    key, key_stride = _head(key, *place, keys, HEAD_DIM, KEY)
    value, value_stride = _head(value, *place, keys, VALUE_DIM, VALUE)
    row = first + tl.arange(0, TILE_Q)
    if mask is not None:
        mask, mask_stride = _head(mask, *place, queries if MASK_ROWS else 1, keys if MASK_COLUMNS else 1, MASK)
        mask += tl.minimum(row, queries - 1)[:, None] * mask_stride * MASK_ROWS
    own = _rows(query, row * query_stride, row < queries, HEAD_DIM)
    top, total, sums = _nothing_yet(TILE_Q, VALUE_DIM)
    for start in range(0, tl.minimum(keys, first + TILE_Q) if CAUSAL else keys, TILE_K):
        column = start + tl.arange(0, TILE_K)
        scores = tl.dot(own, _rows(key, column * key_stride, column < keys, HEAD_DIM).T, input_precision="ieee") * SCALE
        seen = column[None, :] < keys
        if mask is not None:
            given = tl.load(mask + column[None, :] * MASK_COLUMNS, mask=seen, other=0)
            if given.dtype.is_int():
                scores += tl.where(given != 0, 0.0, _NO_SCORE)
            else:
                scores += given.to(tl.float32)
        if CAUSAL:
            seen &= column[None, :] <= row[:, None]
        values = _rows(value, column * value_stride, column < keys, VALUE_DIM)
        top, total, sums = _absorbed(top, total, sums, tl.where(seen, scores, _NO_SCORE), values)
    out, out_stride = _head(out, *place, queries, VALUE_DIM, OUT)
    _store(out, row * out_stride, row < queries, _mean(sums, total), VALUE_DIM)


@triton.jit
def cached_attention(
    query, keys, values, positions, sequences, sinks, scales, out, log_totals, tokens,
    ROWS: tl.constexpr, CONTEXT: tl.constexpr, WINDOW: tl.constexpr, SLOTS: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr, ROTATED: tl.constexpr,
    TOKENS: tl.constexpr, SPLITS: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """A block takes the queries of TOKENS tokens that share a head of the cache, and one split of their context.

    The queries are float32, and the cache is [rows, heads, slots, dim]. With splits, the results are each split's
    mean and the logarithm of its total weight.
    """
    if tokens == 0:
        return
    type: tl.constexpr = tl.bfloat16 if DTYPE == "bfloat16" else tl.float16 if DTYPE == "float16" else tl.float32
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
        first = tl.maximum(tl.min(tl.where(mine, position, CONTEXT)) - (WINDOW - 1), 0)
        end = tl.max(tl.where(mine, position + 1, first))
        share = tl.cdiv(end - first, SPLITS * TILE_K) * TILE_K
        first_slot = (each * KV_HEADS + tl.program_id(1)).to(tl.int64) * SLOTS
        top, total, sums = _nothing_yet(TILE_Q, VALUE_DIM)
        if sinks is not None:
            top = tl.where(split == 0, tl.load(sinks + head), top)
            total = tl.where(top == _NO_SCORE, 0.0, 1.0)
        # 2. Go through it. Slots past the end hold any bits, and are not read.
        for start in range(first + split * share, tl.minimum(first + (split + 1) * share, end), TILE_K):
            at = start + tl.arange(0, TILE_K)
            slot = first_slot + (at if SLOTS == CONTEXT else at % SLOTS)
            key = decode(_rows(keys, slot * HEAD_DIM, at < end, HEAD_DIM), FORMAT).to(type).T
            scores = tl.dot(own, key, input_precision="ieee")
            if ROTATED and DTYPE != "float32":
                scores = tl.dot(rest, key, scores)
            scores *= factor
            if SOFTCAP is not None:
                scores = _tanh(scores * (1 / SOFTCAP)) * SOFTCAP
            age = position[:, None] - at[None, :]
            value = decode(_rows(values, slot * VALUE_DIM, at < end, VALUE_DIM), FORMAT).to(type)
            top, total, sums = _absorbed(
                top, total, sums, tl.where((age >= 0) & (age < WINDOW), scores, _NO_SCORE), value
            )
        # 3. Store the rows of this sequence.
        mean = _mean(sums, total) if scales is None else _mean(sums, total) * tl.load(scales + 1)
        _store(out, (place * SPLITS + split) * VALUE_DIM, mine, mean, VALUE_DIM)
        if log_totals is not None:
            tl.store(log_totals + place * SPLITS + split, top + tl.log(total), mask=mine)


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
def _absorbed(top, total, sums, scores, values):
    new_top = tl.maximum(top, tl.max(scores, 1))
    base = tl.where(new_top == _NO_SCORE, 0.0, new_top)
    weights, fading = tl.exp(scores - base[:, None]), tl.exp(top - base)
    sums = tl.dot(weights.to(values.dtype), values, sums * fading[:, None], input_precision="ieee")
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

"""A checkpoint's attention on CUDA and ROCm: one launch rotates and stores in place, and one reads the cache."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping

from scaledmm.formats import dtypes
from scaledmm.formats.layouts import ceil_div
from scaledmm.formats.operands import Operand
from scaledmm.ir import tensors
from scaledmm.ir.dispatch import Buffer
from scaledmm.ir.types import F32, Type
from scaledmm.ir.values import Value, emit, select
from scaledmm.kernels import codecs
from scaledmm.kernels.gpu import elements, grids, rows, triton
from scaledmm.kernels.gpu.attention import tiles
from scaledmm.kernels.kernel import Inline, Kernel, NoKernel, Rows, Site
from scaledmm.kernels.places import clamped
from scaledmm.ops.cached_attention import CachedAttention
from scaledmm.ops.description import Argument
from scaledmm.targets import Target
from scaledmm.targets.gpu import BY_NAME, Gpu

_MOST_SPLITS, _LARGEST_GROUP = 24, 64
_QUERY, _KEY, _VALUE = range(3)


def select_kernel(op: CachedAttention, target: Target) -> Kernel | NoKernel:
    gpu, sizes = BY_NAME[target.name], {"keys": op.head_dim, "values": op.value_dim}
    if refusal := tiles.refusal(gpu, op.dtype, max(sizes.values())) or elements.refusal(Operand(op.cache_dtype)):
        return refusal
    if op.group > _LARGEST_GROUP:
        return NoKernel(f"more than {_LARGEST_GROUP} heads share their keys")
    if op.biased:
        return NoKernel("Triton's kernel adds no bias to a score")
    state = {name: Argument(op.cache_dtype, (op.rows, op.kv_heads, op.slots, size)) for name, size in sizes.items()}
    return Kernel(tiles.name(_tma(op, gpu)), Inline(functools.partial(_build, op, gpu)), state=state)


def _tma(op: CachedAttention, gpu: Gpu) -> bool:
    """For many tokens. TMA cannot wrap around a ring of slots."""
    return op.slots == op.context and tiles.takes_tma(gpu, op.dtype, op.cache_dtype, op.head_dim, op.value_dim)


def _build(op: CachedAttention, gpu: Gpu, site: Site, given: Mapping[str, Value]) -> list[Value]:
    if not op.reads:
        return [given["key"], *_rotate_and_store(op, gpu, site, {**given, "query": given["key"]})[1:]]
    if op.stores:
        query, *caches = _rotate_and_store(op, gpu, site, given)
    else:
        query = tensors.elementwise([given["query"]], F32, lambda x: codecs.decode(x, op.dtype))
        caches = [given["keys"], given["values"]]
    few = site.rows.given(tensors.dim(query, 0)) is not Rows.MANY
    ready = {**given, "query": query, "keys": caches[0], "values": caches[1]}
    choices = tiles.choices(gpu, op.dtype, max(op.head_dim, op.value_dim), 1 if few else None, may_specialise=False)
    return [triton.first_that_fits(choices, functools.partial(_attend, op, gpu, ready, few)), *caches]


def _attend(
    op: CachedAttention, gpu: Gpu, given: Mapping[str, Value], few: bool, tile: tiles.AttentionTile, last_resort: bool
) -> Value:
    tokens, tma = tensors.dim(given["query"], 0), _tma(op, gpu) and not few
    queries = max(tile.queries, 1 << (op.group - 1).bit_length())
    # With few tokens, each may be of another sequence, and the heads alone would leave most of the GPU idle.
    together = 1 if few else queries // op.group
    splits = min(ceil_div(gpu.multiprocessors, op.kv_heads), ceil_div(op.window, tile.keys), _MOST_SPLITS) if few else 1
    stored = dtypes.U8 if op.scaled else op.dtype
    inputs = {"query": triton.Input(given["query"], dtypes.F32)}
    inputs |= {name: triton.Input(given[name], stored) for name in ("keys", "values")}
    others = [name for name in ("positions", "sequences", "sinks", "scales") if name in given]
    inputs |= {name: triton.Input(given[name], op.arguments[name].dtype) for name in others}
    outputs = {"out": triton.Output([tokens, op.heads * op.value_dim], op.dtype)}
    if splits > 1:
        shapes = {"out": [op.heads, splits, op.value_dim], "log_totals": [op.heads, splits]}
        outputs = {name: triton.Output([tokens, *shape], dtypes.F32) for name, shape in shapes.items()}
    sizes = ("rows", "context", "window", "slots", "kv_heads", "group", "head_dim", "value_dim", "softcap")
    constants = {name.upper(): getattr(op, name) for name in sizes} | {"SCALE": op.scaling, "ROTATED": op.rotates}
    constants |= {"FORMAT": elements.fields(op.cache_dtype), "DTYPE": op.dtype.name, "TMA": tma}
    results = triton.launch(
        "cached_attention",
        triton.Source("attention", "cached_attention"),
        gpu,
        inputs=inputs,
        outputs=outputs,
        integers={"tokens": tokens},
        constants=constants | {"TOKENS": together, "SPLITS": splits, "TILE_Q": queries, "TILE_K": tile.keys},
        grid=[grids.blocks(tokens, together, "tokens"), grids.blocks(op.kv_heads), grids.blocks(splits)],
        warps=tile.warps,
        stages=tile.stages,
        tma=tma,
        last_resort=last_resort,
    )
    return results[0] if splits == 1 else _combined(op, tokens, splits, *results)


def _combined(op: CachedAttention, tokens: tensors.Size, splits: int, means: Value, log_totals: Value) -> Value:
    """The mean of the splits' means. It becomes part of the launch that prepares the next linear's activations."""

    def element(token: Value, column: Value) -> Value:
        head, index = column // op.value_dim, column % op.value_dim
        logs = [tensors.extract(log_totals, token, head, split) for split in range(splits)]
        top = functools.reduce(Value.max, logs)
        weights = [emit("math.exp", [log - top], F32) for log in logs]
        terms = [weight * tensors.extract(means, token, head, split, index) for split, weight in enumerate(weights)]
        total, weight = (functools.reduce(operator.add, each) for each in (terms, weights))
        return codecs.encode(total / weight, op.dtype)

    return tensors.generate([tokens, op.heads * op.value_dim], Type(op.dtype.storage), element)


def _rotate_and_store(op: CachedAttention, gpu: Gpu, site: Site, given: Mapping[str, Value]) -> list[Value]:
    """The rotated queries in float32, and the caches with each token's keys and values in its slot."""
    names = [name for name in ("keys", "values", "positions", "sequences", "cos", "sin", "scales") if name in given]
    width = op.heads * op.head_dim

    def body(work: rows.Work, *arguments: Buffer) -> None:
        buffers, token = dict(zip([*names, "query"], arguments, strict=True)), work.row.index
        position = clamped(buffers["positions"].item(token), op.context)
        sequence = clamped(buffers["sequences"].item(token), op.rows)

        def rotated(source: int, column: Value) -> Value:
            own = codecs.decode(work.read(source, column), op.dtype)
            index, half = column % op.head_dim, op.head_dim // 2
            if not op.rotates or source == _VALUE:
                return own
            partner = codecs.decode(work.read(source, select(index < half, column + half, column - half)), op.dtype)
            angles = (buffers[name].item(position * op.head_dim + index) for name in ("cos", "sin"))
            cos, sin = (codecs.decode(each, op.dtype) for each in angles)
            return own * cos + select(index < half, 0.0 - partner, partner) * sin

        def store(source: int, cache: Buffer, size: int, column: Value) -> None:
            value = rotated(source, column)
            value = value / buffers["scales"].item(source - _KEY) if op.scaled else value
            slot = (sequence * op.kv_heads + column // size) * op.slots + position % op.slots
            cache.store(slot * size + column % size, codecs.encode(value, op.cache_dtype))

        work.each(width, lambda column: buffers["query"].store(token * width + column, rotated(_QUERY, column)))
        for source, name, size in (_KEY, "keys", op.head_dim), (_VALUE, "values", op.value_dim):
            work.each(op.kv_heads * size, functools.partial(store, source, buffers[name], size))

    outputs = [([tensors.dim(given["query"], 0), width], F32)]
    job = rows.Job("rotate_and_store", op, body, width, [given[name] for name in names], outputs, in_place=(0, 1))
    return rows.launch(site, gpu, [given[name] for name in ("query", "key", "value")], job)

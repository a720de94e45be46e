"""`F.scaled_dot_product_attention` on CUDA and ROCm."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from scaledmm.formats.dtypes import BOOL, U8
from scaledmm.formats.scale_shapes import Shape
from scaledmm.ir import tensors
from scaledmm.ir.values import Value
from scaledmm.kernels.gpu import grids, triton
from scaledmm.kernels.gpu.attention import tiles
from scaledmm.kernels.kernel import Inline, Kernel, NoKernel, Site
from scaledmm.ops.attention import Attention
from scaledmm.targets import Target
from scaledmm.targets.gpu import BY_NAME, Gpu

Layout = tuple[bool, int, bool]  # as the kernel's `_head` takes it


def select(op: Attention, target: Target) -> Kernel | NoKernel:
    gpu = BY_NAME[target.name]
    if refusal := tiles.refusal(gpu, op.dtype, max(op.head_dim, op.value_dim)):
        return refusal
    shapes = {"query": op.query, "key": op.key, "value": op.value, "result": op.query}
    shapes |= {"mask": op.mask.shape} if op.mask else {}
    layouts = {name: layout for name, shape in shapes.items() if (layout := _layout(op, name, shape))}
    if len(layouts) < len(shapes):
        return NoKernel("an operand broadcasts along some axes of the batch and not along others")
    return Kernel(tiles.name(_tma(op, gpu)), Inline(functools.partial(_build, op, gpu, layouts)), wide_indices=True)


def _tma(op: Attention, gpu: Gpu) -> bool:
    return op.query[-2] != 1 and tiles.takes_tma(gpu, op.dtype, op.dtype, op.head_dim, op.value_dim)


def _layout(op: Attention, name: str, shape: Shape) -> Layout | None:
    rank = max(len(op.query), 3)
    (*batch, heads, _, _), (*whole, all_heads, _, _) = ((*[1] * rank, *each)[-rank:] for each in (shape, op.query))
    if batch != whole and any(size != 1 for size in batch):
        return None
    group = 0 if heads == 1 else all_heads // heads if heads and all_heads else 1
    return batch == whole, group, name in op.tokens_first


def _build(op: Attention, gpu: Gpu, layouts: dict[str, Layout], site: Site, given: Mapping[str, Value]) -> list[Value]:
    query, key = (op.reordered(name, tensors.sizes(given[name])) for name in ("query", "key"))
    *batch, heads, queries, _ = (1, *query) if len(query) == 2 else query
    batches, tma = math.prod(batch), _tma(op, gpu)
    choices = tiles.choices(gpu, op.dtype, max(op.head_dim, op.value_dim), op.query[-2], tma and not op.mask)
    inputs = {name: triton.Input(given[name], U8 if x.dtype == BOOL else x.dtype) for name, x in op.arguments.items()}
    constants: dict[str, object] = {"OUT" if name == "result" else name.upper(): x for name, x in layouts.items()}
    if op.mask:
        constants |= {"MASK_ROWS": int(op.mask.shape[-2] != 1), "MASK_COLUMNS": int(op.mask.shape[-1] != 1)}
    constants |= {"CAUSAL": op.causal, "SCALE": op.scale, "HEAD_DIM": op.head_dim, "VALUE_DIM": op.value_dim}
    stacks = grids.blocks(batches, 1, "batch") * grids.blocks(heads, 1, "heads")
    outputs = {"out": triton.Output(op.reordered("result", (*query[:-1], op.value_dim)), op.dtype)}

    def launch(tile: tiles.AttentionTile, last_resort: bool) -> list[Value]:
        tiling = {"TILE_Q": tile.queries, "TILE_K": tile.keys, "TMA": tma, "SPECIALISED": tile.specialised}
        tiling["WHOLE_TILES"] = op.key[-2] is not None and op.key[-2] % tile.keys == 0
        tiling["BY_HALVES"] = tile.specialised and gpu.family == "tcgen05.mma" and op.value_dim > 64
        return triton.launch(
            "attention",
            triton.Source("attention", "attention"),
            gpu,
            inputs=inputs,
            outputs=outputs,
            integers={"batches": batches, "heads": heads, "queries": queries, "keys": key[-2]},
            constants=constants | tiling,
            grid=[stacks * grids.blocks(queries, tile.queries, "queries")],
            warps=tile.warps,
            stages=tile.stages,
            tma=tma,
            specialised=tile.specialised,
            last_resort=last_resort,
        )

    return triton.first_that_fits(choices, launch)

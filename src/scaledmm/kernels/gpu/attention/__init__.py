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
from scaledmm.kernels.kernel import Inline, Kernel, NoKernel, Rows, Site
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
    return Kernel("running softmax by Triton", Inline(functools.partial(_build, op, gpu, layouts)), wide_indices=True)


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
    few_queries = Rows.MANY.given(queries) is Rows.ONE
    batches, choices = math.prod(batch), tiles.choices(gpu, op.dtype, max(op.head_dim, op.value_dim), few_queries)
    inputs = {name: triton.Input(given[name], U8 if x.dtype == BOOL else x.dtype) for name, x in op.arguments.items()}
    constants: dict[str, object] = {"OUT" if name == "result" else name.upper(): x for name, x in layouts.items()}
    if op.mask:
        constants |= {"MASK_ROWS": int(op.mask.shape[-2] != 1), "MASK_COLUMNS": int(op.mask.shape[-1] != 1)}
    constants |= {"CAUSAL": op.causal, "SCALE": op.scale, "HEAD_DIM": op.head_dim, "VALUE_DIM": op.value_dim}
    stacks = grids.blocks(batches, 1, "batch") * grids.blocks(heads, 1, "heads")
    return triton.first_that_fits(
        choices,
        lambda tile, last_resort: triton.launch(
            "attention",
            triton.Source("attention", "attention"),
            gpu,
            inputs=inputs,
            outputs={"out": triton.Output(op.reordered("result", (*query[:-1], op.value_dim)), op.dtype)},
            integers={"batches": batches, "heads": heads, "queries": queries, "keys": key[-2]},
            constants=constants | {"TILE_Q": tile.queries, "TILE_K": tile.keys},
            grid=[stacks * grids.blocks(queries, tile.queries, "queries")],
            warps=tile.warps,
            stages=tile.stages,
            last_resort=last_resort,
        ),
    )

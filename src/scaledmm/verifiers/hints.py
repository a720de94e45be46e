"""The mistake that most likely gave a scale its wrong size. A hint only words a message: it never picks a layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from scaledmm.formats.dtypes import E2M1
from scaledmm.formats.layouts import K_FIRST, PLAIN
from scaledmm.formats.operands import Scale
from scaledmm.formats.recipes import BLOCK_1X16, BLOCK_1X32, ROW_WISE, SWIZZLES, ScalingType
from scaledmm.formats.scale_shapes import ScaleShape, Shape, ShapeRule, needed, scale_matrix
from scaledmm.importer.dialect.call_sites import CallOperand, Site


def sizes_text(sizes: Mapping[str, int | None]) -> str:
    return ", ".join(f"{name} = {'?' if size is None else size}" for name, size in sizes.items())


def likely_hint(site: Site, side: CallOperand, scaling: ScalingType, shape: Shape) -> str | None:
    """The first misreading of the contract under which `shape` would be right."""
    scale = scaling.laid_out(side.first_swizzle)
    if scale is None or site.k is None:
        return None
    hints = (*_of_packing(site, side, scale, shape), *_of_layout(site, side, scaling), *_of_blocks(site, side, scale))
    # With unknown sizes nearly any misreading may fit, so only a certain fit counts.
    return next((text for need, text in hints if None not in (*need.shape, *shape) and need.admits(shape)), None)


def _of_packing(site: Site, side: CallOperand, scale: Scale, shape: Shape) -> Iterator[tuple[ScaleShape, str]]:
    k, stored = site.k, site.stored_k
    if side.operand.dtype is not E2M1 or k is None or stored is None:
        return
    found = math.prod(size or 0 for size in shape)
    if k == stored:
        text = f"K is doubled only when both operands are FP4, so here it stays {k}"
        yield needed(scale, side.rows_name, side.rows, 2 * k), text
    elif side.rows is not None:
        count = scale.size(side.rows, k)
        text = f"{found:,} scales fit the packed K of {stored}; the logical K is {k}, so {count:,} are needed"
        yield needed(scale, side.rows_name, side.rows, stored), text


def _of_layout(site: Site, side: CallOperand, scaling: ScalingType) -> Iterator[tuple[ScaleShape, str]]:
    scale, sizes = scaling.laid_out(side.first_swizzle), (side.rows_name, side.rows, site.k)
    assert scale is not None
    need = needed(scale, *sizes)
    if need.rule is not ShapeRule.ANY:
        yield replace(need.transposed(), rule=ShapeRule.MATRIX), "It fits the other way round: transpose it"
    if scaling is ROW_WISE:
        yield replace(need, rule=ShapeRule.MATRIX_OR_FLAT), f"Add an axis with unsqueeze({int(side.name == 'a')})"
    for swizzle in scaling.swizzles:
        if (other := scaling.laid_out(swizzle)) is not None and (swizzle < 2 or not site.is_v1):
            suggestion = _V1_CURES[swizzle] if site.is_v1 else f"pass that as swizzle_{side.name}"
            yield needed(other, *sizes), f"It has the size for {SWIZZLES[swizzle]}; if that is its layout, {suggestion}"
    if scale.layout is K_FIRST:
        unpadded = scale_matrix(replace(scale, layout=PLAIN), *sizes)
        yield unpadded.transposed(), "Pad its blocks along K with rows up to a multiple of 4; they are never read"
        yield unpadded, "It has K second: transpose it, and pad its rows up to a multiple of 4"


_V1_CURES = {
    0: "give both scales in it, and compile with v1_scales='unswizzled' (--v1-scales unswizzled)",
    1: "give both scales in it, and compile with v1_scales='swizzled' (--v1-scales swizzled)",
}


def _of_blocks(site: Site, side: CallOperand, scale: Scale) -> Iterator[tuple[ScaleShape, str]]:
    other = site.b if side is site.a else site.a
    rows, k = _rounded_down(side.rows, scale.block_rows), _rounded_down(site.k, scale.block_k)
    for sizes in (side.rows, k), (rows, site.k), (rows, k):
        yield needed(scale, side.rows_name, *sizes), "Its sizes are rounded down, but a partial block has a scale too"
    yield (
        needed(scale, side.rows_name, other.rows, site.k),
        f"It fits {other.rows_name} = {other.rows}, not {side.rows_name}: it may be the scale of {other.name}",
    )
    if scale.dtype.low_precision:
        for block in BLOCK_1X16.scale.block_k, BLOCK_1X32.scale.block_k:
            need = needed(replace(scale, block_k=block), side.rows_name, side.rows, site.k)
            yield need, f"It fits blocks of {block}, not of {scale.block_k}"


def _rounded_down(size: int | None, block: int | None) -> int | None:
    return size if size is None or block is None else size // block * block

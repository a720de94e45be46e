"""B in the layout of `CpuPlan`: packed by NumPy when it is constant, and by a dispatch when it is an argument."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from scaledmm.core.weights import Array, number_type
from scaledmm.formats import dtypes
from scaledmm.formats.layouts import ceil_div, round_up
from scaledmm.formats.operands import Scale
from scaledmm.formats.packing import unpacked_array
from scaledmm.ir import vectors
from scaledmm.ir.control import loop, when
from scaledmm.ir.dispatch import Buffer, dispatch, scratch, workgroup
from scaledmm.ir.tensors import Size, static
from scaledmm.ir.types import F32, I8, I32, Type, vector
from scaledmm.ir.values import Value, as_value, constant, select
from scaledmm.kernels import codecs, exact
from scaledmm.kernels.cpu.access import load_padded, unpacked
from scaledmm.kernels.cpu.matmul import six_bits
from scaledmm.kernels.cpu.matmul.plan import CpuPlan, block_scale, outer_scale
from scaledmm.kernels.kernel import Packing

_BYTES_AT_ONCE = 1 << 19  # of the source, so that temporaries stay in the cache


def ahead_of_time(plan: CpuPlan) -> Packing:
    name = f"panel{plan.panel}.unit{plan.decoder.unit}.streams{plan.streams}x{plan.share}.k{plan.k}"
    name += ".factors" * plan.has_column_factors + ".nans" * bool(plan.decoder.missed)
    name += ".scale_nans" * bool(plan.missed_scales)
    name += ".recoded" * (plan.decoder.codes != tuple(sorted(plan.decoder.codes)))
    outer = outer_scale(plan.matmul.b)
    keeps_scales = outer is None or (outer.dtype == dtypes.F32 and not plan.decoder.missed)
    scale_at = functools.partial(_scale_at, plan) if keeps_scales else None
    packing = Packing(name, static(plan.packed_bytes), functools.partial(_pack, plan), scale_at=scale_at)
    if plan.decoder.codes:
        return replace(packing, restored=functools.partial(_restored, plan))
    return replace(packing, element_at=functools.partial(_element_at, plan))


def _restored(plan: CpuPlan, packed: Value, row: Value, column: Value) -> Value:
    def code(k: Value) -> Value:
        start = plan.strip_at(row // plan.panel, k // plan.strip_depth) + row % plan.panel * 4
        return six_bits.original(packed, start, plan.panel * 4, k % plan.strip_depth, plan.decoder.codes)

    if plan.matmul.b.element.group == 1:
        return code(column).to(I8)
    first, skipped = column * 8 // 6, (column * 8 % 6).to(I32)
    return ((code(first) | code(first + 1) << 6) >> skipped).to(I8)


def _element_at(plan: CpuPlan, row: Value, column: Value) -> Value:
    byte, unit = column * np.dtype(plan.matmul.b.element.numpy).itemsize, plan.decoder.unit
    return row % plan.panel * unit + byte % unit + plan.strip_at(row // plan.panel, byte // unit)


def _scale_at(plan: CpuPlan, row: Value, block: Value) -> Value:
    if block_scale(plan.matmul.b):
        return row % plan.panel * (plan.scale_bytes // plan.panel) + plan.scales_at(row // plan.panel, block)
    return row % plan.panel * 4 + plan.column_factors_at(row // plan.panel)


def _pack(plan: CpuPlan, elements: Array, scales: Array | None) -> Array:
    packed, n, panels = np.zeros(static(plan.packed_bytes), np.uint8), static(plan.n), static(plan.panels)
    step, word = max(1, _BYTES_AT_ONCE // (plan.strips * plan.strip_bytes)), min(plan.decoder.unit, 4)
    for first in range(0, panels, step):
        last = min(first + step, panels)
        columns = np.arange(first * plan.panel, last * plan.panel).clip(max=n - 1)
        rows = np.ascontiguousarray(elements[first * plan.panel : last * plan.panel]).view(np.uint8)
        if plan.decoder.codes:
            codes = np.pad(unpacked_array(rows, plan.matmul.b.element), ((0, 0), (0, plan.k - plan.matmul.k)))
            rows = six_bits.packed(np.array(plan.decoder.codes, np.uint8)[codes & 63])
        padding = (0, len(columns) - len(rows)), (0, plan.strips * plan.decoder.unit - rows.shape[1])
        rows = np.pad(rows, padding) if np.any(padding) else rows
        rounds = rows.view(f"u{word}").reshape(len(rows), -1, plan.streams, plan.share // (plan.panel * word))
        for stream in range(plan.streams):
            at = plan.round_at(first, 0) + stream * plan.stream_bytes
            _interleave(plan, packed, at, rounds[:, :, stream].reshape(len(rows), -1))
        if scale := block_scale(plan.matmul.b):
            _interleave(plan, packed, plan.scales_at(first, 0), _scales_of(plan, scale, scales, columns))
        if plan.has_column_factors:
            _interleave(plan, packed, plan.column_factors_at(first), _factors_of(plan, rows, scales, columns))
    return packed


def _interleave(plan: CpuPlan, packed: Array, at: Size, rows: Array) -> None:
    """Writes [column][item] as [panel][item][column]."""
    at, panels = static(at), rows.reshape(-1, plan.panel, rows.shape[1]).transpose(0, 2, 1)
    packed[at : at + rows.nbytes].view(rows.dtype).reshape(panels.shape)[...] = panels


def _scales_of(plan: CpuPlan, scale: Scale, scales: Array | None, columns: Array) -> Array:
    assert scales is not None
    blocks = np.arange(scale.grid(plan.n, plan.matmul.k)[1])
    return scales[scale.offset(columns[:, None], blocks, plan.n, plan.matmul.k)]


def _factors_of(plan: CpuPlan, rows: Array, scales: Array | None, columns: Array) -> Array:
    factors = np.ones((len(columns), 1), np.float32)
    if scale := outer_scale(plan.matmul.b):
        stored = _scales_of(plan, scale, scales, columns)
        factors[...] = stored.view(number_type(scale.dtype))
    if missed := plan.decoder.missed:
        factors[missed.found_in(rows)] = np.nan
    if plan.missed_scales and (scale := block_scale(plan.matmul.b)):
        factors[plan.missed_scales.found_in(_scales_of(plan, scale, scales, columns).view(np.uint8))] = np.nan
    return factors


def on_each_call(plan: CpuPlan, symbol: str, elements: Value, scales: Value | None) -> Value:
    def body(n: Size, elements: Buffer, *rest: Buffer) -> None:
        pack_panel(replace(plan, n=n), elements, list(rest[:-1]), rest[-1], scratch(plan.panel, I32))

    inputs = [elements] if scales is None else [elements, scales]
    return dispatch(symbol, [plan.panels], [plan.n], inputs, [([plan.packed_bytes], I8)], body)[0]


def pack_panel(plan: CpuPlan, elements: Buffer, scales: list[Buffer], packed: Buffer, nans: Buffer) -> None:
    """Packs this workgroup's panel. `nans` is room for a word a column."""
    loop(0, plan.panel, plan.isa.lanes, lambda first: _pack_elements(plan, elements, packed, nans, first))
    loop(0, plan.panel, 1, lambda column: _pack_scales(plan, scales, packed, nans, column))


def _column(plan: CpuPlan, within_panel: Value) -> Value:
    """Columns past the last repeat it."""
    return (workgroup() * plan.panel + within_panel).min(plan.n - 1)


def _pack_elements(plan: CpuPlan, elements: Buffer, packed: Buffer, nans: Buffer, first: Value) -> None:
    """Transposes squares of units, and notes in `nans` which of these columns hold a NaN that the decoder misses."""
    side, unit, missed = plan.isa.lanes, Type(f"i{8 * plan.decoder.unit}"), plan.decoder.missed
    element, depth = plan.matmul.b.element, plan.strip_depth
    length = element.stored_size(plan.matmul.k)
    starts = [_column(plan, first + column) * length for column in range(side)]

    def read(start: Value, strip: Value) -> Value:
        stored = load_padded(
            elements, start, element.stored_size(strip * depth), element.stored_size(side * depth), length
        )
        return stored if element == element.in_tosa else unpacked(stored, element)

    def store(strip: Value, units: Value) -> None:
        put = functools.partial(packed.store, plan.strip_at(workgroup(), strip) + first * plan.decoder.unit, units)
        when(strip < plan.strips, put) if plan.strips % side else put()

    def square(strip: Value, found: Value) -> list[Value]:
        rows = [read(start, strip) for start in starts]
        for index, units in enumerate(vectors.transpose([row.bitcast(unit) for row in rows])):
            store(strip + index, units)
            if missed:
                found = found | (units.bitcast(I8) | missed.ignored).eq(missed.pattern).to(I8).bitcast(unit)
        return [found]

    filled = round_up(ceil_div(plan.matmul.k, depth), side)
    (found,) = loop(0, filled, side, square, [constant(0, vector(side, unit))])
    loop(filled, plan.strips, 1, lambda strip: store(strip, constant(0, vector(side, unit))))
    nans.store(first, found.to(I32))


def _pack_scales(plan: CpuPlan, scales: list[Buffer], packed: Buffer, nans: Buffer, column: Value) -> None:
    def stored(scale: Scale, block: Value) -> Value:
        return scales[0].item(scale.offset(_column(plan, column), block, plan.n, plan.matmul.k))

    def copy(scale: Scale, block: Value, found: Value) -> list[Value]:
        code, missed = stored(scale, block), plan.missed_scales
        packed.store(plan.scales_at(workgroup(), block) + column * (plan.scale_bytes // plan.panel), code)
        return [found | (code | missed.ignored).eq(missed.pattern).to(I32) if missed else found]

    found = nans.item(column)
    if blockwise := block_scale(plan.matmul.b):
        (found,) = loop(0, plan.blocks, 1, functools.partial(copy, blockwise), [found])
    if plan.has_column_factors:
        outer = outer_scale(plan.matmul.b)
        factor = codecs.decode(stored(outer, as_value(0)), outer.dtype) if outer else constant(1.0, F32)
        factor = select(found.eq(0), factor.bitcast(I32), exact.NAN)
        packed.store(plan.column_factors_at(workgroup()) + column * 4, factor)

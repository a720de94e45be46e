"""A B that is quantised on each call. Each workgroup quantises a panel, and packs it while it is in the cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, dispatch, scratch, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I8, I32, Type
from scaledmm.ir.values import Value
from scaledmm.kernels.cpu.access import packed, store_clipped
from scaledmm.kernels.cpu.matmul.packing import pack_panel
from scaledmm.kernels.cpu.matmul.plan import CpuPlan
from scaledmm.kernels.cpu.matmul.reading import Reader
from scaledmm.kernels.quantise import rules
from scaledmm.ops.matmul import Role


def quantised_and_packed(plan: CpuPlan, symbol: str, arguments: Mapping[Role, Value]) -> Value:
    given = {role: arguments[role] for role in (Role.B, Role.B_CALIBRATION) if role in arguments}
    if (reader := Reader(plan, Role.B)).needs_largest_of_all:
        given[Role.B_SCALE] = reader.largest_of_all(f"{symbol}_largest", arguments[Role.B], plan.n)

    def body(n: Size, *buffers: Buffer) -> None:
        own = replace(plan, n=n)
        sources, (panels, elements, scales) = dict(zip(given, buffers, strict=False)), buffers[len(given) :]
        first, nans = workgroup() * plan.panel, scratch(plan.panel, I32)
        with plan.isa.with_subnormals():
            last = (first + plan.panel).min(n)
            loop(first, last, 1, lambda row: _quantise_row(own, sources, row, elements, scales))
            pack_panel(own, elements, [scales], panels, nans)

    b, k = plan.matmul.b, plan.matmul.k
    assert b.scale is not None
    outputs: list[tuple[list[Size], Type]] = [
        ([plan.packed_bytes], I8),
        ([plan.n, b.element.stored_size(k)], Type(b.element.storage)),
        ([b.scale.size(plan.n, k)], Type(b.scale.dtype.storage)),
    ]
    return dispatch(symbol, [plan.panels], [plan.n], list(given.values()), outputs, body)[0]


def _quantise_row(plan: CpuPlan, sources: Mapping[Role, Buffer], row: Value, elements: Buffer, scales: Buffer) -> None:
    """Under a tensor-wide rule, B_SCALE holds the largest magnitude, and every row stores the same scale."""
    b, k, reader = plan.matmul.b, plan.matmul.k, Reader(plan, Role.B)
    quantiser, scale, length = b.quantiser, b.scale, b.element.stored_size(k)
    assert quantiser is not None and scale is not None
    block = scale.block_k or plan.k
    calibration = sources[Role.B_CALIBRATION].item(0) if quantiser.calibrated else None

    def store_grain(at: Value, factor: Value) -> None:
        values = reader.values(sources[Role.B], row, at)
        codes = rules.element_code(quantiser, values, vectors.splat(factor, plan.grain))
        store_clipped(elements, row * length, b.element.stored_size(at), packed(codes, b.element), length)

    def quantise_block(start: Value) -> None:
        stop = (start + block).min(plan.k)
        largest = reader.largest_under_scale(sources[Role.B], sources.get(Role.B_SCALE), row, start, stop)
        stored, factor = rules.block_scale(quantiser, largest, calibration)
        scales.store(scale.offset(row, start // block, plan.n, k), stored)
        loop(start, stop, plan.grain, lambda at: store_grain(at, factor))

    loop(0, plan.k, block, quantise_block)

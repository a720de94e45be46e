"""A B that is quantised on each call. Each workgroup quantises a panel, and packs it while it is in the cache."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, dispatch, scratch, workgroup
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

    def body(*buffers: Buffer) -> None:
        sources, (panels, elements, scales) = dict(zip(given, buffers, strict=False)), buffers[len(given) :]
        first, nans = workgroup() * plan.panel, scratch(plan.panel, I32)
        with plan.isa.with_subnormals():
            last = (first + plan.panel).min(plan.n)
            loop(first, last, 1, lambda row: _quantise_row(plan, sources, row, elements, scales))
            pack_panel(plan, elements, [scales], panels, nans)

    made = plan.matmul.without_quantiser().arguments
    between = [
        ([size or 0 for size in made[role].shape], Type(made[role].dtype.storage)) for role in (Role.B, Role.B_SCALE)
    ]
    return dispatch(symbol, [plan.panels], [], list(given.values()), [([plan.packed_bytes], I8), *between], body)[0]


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

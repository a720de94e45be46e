"""A B that is quantised on each call. Each workgroup quantises a panel, and packs it while it is in the cache."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.dispatch import Buffer, dispatch, scratch, workgroup
from scaledmm.ir.types import I8, I32, Type
from scaledmm.ir.values import Value, constant
from scaledmm.kernels.cpu.access import store_clipped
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
        sources, (packed, elements, scales) = dict(zip(given, buffers, strict=False)), buffers[len(given) :]
        first, nans = workgroup() * plan.panel, scratch(plan.panel, I32)
        with plan.isa.with_subnormals():
            last = (first + plan.panel).min(plan.n)
            loop(first, last, 1, lambda row: _quantise_row(plan, sources, row, elements, scales))
            pack_panel(plan, elements, [scales], packed, nans)

    made = plan.matmul.without_quantiser().arguments
    between = [
        ([size or 0 for size in made[role].shape], Type(made[role].dtype.storage)) for role in (Role.B, Role.B_SCALE)
    ]
    return dispatch(symbol, [plan.panels], [], list(given.values()), [([plan.packed_bytes], I8), *between], body)[0]


def _quantise_row(plan: CpuPlan, sources: Mapping[Role, Buffer], row: Value, elements: Buffer, scales: Buffer) -> None:
    """Under a tensor-wide rule, B_SCALE holds the largest magnitude, and every row stores the same scale."""
    b, k, reader = plan.matmul.b, plan.matmul.k, Reader(plan, Role.B)
    quantiser, scale, length = b.quantiser, b.scale, k // b.element.per_byte
    assert quantiser is not None and scale is not None
    block = scale.block_k or plan.k
    calibration = sources[Role.B_CALIBRATION].item(0) if quantiser.calibrated else None

    def store_grain(at: Value, factor: Value) -> None:
        codes = rules.element_code(
            quantiser, reader.values(sources[Role.B], row, at), vectors.splat(factor, plan.grain)
        )
        if b.element.per_byte == 2:
            low, high = (vectors.shuffle(codes, range(first, plan.grain, 2)) for first in (0, 1))
            codes = low | high << 4
        store_clipped(elements, row * length, at // b.element.per_byte, codes, length)

    def quantise_block(start: Value) -> None:
        stop = (start + block).min(plan.k)
        if scale.block_rows:
            largest = reader.largest(sources[Role.B], row, start, stop)
        else:
            largest = sources[Role.B_SCALE].item(0) if reader.needs_largest_of_all else constant(0, I32)
        stored, factor = rules.block_scale(quantiser, largest, calibration)
        scales.store(scale.offset(row, start // block, plan.n, k), stored)
        loop(start, stop, plan.grain, lambda at: store_grain(at, factor))

    loop(0, plan.k, block, quantise_block)

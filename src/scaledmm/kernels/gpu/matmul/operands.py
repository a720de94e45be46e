"""Brings operands into the one form that GPU kernels read: padded rows of elements, and scales in the plan's layout.

A constant B gets that form at compile time. Anything else gets it on the device, and only if it has another.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.formats.dtypes import DType
from scaledmm.formats.layouts import PLAIN, Index, Layout, round_up
from scaledmm.formats.operands import Operand, Scale
from scaledmm.ir import tensors
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels.gpu.matmul import flow, fnuz
from scaledmm.kernels.gpu.matmul.plan import GpuPlan, ScalePlacement
from scaledmm.kernels.kernel import Packing
from scaledmm.ops.matmul import Matmul, Role

_ALIGNMENT = 256  # of the scales in a packed weight, so that a kernel can bind them where they lie
_GROUP = 512  # swizzled scales of 128 rows and 4 blocks


@dataclass(frozen=True)
class DeviceOperand:
    """One operand. Padding is zero."""

    operand: Operand
    elements: Value  # [rows, padded stored K]
    scales: Value | None  # [rows, blocks], with one block for a scale that spans K; [1, 1] for a whole tensor's
    # Swizzled scales are [groups, 512] instead, with any bits for the rows that pad them.


def storage(dtype: DType) -> Type:
    return Type(dtype.storage)


def result_sizes(matmul: Matmul, arguments: Mapping[Role, Value]) -> tuple[Size, Size]:
    """M and N. A packed B does not show its rows, but then N is static."""
    return tensors.dim(arguments[Role.A], 0), matmul.n or tensors.dim(arguments[Role.B], 0)


def is_single(scale: Scale) -> bool:
    return scale.block_rows is None and scale.block_k is None


def arrange(plan: GpuPlan, operand: Operand, elements: Value, scales: Value | None) -> DeviceOperand:
    """An operand as it was passed."""
    made = tensors.elementwise([elements], elements.type.element, fnuz.recoded) if plan.recodes(operand) else elements
    made = _padded(made, operand.element.stored_size(plan.padded_k))
    return DeviceOperand(as_taken(plan, operand), made, arrange_scales(plan, operand, scales, tensors.dim(elements, 0)))


def as_taken(plan: GpuPlan, operand: Operand) -> Operand:
    return replace(operand, element=fnuz.TWINS[operand.element]) if plan.recodes(operand) else operand


def _padded(source: Value, columns: int) -> Value:
    rows, have = tensors.sizes(source)
    if have == columns:
        return source

    def element(row: Value, column: Value) -> Value:
        return select(column < have, tensors.extract(source, row, flow.clamped(column, have)), 0)

    return flow.gather([rows, columns], source.type.element, element)


def arrange_scales(plan: GpuPlan, operand: Operand, scales: Value | None, rows: Size) -> Value | None:
    if scales is None or operand.scale is None:
        return None
    if _is_ready(plan, operand):
        return tensors.reshape(scales, stored_shape(plan.scale_layout, *_scale_grid(plan, operand, rows)))
    return _gather_scales(plan, operand.scale, scales, *_scale_grid(plan, operand, rows))


def stored_shape(layout: Layout, rows: Size, blocks: int) -> list[Size]:
    """Of a matrix of scales."""
    return [rows, blocks] if layout == PLAIN else [layout.size(rows, blocks) // _GROUP, _GROUP]


def arrange_b(plan: GpuPlan, arguments: Mapping[Role, Value]) -> DeviceOperand:
    """As `arrange`, unless B was packed at compile time."""
    operand = plan.matmul.b
    if not _needs_packing(plan):
        return arrange(plan, operand, arguments[Role.B], arguments.get(Role.B_SCALE))
    parts = [
        flow.view(tensors.part(arguments[Role.B], [piece.start], [piece.nbytes]), piece.shape, storage(piece.dtype))
        for piece in _pieces(plan)
    ]
    return DeviceOperand(as_taken(plan, operand), parts[0], parts[1] if operand.scale else None)


def _scale_grid(plan: GpuPlan, operand: Operand, rows: Size) -> tuple[Size, int]:
    if operand.scale and is_single(operand.scale):
        return 1, 1
    return rows, 1 if plan.scaling(operand) is ScalePlacement.RESULT else plan.padded_k // (plan.block or 1)


def _is_ready(plan: GpuPlan, operand: Operand) -> bool:
    scale = operand.scale
    if scale is None or is_single(scale):
        return True
    columns = scale.grid(1, plan.matmul.k)[1]
    return scale.layout == plan.scale_layout and scale.block_rows == 1 and columns == _scale_grid(plan, operand, 1)[1]


def _gather_scales(plan: GpuPlan, scale: Scale, stored: Value, rows: Size, blocks: int) -> Value:
    k, block = plan.matmul.k, plan.block or 1

    def element(row: Value, column: Value) -> Value:
        own_block = flow.clamped(column * block, k) // (scale.block_k or k)
        found = tensors.extract(stored, scale.offset(row, own_block, as_value(rows), k))
        return select(column * block < k, found, 0)

    def swizzled(group: Value, at: Value) -> Value:
        row = group // (blocks // 4) * 128 + at % 16 // 4 * 32 + at // 16
        return element(flow.clamped(row, rows), group % (blocks // 4) * 4 + at % 4)

    shape = stored_shape(plan.scale_layout, rows, blocks)
    return flow.gather(shape, stored.type.element, element if plan.scale_layout == PLAIN else swizzled)


@dataclass(frozen=True)
class _Piece:
    """The elements or the scales, in a packed weight."""

    dtype: DType
    grid: tuple[int, int]  # its rows and columns
    start: int = 0
    layout: Layout = PLAIN

    @property
    def shape(self) -> list[Size]:
        return stored_shape(self.layout, *self.grid)

    @property
    def nbytes(self) -> int:
        return int(self.layout.size(*self.grid)) * np.dtype(self.dtype.numpy).itemsize

    def index(self, row: Index, column: Index) -> Index:
        return self.layout.offset(row, column, *self.grid)

    def offset(self, row: Value, column: Value) -> Value:
        """In bytes."""
        return as_value(self.index(row, column)) * np.dtype(self.dtype.numpy).itemsize + self.start


def _pieces(plan: GpuPlan) -> list[_Piece]:
    assert plan.matmul.n is not None
    operand, count = plan.matmul.b, plan.matmul.n
    pieces = [_Piece(operand.element, (count, operand.element.stored_size(plan.padded_k)))]
    if operand.scale:
        grid = 1 if is_single(operand.scale) else count, _scale_grid(plan, operand, count)[1]
        pieces.append(_Piece(operand.scale.dtype, grid, round_up(pieces[0].nbytes, _ALIGNMENT), plan.scale_layout))
    return pieces


def _needs_packing(plan: GpuPlan) -> bool:
    matmul = plan.matmul
    if not matmul.b.constant or matmul.n is None:
        return False
    return plan.padded_k != matmul.k or not _is_ready(plan, matmul.b) or plan.recodes(matmul.b)


def packing(plan: GpuPlan) -> Packing | None:
    """None if B is not constant, or already has the form."""
    if not _needs_packing(plan):
        return None
    pieces, scale, k, block = _pieces(plan), plan.matmul.b.scale, plan.matmul.k, plan.block or plan.matmul.k
    recodes = plan.recodes(plan.matmul.b)

    def pack(elements: Array, scales: Array | None) -> Array:
        packed = np.zeros(pieces[-1].start + pieces[-1].nbytes, np.uint8)
        rows = packed[: pieces[0].nbytes].view(elements.dtype).reshape(pieces[0].grid)
        rows[:, : elements.shape[1]] = fnuz.recoded_array(elements) if recodes else elements
        if scale and scales is not None:
            row, first_k = np.arange(pieces[1].grid[0])[:, None], np.arange(0, k, block if scale.block_k else k)
            given = scales[scale.offset(row, first_k // (scale.block_k or k), len(elements), k)]
            packed[pieces[1].start :].view(scales.dtype)[pieces[1].index(row, np.arange(len(first_k)))] = given
        return packed

    name = "gpu." + ".".join("x".join(map(str, piece.grid)) for piece in pieces)
    name += f".{plan.scale_layout}" * (plan.scale_layout != PLAIN) + ".fnuz" * recodes
    scale_at = pieces[1].offset if scale and scale.block_k in (None, plan.block) else None
    element_at = None if recodes else pieces[0].offset  # a lookup would lose the sign of a zero
    return Packing(name, pieces[-1].start + pieces[-1].nbytes, pack, element_at, scale_at)

"""The TOSA operations of a matmul. No tensor among them is larger than an operand or the result."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.formats.operands import Operand
from scaledmm.formats.recipes import MX_SCALE
from scaledmm.ir import tosa
from scaledmm.ir.values import Value
from scaledmm.kernels.tosa import interface
from scaledmm.kernels.tosa.interface import is_mx, needs_block_cast, scales_along_k
from scaledmm.ops.matmul import SIDES, Matmul, Role


@dataclass(frozen=True)
class _Side:
    operand: Operand
    elements: Value
    scales: Value | None
    global_scale: Value | None


def build(matmul: Matmul, given: Mapping[Role, Value], successor: bool = False) -> Value:
    """The result of an expressible matmul on its `interface.parameters`. `successor` uses `tosa.matmul_t`."""
    a, b = (
        _Side(operand, given[elements], given.get(scales), given.get(outer))
        for operand, (elements, scales, outer) in zip((matmul.a, matmul.b), SIDES, strict=True)
    )
    if _may_be_huge(a.operand) and not _outer_factors(a) and (factors := _outer_factors(b)):
        # B is scaled first, as in eager, since the sum of unscaled products could overflow.
        x, y = _dequantised(a), tosa.mul(_dequantised(b), functools.reduce(tosa.mul, factors))
        total = tosa.matmul(x, y if successor else tosa.transposed(y), b_is_transposed=successor)
    else:
        total = _successor_product(a, b) if successor else _product(a, b)
        if factors := _outer_factors(a) + [tosa.reshape(x, [1, 1, tosa.size(x, 1)]) for x in _outer_factors(b)]:
            # The factors meet first, so that a huge one on one side and a tiny one on the other cancel.
            total = tosa.mul(total, functools.reduce(tosa.mul, factors))
    if Role.BIAS in given:
        total = tosa.add(total, tosa.cast(given[Role.BIAS], dtypes.F32))
    return rounded(total, matmul.result)


def rounded(value: Value, dtype: DType) -> Value:
    """PyTorch's cast of a float32. Its E4M3 saturates, where TOSA's overflows to NaN."""
    return tosa.cast(tosa.clamp(value, dtype.largest) if dtype.saturates else value, dtype)


def _product(a: _Side, b: _Side) -> Value:
    if interface.is_one_op(a.operand, b.operand):
        return tosa.matmul_t_block_scaled(a.elements, _mx_scales(a), b.elements, _mx_scales(b))
    return tosa.matmul(_dequantised(a), tosa.transposed(_dequantised(b)), b_is_transposed=False)


def _successor_product(a: _Side, b: _Side) -> Value:
    both_mx = all(is_mx(side.operand) for side in (a, b))
    both_fp8 = all(side.operand.element in tosa.ORDINARY_FP8 and not scales_along_k(side.operand) for side in (a, b))
    x, y = (side.elements if both_mx or both_fp8 else _dequantised(side) for side in (a, b))
    return tosa.matmul(x, y, b_is_transposed=True)


def _mx_scales(side: _Side) -> Value:
    return side.scales if side.scales is not None and is_mx(side.operand) else tosa.unit_scales(side.elements)


def _dequantised(side: _Side) -> Value:
    """The operand in float32, times those of its scales that vary along K."""
    if needs_block_cast(side.operand) and not tosa.block_element(side.elements.type):
        values = tosa.cast_from_block_scaled(side.elements, _mx_scales(side))
    else:
        values = tosa.cast(side.elements, dtypes.F32)
    if side.scales is None or is_mx(side.operand) or not scales_along_k(side.operand):
        return values
    rows, k, blocks = tosa.size(values, 1), values.type.shape[2], side.scales.type.shape[2]
    assert k is not None and blocks is not None
    if side.operand.scale == MX_SCALE:  # on high-precision elements: only a block-scaled cast can read E8M0
        return tosa.mul(values, tosa.cast_from_block_scaled(tosa.full([1, rows, k], 1, dtypes.E4M3), side.scales))
    scales = tosa.reshape(tosa.cast(side.scales, dtypes.F32), [rows, blocks, 1])
    return tosa.reshape(tosa.mul(tosa.reshape(values, [rows, blocks, k // blocks]), scales), [1, rows, k])


def _outer_factors(side: _Side) -> list[Value]:
    """The scales that are the same along K, shaped to multiply the operand."""
    factors = [] if side.global_scale is None else [side.global_scale]
    if side.scales is not None and not scales_along_k(side.operand):
        factors.append(tosa.cast(side.scales, dtypes.F32))
    return factors


def _may_be_huge(operand: Operand) -> bool:
    return (operand.scale.dtype if operand.scale else operand.element) in (dtypes.F32, dtypes.BF16)

"""What a matmul's TOSA function takes: the nearest description that TOSA can express, and its argument types."""

from __future__ import annotations

import math
from dataclasses import replace

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.formats.layouts import round_up
from scaledmm.formats.operands import Operand, Scale
from scaledmm.formats.recipes import MX_SCALE
from scaledmm.ir import tosa
from scaledmm.ir.types import Type, tensor
from scaledmm.ops.matmul import QUANTISED_SIDES, SIDES, Matmul, Role


def expressible(matmul: Matmul) -> Matmul:
    """The same matmul with whole blocks along K, plain scales for each row, and float32 for what TOSA lacks."""
    a, b = _expressible(matmul.a), _expressible(matmul.b)
    blocks = [operand.scale.block_k for operand in (a, b) if operand.scale and operand.scale.block_k]
    if is_one_op(a, b) or any(map(needs_block_cast, (a, b))):
        blocks.append(tosa.BLOCK)
    return replace(matmul, a=a, b=b, k=round_up(matmul.k, math.lcm(*blocks)), result=_legal(matmul.result))


def _expressible(operand: Operand) -> Operand:
    scale = operand.scale
    if scale is not None:
        scale = Scale(scale.dtype, 1 if scale.block_rows or scale.block_k else None, scale.block_k)
        if scale != MX_SCALE:
            scale = replace(scale, dtype=_legal(scale.dtype))
    return Operand(_legal(operand.element), scale, operand.global_scale, operand.constant)


def _legal(dtype: DType) -> DType:
    return dtypes.F32 if dtype.low_precision and dtype.in_tosa not in tosa.MX_ELEMENTS else dtype.in_tosa


def is_mx(operand: Operand) -> bool:
    return operand.element in tosa.MX_ELEMENTS and operand.scale == MX_SCALE


def scales_along_k(operand: Operand) -> bool:
    return operand.scale is not None and operand.scale.block_k is not None


def needs_block_cast(operand: Operand) -> bool:
    """Whether only the block-scaled operations can read this operand's elements."""
    return is_mx(operand) or (operand.element in tosa.MX_ELEMENTS and operand.element not in tosa.ORDINARY_FP8)


def is_one_op(a: Operand, b: Operand) -> bool:
    """Whether `tosa.matmul_t_block_scaled` can take both operands as they are."""
    fit = all(is_mx(operand) or not scales_along_k(operand) for operand in (a, b))
    return fit and a.element == b.element and a.element in tosa.MX_ELEMENTS


def parameters(described: Matmul, successor: bool = False) -> dict[Role, Type]:
    """The arguments of a matmul's function. With `successor`, MX scales are part of their operand."""
    matmul, found = expressible(described), {}
    for rows, (elements, scales, outer), (*_, calibration) in zip(
        (matmul.m, matmul.n), SIDES, QUANTISED_SIDES, strict=True
    ):
        operand, quantiser = matmul.operand(elements), described.operand(elements).quantiser
        carries_scales = successor and needs_block_cast(operand) and not quantiser
        dtype = quantiser.source if quantiser else operand.element
        found[elements] = tensor((1, rows, matmul.k), (tosa.block_scaled if carries_scales else tosa.element)(dtype))
        if quantiser:
            found |= {calibration: tensor((1, 1, 1), dtypes.F32)} if quantiser.calibrated else {}
        elif operand.scale and not (carries_scales and is_mx(operand)):
            shape = (1, rows if operand.scale.block_rows else 1, operand.scale.grid(1, matmul.k)[1])
            found[scales] = tensor(shape, tosa.element(operand.scale.dtype))
        if operand.global_scale:
            found[outer] = tensor((1, 1, 1), dtypes.F32)
    if matmul.bias:
        found[Role.BIAS] = tensor((1, 1, matmul.n), matmul.bias)
    return found

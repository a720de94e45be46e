"""Reads the arguments of either aten op into a Product, or says what is wrong with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from scaledmm.errors import InvalidProgramError, UnsupportedProgramError
from scaledmm.reference import floats, scales
from scaledmm.reference.floats import FP4, FP8
from scaledmm.reference.product import Factor, Product
from scaledmm.reference.scales import ScaledOperand
from scaledmm.reference.swizzles import SWIZZLES


@dataclass(frozen=True)
class _Pair:
    name: str
    read_a: Callable[[ScaledOperand], Factor]
    read_b: Callable[[ScaledOperand], Factor]
    elements: tuple[torch.dtype, ...] = FP8
    swizzles: tuple[int, ...] = ()  # the layouts that a call may name; none where the shape says it all


_NV = _Pair("BlockWise1x16", scales.per_1x16, scales.per_1x16, (FP4,), (0, 1, 4))
_PACKED = _Pair("BlockWise1x128", scales.per_packed_1x128, scales.per_packed_1x128, FP8, (3,))
_PAIRS: dict[tuple[tuple[int, ...], tuple[int, ...]], _Pair] = {
    ((0,), (0,)): _Pair("TensorWise", scales.per_tensor, scales.per_tensor),
    ((1,), (1,)): _Pair("RowWise", scales.per_row, scales.per_column),
    ((2,), (2,)): _NV,
    ((2, 0), (2, 0)): replace(_NV, name="[BlockWise1x16, TensorWise]"),
    ((3,), (3,)): _Pair("BlockWise1x32", scales.per_1x32, scales.per_1x32, (*FP8, FP4), (0, 1, 2, 3, 4)),
    ((4,), (4,)): _Pair("BlockWise1x128", scales.per_1x128, scales.per_1x128),
    ((4,), (5,)): _Pair("BlockWise1x128 by BlockWise128x128", scales.per_1x128, scales.per_128x128),
    ((5,), (4,)): _Pair("BlockWise128x128 by BlockWise1x128", scales.per_128x128, scales.per_1x128),
}


def read_v2(
    a: Tensor,
    b: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Product:
    """Takes the arguments of `aten._scaled_mm_v2`."""
    _check_operands(a, b, contraction_dim)
    pair = _pair(recipe_a, recipe_b, [*swizzle_a, *swizzle_b])
    for name, given in (("scale_a", scale_a), ("scale_b", scale_b)):
        if len(given) != len(recipe_a) or not all(isinstance(scale, Tensor) for scale in given):
            raise InvalidProgramError(f"{name} must hold one tensor for each entry of its recipe, {len(recipe_a)} here")
    swizzle = _swizzle(pair, len(recipe_a), swizzle_a, swizzle_b)
    k = a.shape[1] * (2 if a.dtype == b.dtype == FP4 else 1)
    left = _factor(pair.read_a, ScaledOperand("scale_a", a, scale_a[0], k, swizzle), scale_a[1:])
    right = _factor(pair.read_b, ScaledOperand("scale_b", b.T, scale_b[0], k, swizzle), scale_b[1:])
    _check_bias(bias, b.shape[1])
    if not (a.dtype in pair.elements and b.dtype in pair.elements and (a.dtype == FP4) == (b.dtype == FP4)):
        raise UnsupportedProgramError(f"no kernel multiplies {a.dtype} by {b.dtype} under {pair.name}")
    # With K = 0 this op returns zeros and ignores the bias.
    return Product(left, right, bias if k else None, _result_dtype(out_dtype or a.dtype))


def read_v1(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    v1_scales: str | None,
) -> Product:
    """Takes the arguments of `aten._scaled_mm`, and the layout of its block scales in case they fit both."""
    _check_operands(a, b, ())
    recipe_a, scale_a, recipe_b, scale_b = _as_v2(a, b, scale_a, scale_b)
    swizzle = [0 if scale_a.dtype == torch.float32 else _v1_swizzle(a, b, scale_a, scale_b, v1_scales)]
    product = read_v2(a, b, [scale_a], [recipe_a], swizzle, [scale_b], [recipe_b], swizzle, bias, out_dtype)
    if scale_result is not None:
        ScaledOperand("scale_result", a, scale_result).counted(torch.float32, 1)
        if product.dtype in FP8:
            raise UnsupportedProgramError(
                "PyTorch's kernels disagree on scale_result; scale a high-precision result yourself"
            )
    return replace(product, bias=bias)


def scaled_addmm(addend: Tensor, *call: Any, beta: float = 1, alpha: float = 1, use_fast_accum: bool = False) -> Tensor:
    """Takes the arguments of `aten._scaled_addmm`: after the first, eight of `_scaled_mm_v2`, and `contraction_dim`."""
    arguments: list[Any] = [*call[:8], None, torch.float32, *call[8:]]
    product = read_v2(*arguments).result()
    if addend.shape != product.shape or addend.dtype not in floats.HIGH_PRECISION:
        raise InvalidProgramError(f"the input must be {list(product.shape)} in float32, bfloat16 or float16")
    return (alpha * product.double() + (beta * addend.double() if beta else 0)).to(addend.dtype)


def _v1_swizzle(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, v1_scales: str | None) -> int:
    k = a.shape[1] * (2 if a.dtype == b.dtype == floats.FP4 else 1)
    blocks = math.ceil(k / (32 if scale_a.dtype == floats.E8M0 else 16))
    sides = (scale_a, a.shape[0]), (scale_b, b.shape[1])
    plain = all(scale.shape in ((rows, blocks), (rows * blocks,)) for scale, rows in sides)
    swizzled = all(scale.numel() == math.prod(SWIZZLES[1].padded(rows, blocks)) for scale, rows in sides)
    if plain != swizzled:
        return int(swizzled)
    if plain and v1_scales is None and a.numel() and b.numel():
        raise UnsupportedProgramError(
            "torch._scaled_mm cannot name the layout of its block scales, and these fit both; "
            "use emulate(v1_scales='swizzled') for CUDA's, or 'unswizzled' for row-major ones"
        )
    return int(v1_scales != "unswizzled")


def _as_v2(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> tuple[int, Tensor, int, Tensor]:
    """The first recipe that v1's scales fit, with the scales as v2 stores them."""
    (m, k), n = a.shape, b.shape[1]
    blocks, shapes = math.ceil(k / 128), (scale_a.shape, scale_b.shape)
    if scale_a.dtype != torch.float32:
        recipe = 3 if scale_a.dtype == floats.E8M0 else 2
        return recipe, scale_a, recipe, scale_b
    if scale_a.numel() == scale_b.numel() == 1:
        return 0, scale_a, 0, scale_b
    if shapes == ((m, 1), (1, n)):
        return 1, scale_a, 1, scale_b
    padding = (0, 0, 0, -blocks % 4)
    if shapes == ((math.ceil(m / 128), blocks), (blocks, n)):
        return 5, torch.nn.functional.pad(scale_a.T, padding), 4, scale_b.T
    if shapes == ((m, blocks), (blocks, math.ceil(n / 128))):
        return 4, scale_a, 5, torch.nn.functional.pad(scale_b, padding)
    if shapes == ((m, blocks), (blocks, n)):
        return 4, scale_a, 4, scale_b.T
    raise InvalidProgramError(
        f"float32 scales of shapes {list(shapes[0])} and {list(shapes[1])} fit no recipe at M, N, K = {m}, {n}, {k}; "
        f"row-wise scales would be [{m}, 1] and [1, {n}]"
    )


def _check_operands(a: Tensor, b: Tensor, contraction_dim: Sequence[int]) -> None:
    for name, operand in (("mat_a", a), ("mat_b", b)):
        if not isinstance(operand, Tensor) or operand.dim() != 2:
            raise InvalidProgramError(f"{name} must be a tensor of rank 2")
        if operand.dtype not in (*FP8, FP4):
            raise InvalidProgramError(f"{name} is {operand.dtype}; it must be FP8 or FP4")
    axes = tuple(contraction_dim) or (1, 0)
    if len(axes) != 2 or not all(-2 <= axis <= 1 for axis in axes):
        raise InvalidProgramError(f"contraction_dim is {list(axes)}; it must be empty or two values in -2..1")
    if a.shape[axes[0]] != b.shape[axes[1]]:
        raise InvalidProgramError(f"mat_a {list(a.shape)} and mat_b {list(b.shape)} differ in their contracted size")
    if (axes[0] % 2, axes[1] % 2) != (1, 0):
        raise UnsupportedProgramError(f"no kernel honours contraction_dim {list(axes)}; transpose the operands instead")


def _pair(recipe_a: Sequence[int], recipe_b: Sequence[int], swizzles: list[int]) -> _Pair:
    if [*recipe_a, *recipe_b] == [4, 4] and swizzles == [3, 3]:
        return _PACKED
    pair = _PAIRS.get((tuple(recipe_a), tuple(recipe_b)))
    if pair is None:
        known = "; ".join(pair.name for pair in _PAIRS.values())
        raise InvalidProgramError(f"recipes {list(recipe_a)} and {list(recipe_b)} are no pair; the pairs are {known}")
    return pair


def _swizzle(pair: _Pair, levels: int, swizzle_a: Sequence[int], swizzle_b: Sequence[int]) -> int:
    if not pair.swizzles:
        if any(swizzle_a) or any(swizzle_b):
            raise UnsupportedProgramError(f"{pair.name} scales have no swizzled layout; pass NO_SWIZZLE")
        return 0
    if not {len(swizzle_a), len(swizzle_b)} <= {0, levels}:
        raise InvalidProgramError(f"each swizzle list must be empty or as long as its recipe list, {levels} here")
    first, second = (swizzle[0] if swizzle else 0 for swizzle in (swizzle_a, swizzle_b))
    if first != second or first not in pair.swizzles:
        raise InvalidProgramError(
            f"the swizzles are {first} and {second}; {pair.name} takes the same one of {pair.swizzles} on both sides"
        )
    if first not in SWIZZLES:
        raise UnsupportedProgramError(f"the layout of swizzle {first} is not known; pass unswizzled scales")
    return first


def _factor(read: Callable[[ScaledOperand], Factor], side: ScaledOperand, second_level: Sequence[Tensor]) -> Factor:
    return scales.with_second_level(read(side), side, *second_level) if second_level else read(side)


def _check_bias(bias: Tensor | None, n: int) -> None:
    if bias is None:
        return
    if not isinstance(bias, Tensor) or bias.numel() != n:
        raise InvalidProgramError(f"the bias must be a tensor of N = {n} elements")
    if tuple(bias.shape) not in ((n,), (1, n)) or bias.dtype not in floats.HIGH_PRECISION:
        raise UnsupportedProgramError(
            f"the bias is {bias.dtype} {list(bias.shape)}; give it as [{n}] in float32, bfloat16 or float16"
        )


def _result_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in (*floats.HIGH_PRECISION, *FP8):
        raise UnsupportedProgramError(f"no kernel gives a {dtype} result; ask for float32, bfloat16, float16 or FP8")
    return dtype

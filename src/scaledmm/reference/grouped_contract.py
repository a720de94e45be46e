"""Reads the arguments of PyTorch's grouped matmuls as one plain call for each group, or says what is wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scaledmm.errors import InputError, InvalidProgramError, UnsupportedProgramError
from scaledmm.reference import contract, floats
from scaledmm.reference.groups import GroupedProduct, Place, spans
from scaledmm.reference.linears import read_linear
from scaledmm.reference.product import Product
from scaledmm.reference.swizzles import SWIZZLES

_BLOCKS = {(1,): None, (3,): 32, (2, 0): 16}  # by the recipe list: RowWise, MX, and NVFP4 with global scales
_SWIZZLE = 1
_ALL = slice(None)


@dataclass(frozen=True)
class _Group:
    a: Tensor  # [rows, stored K]
    b: Tensor  # likewise
    place: Place


def read_unscaled(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> GroupedProduct:
    """Takes the arguments of `aten._grouped_mm`."""
    _check(a, b, offs, bias, out_dtype, a.dtype)
    groups = _groups(a, b, offs, None)
    return _product(a, b, groups, a.dtype, lambda index: read_linear(groups[index].a, groups[index].b))


def read_v1(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> GroupedProduct:
    """Takes the arguments of `aten._scaled_grouped_mm`."""
    if scale_result is not None:
        raise InvalidProgramError("a grouped matmul takes no scale_result; scale the result")
    recipe, swizzle = ([3], [_SWIZZLE]) if scale_a.dtype == floats.E8M0 else ([1], [])
    return read_v2(a, b, [scale_a], recipe, swizzle, [scale_b], recipe, swizzle, offs, bias, out_dtype)


def read_v2(
    a: Tensor,
    b: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> GroupedProduct:
    """Takes the arguments of `aten._scaled_grouped_mm_v2`."""
    _check(a, b, offs, bias, out_dtype, torch.bfloat16)
    if tuple(recipe_a) != tuple(recipe_b) or tuple(recipe_a) not in _BLOCKS:
        known = "RowWise, BlockWise1x32, or [BlockWise1x16, TensorWise]"
        raise InvalidProgramError(f"the recipes are {list(recipe_a)} and {list(recipe_b)}; both must be {known}")
    block = _BLOCKS[tuple(recipe_a)]
    if block and a.dim() == 3:
        raise InvalidProgramError("block scales need a mat_a of rank 2; this form takes only RowWise scales")
    swizzle = _SWIZZLE if block else 0
    if any((*given, 0)[0] != swizzle for given in (swizzle_a, swizzle_b)):
        raise UnsupportedProgramError("a grouped matmul reads block scales as SWIZZLE_32_4_4, and others as NO_SWIZZLE")
    if tuple(contraction_dim) not in [(), *((i, j) for i in (-1, a.dim() - 1) for j in (-2, b.dim() - 2))]:
        raise UnsupportedProgramError(f"no kernel honours contraction_dim {list(contraction_dim)}; transpose instead")
    groups, stacked = _groups(a, b, offs, block), a.dim() == 3 or b.dim() == 3
    of_a = _scales("scale_a", scale_a, len(recipe_a), a, [group.a for group in groups], block, stacked)
    of_b = _scales("scale_b", scale_b, len(recipe_b), b.mT, [group.b for group in groups], block, stacked)
    swizzles = [swizzle, 0][: len(recipe_a)]

    def read(index: int) -> Product:
        own_b = of_b[index] if block else [of_b[index][0].T]
        sides = of_a[index], recipe_a, swizzles, own_b, recipe_b, swizzles
        return contract.read_v2(groups[index].a, groups[index].b.T, *sides, None, torch.bfloat16)

    if groups:
        read(0)  # checks the types, even if no group has anything to compute
    return _product(a, b, groups, torch.bfloat16, read)


def _check(
    a: Tensor, b: Tensor, offs: Tensor | None, bias: Tensor | None, out_dtype: torch.dtype | None, result: torch.dtype
) -> None:
    if not all(isinstance(operand, Tensor) and operand.dim() in (2, 3) for operand in (a, b)):
        raise InvalidProgramError("mat_a and mat_b must be tensors of rank 2 or 3")
    if a.shape[-1] != b.shape[-2]:
        raise InvalidProgramError(f"mat_a {list(a.shape)} and mat_b {list(b.shape)} differ in their contracted size")
    if (offs is None) != (a.dim() == b.dim() == 3):
        raise InvalidProgramError("offs must be None if both operands have rank 3, and only then")
    if offs is not None and not (isinstance(offs, Tensor) and offs.dim() == 1 and offs.dtype == torch.int32):
        raise InvalidProgramError("offs must be a vector of int32")
    if len(counts := {len(x) for x in (a, b, offs) if x is not None and x.dim() != 2}) > 1:
        raise InvalidProgramError(f"the operands and offs must have one number of groups, but have {sorted(counts)}")
    if bias is not None:
        raise InvalidProgramError("a grouped matmul takes no bias; add it to the result")
    if out_dtype not in (None, result):
        raise InvalidProgramError(f"the output type is {out_dtype}; it must be {result}")


def _groups(a: Tensor, b: Tensor, offs: Tensor | None, block: int | None) -> list[_Group]:
    b = b.mT
    if offs is None:
        return [_Group(a[index], b[index], (index,)) for index in range(len(a))]
    if b.dim() == 3:
        return [_Group(a[span], b[index], (span,)) for index, span in enumerate(spans(offs, len(a), "M"))]
    if a.dim() == 3:
        return [_Group(a[index], b[span], (_ALL, span)) for index, span in enumerate(spans(offs, len(b), "N"))]
    per_byte = _per_byte(a)
    parts = spans(offs, k := a.shape[1] * per_byte, "K")
    if block and any(span.stop % block and span.stop != k for span in parts):
        raise InputError(f"the offsets are {offs.tolist()}; along K they must be multiples of the block, {block}")
    parts = [slice(span.start // per_byte, span.stop // per_byte) for span in parts]
    return [_Group(a[:, span], b[:, span], (index,)) for index, span in enumerate(parts)]


def _scales(
    name: str,
    given: Sequence[Tensor],
    levels: int,
    whole: Tensor,
    parts: list[Tensor],
    block: int | None,
    stacked: bool,
) -> list[list[Tensor]]:
    """Each group's scales. `whole` is the operand with K last, and `stacked` whether either operand has rank 3."""
    if len(given) != levels or not all(isinstance(scale, Tensor) for scale in given):
        raise InvalidProgramError(f"{name} must hold one tensor for each entry of its recipe, {levels} here")
    (first, *second), rows = given, whole.shape[-2]

    def count(part: Tensor) -> int:
        if block is None:
            return len(part)
        return math.prod(SWIZZLES[_SWIZZLE].padded(len(part), math.ceil(part.shape[1] * _per_byte(part) / block)))

    counts = list(map(count, parts))
    if block is None or whole.dim() == 3:
        shape = [len(parts), *counts[:1]] if whole.dim() == 3 else [rows if stacked else len(parts) * rows]
        if parts and list(first.shape) != shape:
            raise InvalidProgramError(f"{name} has shape {list(first.shape)}; it must be {shape}")
    elif first.dim() != 2 or len(first) < rows:
        raise InvalidProgramError(f"{name} has shape {list(first.shape)}; it must be a matrix of {rows} rows or more")
    elif first.numel() < sum(counts):
        raise InputError(f"{name} is too short for these offs: it has {first.numel()} scales of {sum(counts)}")
    if any(scale.shape != (len(parts),) for scale in second):
        raise InvalidProgramError(f"{name}[1] must be [{len(parts)}], a global scale for each group")
    own = first.reshape(-1)[: sum(counts)].split(counts) if parts else ()
    return [[scales[:, None], *(scale[index] for scale in second)] for index, scales in enumerate(own)]


def _per_byte(operand: Tensor) -> int:
    return 2 if operand.dtype == floats.FP4 else 1


def _product(
    a: Tensor, b: Tensor, groups: list[_Group], dtype: torch.dtype, read: Callable[[int], Product]
) -> GroupedProduct:
    def parts() -> Iterator[tuple[Place, Product]]:
        return ((group.place, read(index)) for index, group in enumerate(groups) if group.a.numel() and group.b.numel())

    sizes = {"groups": len(groups), "m": a.shape[-2], "n": b.shape[-1], "k": a.shape[-1] * _per_byte(a)}
    shape = (*[len(groups)] * (a.dim() == b.dim()), sizes["m"], sizes["n"])
    return GroupedProduct(shape, dtype, sizes, parts)


READERS: dict[object, Callable[..., GroupedProduct]] = {
    torch.ops.aten._scaled_grouped_mm.default: read_v1,
    torch.ops.aten._scaled_grouped_mm_v2.default: read_v2,
    torch.ops.aten._grouped_mm.default: read_unscaled,
}


def _into(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    result = read_v2(*args, **kwargs).result()
    if out.dtype != result.dtype:
        raise InvalidProgramError(f"out is {out.dtype}; it must be {result.dtype}")
    return out.resize_(result.shape).copy_(result)


# The CPU kernels that PyTorch lacks. By name, as the GPU check imports this under an older PyTorch that has no `out`.
KERNELS: dict[str, Callable[..., Tensor]] = {
    "_scaled_grouped_mm": lambda *args, **kwargs: read_v1(*args, **kwargs).result(),
    "_scaled_grouped_mm_v2": lambda *args, **kwargs: read_v2(*args, **kwargs).result(),
    "_scaled_grouped_mm_v2.out": _into,
}

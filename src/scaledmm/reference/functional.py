"""The reference under the signatures of `F.scaled_mm` and `F.scaled_grouped_mm`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from scaledmm.errors import InvalidProgramError
from scaledmm.reference import grouped_contract
from scaledmm.reference.contract import read_v2


def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor],
    scale_recipe_a: ScalingType | list[ScalingType],
    scale_b: Tensor | list[Tensor],
    scale_recipe_b: ScalingType | list[ScalingType],
    swizzle_a: SwizzleType | list[SwizzleType] | None = None,
    swizzle_b: SwizzleType | list[SwizzleType] | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """What `F.scaled_mm` means, for every recipe and scale layout: summed in float64, and rounded once.

    Recipes and swizzles may also be given by number. Raises InvalidProgramError for a call that breaks the
    operator's contract, and UnsupportedProgramError for one to which no PyTorch kernel gives a meaning.
    """
    sides = *_side("a", scale_a, scale_recipe_a, swizzle_a), *_side("b", scale_b, scale_recipe_b, swizzle_b)
    return read_v2(mat_a, mat_b, *sides, bias, output_dtype, contraction_dim, use_fast_accum).result()


def scaled_grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor],
    scale_recipe_a: ScalingType | list[ScalingType],
    scale_b: Tensor | list[Tensor],
    scale_recipe_b: ScalingType | list[ScalingType],
    swizzle_a: SwizzleType | list[SwizzleType] | None = None,
    swizzle_b: SwizzleType | list[SwizzleType] | None = None,
    bias: Tensor | None = None,
    offs: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """What `F.scaled_grouped_mm` means: `scaled_mm` for each group, and zeros past the last offset.

    Raises as `scaled_mm` does, and InputError for offsets that fall, pass the end or need more scales than there are.
    """
    sides = *_side("a", scale_a, scale_recipe_a, swizzle_a), *_side("b", scale_b, scale_recipe_b, swizzle_b)
    return grouped_contract.read_v2(mat_a, mat_b, *sides, offs, bias, output_dtype, contraction_dim).result()


def _side(name: str, scales: Any, recipe: Any, swizzle: Any) -> tuple[list[Tensor], list[int], list[int]]:
    recipe = _numbers(f"scale_recipe_{name}", recipe, ScalingType)
    return _listed(scales), recipe, _numbers(f"swizzle_{name}", swizzle, SwizzleType)


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, (list, tuple)) else [given]


def _numbers(name: str, given: Any, kind: type) -> list[int]:
    items = _listed(given)
    for item in items:
        if not isinstance(item, (kind, int)):
            raise InvalidProgramError(f"{name} holds a {type(item).__name__}; it must hold {kind.__name__} values")
    return [int(item) for item in items]

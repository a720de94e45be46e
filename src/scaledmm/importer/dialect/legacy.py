"""Rewrites `aten._scaled_mm` into `aten._scaled_mm_v2`, so that no later stage knows two ops."""

from __future__ import annotations

import numpy as np

from scaledmm.core.options import Options
from scaledmm.formats import recipes
from scaledmm.formats.layouts import K_FIRST, ceil_div, round_up
from scaledmm.importer.dialect import legacy_layouts
from scaledmm.importer.dialect.call_sites import (
    ARGUMENTS,
    CUDA_SWIZZLE,
    EXAMPLE_SHAPES,
    V1,
    V1_SWIZZLE,
    V2,
    CallOperand,
    Site,
    read_sites,
)
from scaledmm.importer.dialect.legacy_recipes import LegacyRecipe, has_fp4_operand, possible_recipes
from scaledmm.ir.bindings import mlir
from scaledmm.ir.constants import derived, transposed
from scaledmm.ir.program import Program, before, operands, replace
from scaledmm.ir.torch_ops import torch_int, torch_list
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.values import Value, attribute, emit


def upgrade_legacy_calls(program: Program, options: Options) -> None:
    """A call that the newer op cannot express stays, for the verifier to report.

    Either op remembers that the user wrote the older one: it words some faults otherwise, and keeps a bias at K = 0.
    """
    for operation, site in read_sites(program, V1):
        if not site.has_layout and (swizzle := _swizzle(site, options.v1_scales)) is not None:
            operation.attributes[V1_SWIZZLE] = attribute(swizzle)
    for operation, site in read_sites(program, V1):
        possible = possible_recipes(site)
        if site.has_layout and len(possible) == 1 and _can_upgrade(site, possible[0]):
            with before(operation):
                replace(operation, [_upgraded(program, operation, possible[0].applied(site), possible[0])])


def _swizzle(site: Site, v1_scales: str | None) -> int | None:
    """None if both layouts fit. If neither does, the verifier words the fault for CUDA's."""
    if legacy_layouts.swizzles_in_ir(site):
        return CUDA_SWIZZLE
    if v1_scales is not None:
        return CUDA_SWIZZLE if v1_scales == "swizzled" else 0
    fitting = legacy_layouts.fitting_swizzles(site)
    return None if len(fitting) > 1 else next(iter(fitting), CUDA_SWIZZLE)


def _can_upgrade(site: Site, recipe: LegacyRecipe) -> bool:
    if site.k is None and (not site.has_dynamic_k or recipes.BLOCK_128X128 in (recipe.a, recipe.b)):
        return False
    if any(scale.shape is None or scale.element is None or scale.mutable for scale in site.scales):
        return False
    if "scale_result" in site.not_literal or (has_fp4_operand(site) and not recipe.a.swizzles):
        return False
    return site.scale_result is None or _is_ignored(site)


def _is_ignored(site: Site) -> bool:
    """Whether `scale_result` is well formed and has no effect."""
    scale = site.scale_result
    assert scale is not None
    is_one_float = scale.element == "f32" and scale.shape is not None and set(scale.shape) <= {1}
    return is_one_float and site.out_element in ("f32", "bf16", "f16")


def _upgraded(program: Program, operation: mlir.Operation, site: Site, recipe: LegacyRecipe) -> Value:
    given = dict(zip(ARGUMENTS[V1], operands(operation), strict=True))
    for side, scaling in zip(site.sides, (recipe.a, recipe.b), strict=True):
        assert side.first_swizzle is not None
        given[f"scale_{side.name}"] = torch_list("vtensor", [_reoriented(program, side, scaling, site.k)])
        given[f"recipe_{side.name}"] = _int_list(scaling.number)
        given[f"swizzle_{side.name}"] = _int_list(side.first_swizzle)
    given["contraction_dim"] = _int_list()
    attributes: dict[str, object] = {V1_SWIZZLE: site.v1_swizzle}
    if site.examples is not None and recipe.a.swizzles:  # the other recipes were chosen by fitting the examples
        attributes[EXAMPLE_SHAPES] = site.examples
    return emit(V2, [given[name] for name in ARGUMENTS[V2]], operation.result.type, **attributes)


def _reoriented(program: Program, side: CallOperand, scaling: recipes.ScalingType, k: int | None) -> Value:
    """The older op lays scales out like their operand. The newer wants K second for 1x128, and first for 128x128."""
    assert side.scales is not None
    scale = side.scales[0].value
    if (scaling, side.name) in ((recipes.BLOCK_1X128, "b"), (recipes.BLOCK_128X128, "a")):
        scale = transposed(program, scale)
    if scaling is not recipes.BLOCK_128X128 or k is None:
        return scale
    blocks = ceil_div(k, scaling.scale.block_k or k)
    return _with_more_rows(program, scale, round_up(blocks, K_FIRST.column_multiple) - blocks)


def _with_more_rows(program: Program, matrix: Value, extra: int) -> Value:
    if extra == 0:
        return matrix
    type = TorchTensor.of(matrix.raw.type)
    assert type is not None and type.shape is not None
    rows, columns = type.shape
    if rows is not None and columns is not None:
        weight = derived(program, matrix, "padded", (rows + extra, columns), lambda x: np.pad(x, ((0, extra), (0, 0))))
        if weight is not None:
            return weight
    padded = TorchTensor((None if rows is None else rows + extra, columns), type.element)
    return emit("torch.aten.constant_pad_nd", [matrix, _int_list(0, 0, 0, extra), torch_int(0)], padded.build())


def _int_list(*numbers: int) -> Value:
    return torch_list("int", [torch_int(number) for number in numbers])

"""The faults of an `aten._scaled_mm` that could not be rewritten, in that op's own terms."""

from __future__ import annotations

from dataclasses import replace

from scaledmm.formats.dtypes import F32
from scaledmm.formats.scale_shapes import Extent, may_hold, shape_text
from scaledmm.importer.dialect import legacy_layouts
from scaledmm.importer.dialect.call_sites import Site
from scaledmm.importer.dialect.legacy_recipes import LegacyRecipe, has_fp4_operand, possible_recipes, recipes_of_dtype
from scaledmm.verifiers.hints import sizes_text
from scaledmm.verifiers.rules import Faults


def with_recipe(site: Site) -> Site:
    """The call as the shared rules should see it. Float32 scales are left out: their shapes chose the recipe."""
    possible = possible_recipes(site)
    has_float_scales = {scale.element for scale in site.scales} == {F32.mlir}
    if has_fp4_operand(site) and has_float_scales and (candidates := recipes_of_dtype(site)):
        possible = (possible or candidates)[:1]  # U1 or U2, whatever the sizes are
    if len(possible) != 1:
        return site
    site = possible[0].applied(site)
    if possible[0].a.swizzles:
        return site
    return replace(site, a=replace(site.a, scales=None), b=replace(site.b, scales=None))


def invalid(site: Site) -> Faults:
    if not recipes_of_dtype(site):
        yield (
            "R7: the scales of _scaled_mm must be both float32, both float8_e8m0fnu (MX) or both float8_e4m3fn "
            f"(NVFP4), but scale_a is {site.scales[0].dtype_name} and scale_b is {site.scales[1].dtype_name}"
        )
    elif not possible_recipes(site) and not has_fp4_operand(site):
        yield _no_recipe_fits(site.with_example_shapes())
    result = site.scale_result
    if result is not None and result.element not in (None, F32.mlir):
        yield f"R7: scale_result must be float32, but it is {result.dtype_name}"
    if result is not None and result.shape is not None and not may_hold(result.shape, Extent("1", 1)):
        yield f"R8: scale_result must have one element, but it is {shape_text(result.shape)}"


def _no_recipe_fits(site: Site) -> str:
    given = " and ".join(shape_text(scale.shape) for scale in site.scales)
    sizes = sizes_text({"M": site.a.rows, "N": site.b.rows, "K": site.k})
    choices = "; ".join(_choice_text(recipe, site) for recipe in recipes_of_dtype(site))
    return f"R9: scales of {given} fit no recipe of _scaled_mm ({sizes}). It takes: {choices}"


def _choice_text(recipe: LegacyRecipe, site: Site) -> str:
    needs = recipe.needs(site)
    shapes = [f"[{need.axes[0]}, {need.axes[1]}]" if recipe.a.scale.block_rows else str(need) for need in needs]
    return f"{shapes[0]} and {shapes[1]} for {recipe.name}"


def unsupported(site: Site) -> Faults:
    possible = possible_recipes(site)
    if len(possible) > 1:
        names = " or ".join(recipe.name for recipe in possible)
        yield (
            f"U11: _scaled_mm tells its recipe by its scales, and these may be {names}; "
            "make their sizes static, or call _scaled_mm_v2"
        )
    elif legacy_layouts.is_open(site):
        yield (
            "U11: _scaled_mm cannot name the layout of its block scales, and these fit both. Pass v1_scales='swizzled' "
            "(--v1-scales swizzled) for CUDA's, or 'unswizzled' for row-major ones, or call F.scaled_mm"
        )
    elif site.has_dynamic_k and any(recipe.a.scale.block_rows != recipe.b.scale.block_rows for recipe in possible):
        yield "U11: _scaled_mm takes 128x128 blocks only with a static K here; call _scaled_mm_v2"
    elif site.scale_result is not None and None in (site.scale_result.shape or ()):
        yield f"U10: scale_result is {shape_text(site.scale_result.shape)}; make its shape static, or leave it out"
    else:
        yield "U11: _scaled_mm has to be rewritten as _scaled_mm_v2 first, by --upgrade-legacy-calls"

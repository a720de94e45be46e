"""The recipes of `aten._scaled_mm`, which names none: they follow from the dtypes and shapes of its scales."""

from __future__ import annotations

from dataclasses import dataclass, replace

from scaledmm.formats import recipes
from scaledmm.formats.dtypes import E2M1
from scaledmm.formats.layouts import PLAIN
from scaledmm.formats.recipes import ScalingType
from scaledmm.formats.scale_shapes import ScaleShape, needed, scale_matrix
from scaledmm.importer.dialect.call_sites import Site


@dataclass(frozen=True)
class LegacyRecipe:
    a: ScalingType
    b: ScalingType

    @property
    def name(self) -> str:
        return "/".join(dict.fromkeys((self.a.name, self.b.name)))

    def needs(self, site: Site) -> tuple[ScaleShape, ScaleShape]:
        """For float32 scales, which are oriented like their operands and have no padding."""
        m, n, k = site.a.rows, site.b.rows, site.k
        if self.a is recipes.TENSOR_WISE:
            return needed(self.a.scale, "M", m, k), needed(self.b.scale, "N", n, k)
        a, b = (replace(scaling.scale, layout=PLAIN) for scaling in (self.a, self.b))
        return scale_matrix(a, "M", m, k), scale_matrix(b, "N", n, k).transposed()

    def applied(self, site: Site) -> Site:
        """The call with this recipe spelled out, as the newer op would have it. The scales are as they were."""
        swizzle = (site.v1_swizzle if self.a.swizzles else 0,)
        a = replace(site.a, recipe=(self.a.number,), swizzle=swizzle)
        return replace(site, a=a, b=replace(site.b, recipe=(self.b.number,), swizzle=swizzle))


# PyTorch takes the first that fits.
LEGACY_RECIPES = (
    LegacyRecipe(recipes.TENSOR_WISE, recipes.TENSOR_WISE),
    LegacyRecipe(recipes.ROW_WISE, recipes.ROW_WISE),
    LegacyRecipe(recipes.BLOCK_128X128, recipes.BLOCK_1X128),
    LegacyRecipe(recipes.BLOCK_1X128, recipes.BLOCK_128X128),
    LegacyRecipe(recipes.BLOCK_1X128, recipes.BLOCK_1X128),
    LegacyRecipe(recipes.BLOCK_1X32, recipes.BLOCK_1X32),
    LegacyRecipe(recipes.BLOCK_1X16, recipes.BLOCK_1X16),
)


def recipes_of_dtype(site: Site) -> list[LegacyRecipe]:
    given = {scale.element for scale in site.scales} - {None}
    return [recipe for recipe in LEGACY_RECIPES if given <= {recipe.a.scale.dtype.mlir}]


def possible_recipes(site: Site) -> list[LegacyRecipe]:
    """The recipes that the call may mean: none if it is invalid, and several if unknown sizes would decide."""
    candidates = recipes_of_dtype(site)
    if len(candidates) < 2:
        return candidates
    possible: dict[tuple[str, ...], LegacyRecipe] = {}
    for recipe in candidates:
        if recipe.a.swizzles or (_fits(recipe, site) and _fits(recipe, site.with_example_shapes())):
            # A later recipe that asks for the very same shapes is never reached.
            possible.setdefault(tuple(str(axis) for need in recipe.needs(site) for axis in need.axes), recipe)
            if _is_certain(recipe, site):
                break
    return list(possible.values())


def has_fp4_operand(site: Site) -> bool:
    return any(side.operand.dtype is E2M1 for side in site.sides)


def _fits(recipe: LegacyRecipe, site: Site) -> bool:
    pairs = zip(recipe.needs(site), site.sides, strict=True)
    return all(need.admits(scale.shape) for need, side in pairs for scale in side.scales or ())


def _is_certain(recipe: LegacyRecipe, site: Site) -> bool:
    """Whether a recipe that may fit does fit, whatever the unknown sizes are."""
    shapes = [need.shape for need in recipe.needs(site)] + [scale.shape for scale in site.scales]
    is_static = all(shape is not None and None not in shape for shape in shapes)
    return is_static and all(scale.element for scale in site.scales)

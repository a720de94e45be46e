"""The R rules: what makes a call invalid. A rule yields its faults, and passes over whatever is not known."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from scaledmm.formats import dtypes, recipes
from scaledmm.formats.recipes import RECIPES, SCALINGS, SWIZZLES, Recipe, ScalingType
from scaledmm.formats.scale_shapes import Extent, may_hold, needed, shape_text
from scaledmm.importer.dialect.call_sites import CallOperand, Ints, Site, Tensor
from scaledmm.verifiers.hints import likely_hint, sizes_text

Faults = Iterator[str]
OPERAND_TYPES = (*dtypes.FP8, *recipes.FP4)


def possible_pairs(site: Site) -> list[Recipe]:
    """The rows of the recipe table that agree with what is known of both recipe lists."""
    return [pair for pair in RECIPES if _agrees(site.a.recipe, pair.a) and _agrees(site.b.recipe, pair.b)]


def _agrees(given: Ints | None, levels: tuple[ScalingType, ...]) -> bool:
    if given is None:
        return True
    return len(given) == len(levels) and all(n in (None, s.number) for n, s in zip(given, levels, strict=True))


def pair_of(site: Site) -> Recipe | None:
    literal = all(side.recipe is not None and None not in side.recipe for side in site.sides)
    return next(iter(possible_pairs(site)), None) if literal else None


def scalings_of(site: Site, side: CallOperand) -> list[ScalingType | None]:
    """One for each entry of the side's recipe list. None at all if the lists break R5, for the rest would be noise."""
    return [None if n is None else SCALINGS[n] for n in side.recipe or ()] if possible_pairs(site) else []


def scales_of(site: Site) -> Iterator[tuple[CallOperand, str, Tensor, ScalingType]]:
    """Each scale whose recipe is known, with its side and its name."""
    for side in site.sides:
        scalings = scalings_of(site, side)
        if side.scales is None or len(side.scales) != len(scalings):
            continue
        for level, (scale, scaling) in enumerate(zip(side.scales, scalings, strict=True)):
            if scaling is not None:
                yield side, f"scale_{side.name}" + (f"[{level}]" if len(scalings) > 1 else ""), scale, scaling


def element_name(element: str | None) -> str:
    return dtypes.BY_MLIR[element].name if element in dtypes.BY_MLIR else str(element)


def _matrices(site: Site) -> Faults:
    for side in site.sides:
        shape = side.operand.shape
        if shape is not None and len(shape) != 2:
            suggestion = "; flatten its leading sizes into M" if side.name == "a" and len(shape) > 2 else ""
            yield f"{side.name} must be a matrix, but it is {shape_text(shape)}{suggestion}"


def _narrow_operands(site: Site) -> Faults:
    suggestions = {
        dtypes.U8: "; view the bytes as the type that they hold",
        dtypes.E8M0: ", which is a type for scales",
    }
    for side in site.sides:
        dtype = side.operand.dtype
        if side.operand.element is not None and dtype not in OPERAND_TYPES:
            suggestion = (
                "; quantise it first" if dtype in dtypes.HIGH_PRECISION else suggestions.get(dtype, "") if dtype else ""
            )
            yield f"{side.name} must be of an FP8 or FP4 type, but it is {side.operand.dtype_name}{suggestion}"


def _contraction(site: Site) -> Faults:
    dims = site.contraction_dim
    if dims is None:
        return
    if len(dims) not in (0, 2) or any(dim is not None and not -2 <= dim <= 1 for dim in dims):
        yield f"contraction_dim must be empty or two axes from -2 to 1, but it is {shape_text(dims)}"
        return
    axis_a, axis_b = dims or (1, 0)
    if axis_a is None or axis_b is None:
        return
    a, b = site.a.operand, site.b.operand
    size_a, size_b = a.size(axis_a), b.size(axis_b)
    if size_a is not None and size_b is not None and size_a != size_b:
        yield (
            f"the contracted sizes must be equal, but a is {shape_text(a.shape)} and b is {shape_text(b.shape)}: "
            f"{size_a} against {size_b}{_contraction_hint(site, size_a, size_b)}"
        )


def _contraction_hint(site: Site, size_a: int, size_b: int) -> str:
    a, b = site.a.operand, site.b.operand
    if a.dtype and b.dtype and size_a * a.dtype.per_byte == size_b * b.dtype.per_byte:
        return ". Sizes are compared as stored, an FP4 pair as one element; no recipe multiplies FP4 by FP8"
    return ". b fits as [N, K]; pass b.t()" if site.usual_contraction and b.size(1) == size_a else ""


def _one_scale_a_recipe(site: Site) -> Faults:
    for side in site.sides:
        if side.scales is not None and side.recipe is not None and len(side.scales) != len(side.recipe):
            yield (
                f"scale_{side.name} must have one tensor for each entry of recipe_{side.name}, "
                f"which has {len(side.recipe)}, but it has {len(side.scales)}"
            )


def _listed_pair(site: Site) -> Faults:
    if not possible_pairs(site):
        given = " and ".join(f"recipe_{side.name} = {recipe_text(side.recipe)}" for side in site.sides)
        near = [pair for pair in RECIPES if _agrees(site.a.recipe, pair.a)]
        lists = dict.fromkeys(pair.b if near else pair.a for pair in near or RECIPES)
        choices = " or ".join(recipe_text(tuple(level.number for level in levels)) for levels in lists)
        suggestion = "With this recipe_a, recipe_b" if near else "recipe_a"
        yield f"{given} are not a pair that PyTorch has. {suggestion} must be {choices}"


def recipe_text(recipe: Ints | None) -> str:
    if recipe is None:
        return "?"
    return f"[{', '.join('?' if n is None else SCALINGS[n].name if n in SCALINGS else str(n) for n in recipe)}]"


def swizzle_name(swizzle: int) -> str:
    return SWIZZLES.get(swizzle, str(swizzle))


def _swizzles(site: Site) -> Faults:
    named = {}
    for side in site.sides:
        levels = scalings_of(site, side)
        if side.swizzle is None or not levels or levels[0] is None or not levels[0].swizzles:
            continue
        if len(side.swizzle) not in (0, len(levels)):
            yield (
                f"swizzle_{side.name} must be empty or have one entry for each entry of recipe_{side.name}, "
                f"which has {len(levels)}, but it has {len(side.swizzle)}"
                + ("; add NO_SWIZZLE for the global scale" if len(side.swizzle) < len(levels) else "")
            )
        if side.first_swizzle in levels[0].swizzles:
            named[side.name] = swizzle_name(side.first_swizzle)
        elif side.first_swizzle is not None:
            allowed = ", ".join(map(swizzle_name, levels[0].swizzles))
            yield f"swizzle_{side.name} is {swizzle_name(side.first_swizzle)}, but {levels[0].name} takes {allowed}"
    if len(set(named.values())) > 1:
        note = "; an empty list means NO_SWIZZLE" if () in (site.a.swizzle, site.b.swizzle) else ""
        yield f"both sides must name one layout, but swizzle_a is {named['a']} and swizzle_b is {named['b']}{note}"


def takes_other_scales(site: Site) -> bool:
    """cuBLASLt's 1x128 blocks under SWIZZLE_MN_K4 have E8M0 scales. Any that the importer leaves are U7."""
    return all(side.recipe == (recipes.BLOCK_1X128.number,) and side.first_swizzle in (3, None) for side in site.sides)


def _scale_dtypes(site: Site) -> Faults:
    for _, name, scale, scaling in scales_of(site):
        dtype = scaling.scale.dtype
        if scale.element not in (None, dtype.mlir) and not takes_other_scales(site):
            suggestion = f"; view the bytes as {dtype.name}" if dtype.low_precision and scale.dtype is dtypes.U8 else ""
            yield f"{name} must be {dtype.name} for {scaling.name}, but it is {scale.dtype_name}{suggestion}"


def _single_scales(site: Site) -> Faults:
    for side, name, scale, scaling in scales_of(site):
        if scaling is recipes.TENSOR_WISE and scale.shape is not None and not may_hold(scale.shape, Extent("1", 1)):
            by_row = len(side.recipe or ()) == 1 and side.rows and may_hold(scale.shape, Extent("", side.rows))
            hint = f". It has {side.rows_name} elements: that is RowWise" if by_row else ""
            yield f"{name} must have one element for TensorWise, but it is {shape_text(scale.shape)}{hint}"


def _scale_sizes(site: Site) -> Faults:
    if takes_other_scales(site) or any(_swizzles(site)) or (site.is_v1 and not has_listed_elements(site)):
        return
    for side, name, tensor, scaling in scales_of(site):
        scale = scaling.laid_out(side.first_swizzle)
        if scale is None or scaling is recipes.TENSOR_WISE or tensor.shape is None:
            continue
        need = needed(scale, side.rows_name, side.rows, site.k)
        if not need.admits(tensor.shape):
            layout = f" with {swizzle_name(side.first_swizzle or 0)}" if scaling.swizzles else ""
            fault = (
                f"{name} is {shape_text(tensor.shape)}, but {scaling.name}{layout} needs {need} "
                f"({sizes_text({side.rows_name: side.rows, 'K': site.k})})"
            )
            hint = likely_hint(site, side, scaling, tensor.shape)
            yield f"{fault}. {hint}" if hint else fault


def has_listed_elements(site: Site) -> bool:
    """False for U1 and U2."""
    pair, elements = pair_of(site), [side.operand.dtype for side in site.sides if side.operand.dtype in OPERAND_TYPES]
    return len({e.per_byte for e in elements if e}) < 2 and (pair is None or set(elements) <= set(pair.elements))


def _bias_size(site: Site) -> Faults:
    n, shape = site.b.rows, site.bias.shape if site.bias else None
    if shape is not None and not may_hold(shape, Extent("N", n)):
        hint = ". It has M elements: the bias is added to each row" if may_hold(shape, Extent("M", site.a.rows)) else ""
        yield f"the bias must have N = {n} elements, but it is {shape_text(shape)}{hint if site.a.rows else ''}"


def _result_type(site: Site) -> Faults:
    shape, element = site.result.shape, site.result.element
    sizes = site.a.rows, site.b.rows
    if shape is not None and (
        len(shape) != 2 or any(None not in pair and pair[0] != pair[1] for pair in zip(shape, sizes, strict=True))
    ):
        yield f"the result must be [M, N] = {shape_text(sizes)}, but its type says {shape_text(shape)}"
    if site.out_element in dtypes.BY_MLIR and element not in (None, site.out_element):
        yield (
            f"the result must be {element_name(site.out_element)} (out_dtype, or else the dtype of a), "
            f"but its type says {element_name(element)}"
        )


RULES: dict[str, Callable[[Site], Faults]] = {
    "R1": _matrices,
    "R2": _narrow_operands,
    "R3": _contraction,
    "R4": _one_scale_a_recipe,
    "R5": _listed_pair,
    "R6": _swizzles,
    "R7": _scale_dtypes,
    "R8": _single_scales,
    "R9": _scale_sizes,
    "R10": _bias_size,
    "R11": _result_type,
}

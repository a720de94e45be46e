"""What makes a grouped matmul invalid. Each rule has the number of the plain op's rule that it stands for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from scaledmm.formats import dtypes, recipes
from scaledmm.formats.layouts import SWIZZLE_32_4_4
from scaledmm.formats.scale_shapes import Shape, needed, shape_text
from scaledmm.importer.dialect.call_sites import CallOperand, Site
from scaledmm.importer.dialect.grouped_sites import GroupedSite
from scaledmm.ops.grouped_matmul import UNSCALED
from scaledmm.verifiers import rules
from scaledmm.verifiers.hints import sizes_text
from scaledmm.verifiers.rules import Faults, element_name, pair_of, scales_of

_RECIPES = [(recipes.ROW_WISE,), (recipes.BLOCK_1X32,), (recipes.BLOCK_1X16, recipes.TENSOR_WISE)]
_NEWER = (recipes.TENSOR_WISE, recipes.BLOCK_1X128, recipes.BLOCK_128X128)
_FORMS = {
    "M": "[M, K] by [G, K, N]",
    "N": "[G, M, K] by [K, N]",
    "K": "[M, K] by [K, N]",
    "none": "[G, M, K] by [G, K, N]",
}


@dataclass(frozen=True)
class _Wanted:
    """A shape, and how it is worked out."""

    formula: str
    shape: Shape

    def admits(self, shape: Shape) -> bool:
        pairs = zip(shape, self.shape, strict=False)
        return len(shape) == len(self.shape) and all(None in pair or pair[0] == pair[1] for pair in pairs)

    def __str__(self) -> str:
        return f"[{self.formula}] = {shape_text(self.shape)}"


def of_one_group(check: Callable[[Site], Faults]) -> Callable[[GroupedSite], Faults]:
    """A check of the plain scaled op that holds for the scaled grouped ones as it is."""
    return lambda site: iter(()) if site.op == UNSCALED else check(site.one_group)


def _ranks(site: GroupedSite) -> Faults:
    for side in site.call.sides:
        if side.operand.shape is not None and len(side.operand.shape) not in (2, 3):
            yield f"{side.name} must be a matrix or a stack of them, but it is {shape_text(side.operand.shape)}"


def _operand_types(site: GroupedSite) -> Faults:
    yield from of_one_group(rules.RULES["R2"])(site)
    a, b = (side.operand for side in site.call.sides)
    if site.op == UNSCALED and a.element and b.element and (a.dtype != b.dtype or a.dtype not in dtypes.HIGH_PRECISION):
        yield f"a and b must both be float32, bfloat16 or float16, but they are {a.dtype_name} and {b.dtype_name}"


def _contraction(site: GroupedSite) -> Faults:
    a, b = (side.operand for side in site.one_group.sides)
    if site.cut and None not in (a.size(1), b.size(0)) and a.size(1) != b.size(0):
        shapes = " and ".join(f"{side.name} is {shape_text(side.operand.shape)}" for side in site.call.sides)
        hint = ". b fits as [N, K]; pass b.transpose(-2, -1)" if b.size(1) == a.size(1) else ""
        yield f"the contracted sizes must be equal, but {shapes}: {a.size(1)} against {b.size(0)}{hint}"


def _has_listed_pair(site: GroupedSite) -> bool:
    return any(pair.a == pair.b and pair.a in _RECIPES for pair in rules.possible_pairs(site.call))


def _listed_pair(site: GroupedSite) -> Faults:
    if site.op == UNSCALED:
        return
    pair = pair_of(site.call)
    if not _has_listed_pair(site):
        given = " and ".join(f"recipe_{side.name} = {rules.recipe_text(side.recipe)}" for side in site.call.sides)
        choices = " or ".join(f"[{', '.join(level.name for level in levels)}]" for levels in _RECIPES)
        is_newer = pair is not None and pair.a[0] in _NEWER
        note = ". PyTorch 2.16 adds this pair on CUDA, but scaledmm does not compile it" if is_newer else ""
        yield f"{given} are not a pair that a grouped matmul has. Both must be {choices}{note}"
    elif pair and pair.a[0].swizzles and site.cut in ("N", "none"):
        yield f"{_FORMS[site.cut]} takes only RowWise scales; {pair.a[0].name} needs an a of rank 2"


def _global_scales(site: GroupedSite) -> Faults:
    wanted = _Wanted("G", (site.groups,))
    for _, name, scale, scaling in scales_of(site.call) if _has_listed_pair(site) else ():
        if scaling is recipes.TENSOR_WISE and scale.shape is not None and not wanted.admits(scale.shape):
            yield f"{name} must be {wanted}, a global scale for each group, but it is {shape_text(scale.shape)}"


def _scale_sizes(site: GroupedSite) -> Faults:
    if site.cut is None or not _has_listed_pair(site) or any(_listed_pair(site)):
        return
    for side, name, scale, scaling in scales_of(site.one_group):
        if scale.shape is None or scaling is recipes.TENSOR_WISE:
            continue
        found = f"{name} is {shape_text(scale.shape)}, but {scaling.name} for {_FORMS[site.cut]}"
        if scaling is recipes.ROW_WISE:
            if not (wanted := _row_scales(site, side)).admits(scale.shape):
                squeezed = tuple(size for size in scale.shape if size != 1)
                yield f"{found} needs {wanted}" + ". Drop its axes of size 1 with squeeze()" * wanted.admits(squeezed)
        elif side.first_swizzle == SWIZZLE_32_4_4.swizzle:
            yield from (f"{found} needs {need}" for need in _block_scales(site, side, scaling, scale.shape))


def _row_scales(site: GroupedSite, side: CallOperand) -> _Wanted:
    if site.cut == "K":
        count = None if site.groups is None or side.rows is None else site.groups * side.rows
        return _Wanted(f"G * {side.rows_name}", (count,))
    if site.cut == side.rows_name:
        return _Wanted(side.rows_name, (side.rows,))
    return _Wanted(f"G, {side.rows_name}", (site.groups, side.rows))


def _block_scales(site: GroupedSite, side: CallOperand, scaling: recipes.ScalingType, shape: Shape) -> Faults:
    """Only a run can tell whether the scales of an operand that is cut are enough for its offsets."""
    scale, k = scaling.laid_out(side.first_swizzle), site.one_group.k
    assert scale is not None
    if site.cut in ("K", side.rows_name):
        if len(shape) != 2 or (shape[0] is not None and shape[0] < (side.rows or 0)):
            yield (
                f"a matrix of at least {side.rows_name} rows ({sizes_text({side.rows_name: side.rows})}), "
                "which holds each group's scales, padded and swizzled on their own, end to end"
            )
        return
    count = needed(scale, side.rows_name, side.rows, k).count
    if not (wanted := _Wanted(f"G, {count.formula}", (site.groups, count.value))).admits(shape):
        yield f"{wanted} ({sizes_text({side.rows_name: side.rows, 'K': k})})"


def _no_extras(site: GroupedSite) -> Faults:
    if site.call.bias:
        yield "PyTorch's grouped matmuls take no bias; add it to the result"
    if site.call.scale_result:
        yield "PyTorch's grouped matmuls take no scale_result; scale the result"


def result_shape(site: GroupedSite) -> Shape:
    one = site.one_group
    return (*[site.groups] * (site.cut in ("K", "none")), one.a.rows, one.b.rows)


def _result(site: GroupedSite) -> Faults:
    call = site.call
    element = call.a.operand.element if site.op == UNSCALED else dtypes.BF16.mlir
    if None not in (element, call.out_element) and call.out_element != element:
        yield f"out_dtype must be {element_name(element)}, but it is {element_name(call.out_element)}; cast the result"
    elif None not in (element, call.result.element) and call.result.element != element:
        yield f"the result must be {element_name(element)}, but its type says {call.result.dtype_name}"
    wanted = _Wanted(", ".join("GMN"[-len(result_shape(site)) :]), result_shape(site))
    if site.cut and call.result.shape is not None and not wanted.admits(call.result.shape):
        yield f"the result must be {wanted}, but its type says {shape_text(call.result.shape)}"


def _offsets(site: GroupedSite) -> Faults:
    offsets = site.offsets
    if site.cut == "none" and offsets:
        yield f"{_FORMS['none']} is a batch, which takes no offs; pass None"
    if site.cut not in (None, "none") and offsets is None and "offs" not in site.call.not_literal:
        yield f"{_FORMS[str(site.cut)]} needs offs, the end of each group along {site.cut}"
    if offsets and offsets.element not in (None, dtypes.I32.mlir):
        yield f"offs must be int32, but it is {offsets.dtype_name}; cumsum takes dtype=torch.int32"
    if offsets and offsets.shape is not None and len(offsets.shape) != 1:
        yield f"offs must be a vector, but it is {shape_text(offsets.shape)}"
    if len(set((counts := site.group_counts).values())) > 1:
        surplus = counts.get("offs") == min(counts.values()) + 1
        hint = ". offs holds only each group's end: leave out a leading 0" * surplus
        found = " and ".join(f"{name} has {count}" for name, count in counts.items())
        yield f"the numbers of groups must be equal, but {found}{hint}"


RULES: dict[str, Callable[[GroupedSite], Faults]] = {
    "R1": _ranks,
    "R2": _operand_types,
    "R3": _contraction,
    "R4": of_one_group(rules.RULES["R4"]),
    "R5": _listed_pair,
    "R7": of_one_group(rules.RULES["R7"]),
    "R8": _global_scales,
    "R9": _scale_sizes,
    "R10": _no_extras,
    "R11": _result,
    "R12": _offsets,
}

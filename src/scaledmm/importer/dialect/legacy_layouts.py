"""The layout of the block scales of `aten._scaled_mm`, which names none. It is read off the program, or not known."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from scaledmm.core import views
from scaledmm.formats.layouts import SWIZZLE_32_4_4
from scaledmm.formats.scale_shapes import Shape, needed
from scaledmm.importer.dialect.call_sites import CallOperand, Site
from scaledmm.importer.dialect.legacy_recipes import possible_recipes
from scaledmm.ir.program import operands, producer
from scaledmm.ir.torch_ops import integer, items, name_of
from scaledmm.ir.torch_types import TorchTensor

KEEP_ORDER = views.SAME_ORDER | {"to", "_to_copy"}
Permutation = tuple[Shape, Sequence[int]]  # the shape of its result, and the source's axis for each of those

_ANY_ROWS = 256


def fitting_swizzles(site: Site) -> list[int]:
    """PyTorch's numbers for the layouts that the shapes allow, CUDA's first. With no block scales, only that."""
    recipes = possible_recipes(site)
    if len(recipes) != 1 or not recipes[0].a.swizzles or 0 in (site.a.rows, site.b.rows, site.k):
        return [1]

    def fits(swizzle: int, call: Site) -> bool:
        scale = recipes[0].a.laid_out(swizzle)
        assert scale is not None
        needs = [(needed(scale, side.rows_name, side.rows, call.k), side.scales or ()) for side in call.sides]
        return all(need.admits(given.shape) for need, scales in needs for given in scales)

    return [swizzle for swizzle in (1, 0) if fits(swizzle, site) and fits(swizzle, site.with_example_shapes())]


def is_open(site: Site) -> bool:
    """Whether both layouts fit, and nothing has said which is meant."""
    return not site.has_layout and len(fitting_swizzles(site)) > 1


def swizzles_in_ir(site: Site) -> bool:
    """Whether the IR itself swizzles a scale on its way to the call."""
    recipes = possible_recipes(site)
    if len(recipes) != 1 or not recipes[0].a.swizzles or site.k is None:
        return False
    _, columns = recipes[0].a.scale.grid(1, site.k)
    return any(is_swizzle(list(_permutations(side)), side.rows or _ANY_ROWS, columns) for side in site.sides)


def is_swizzle(permutations: Sequence[Permutation], rows: int, columns: int) -> bool:
    """Whether a matrix of scales comes out swizzled, however that is spelled. The last permutation comes first."""
    if all(len(axes) < 4 for _, axes in permutations):
        return False
    rows, columns = SWIZZLE_32_4_4.padded(rows, columns)
    swizzled = SWIZZLE_32_4_4.offset(np.arange(rows)[:, None], np.arange(columns), rows, columns).ravel()
    places = np.arange(rows * columns)  # where each element of an earlier tensor ends up
    for shape, axes in permutations:
        try:
            places = places.reshape([size or -1 for size in shape]).transpose(np.argsort(axes)).ravel()
        except ValueError:
            return False
        if np.array_equal(places, swizzled):
            return True
    return False


def permutation(name: str, shape: Shape, arguments: Sequence[int]) -> Permutation:
    """Of one of `views.PERMUTATIONS`, from its integers."""
    if name == "permute":
        return shape, [axis % len(shape) for axis in arguments]
    axes, (first, second) = list(range(len(shape))), arguments or (0, -1)
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return shape, axes


def _permutations(side: CallOperand) -> Iterator[Permutation]:
    value = side.scales[0].value if side.scales else None
    while value is not None and (operation := producer(value)) and operation.operands:
        name, type = name_of(operation).removeprefix("aten.").partition(".")[0], TorchTensor.of(value.raw.type)
        value, *rest = operands(operation)
        if name in views.PERMUTATIONS and type is not None and type.shape is not None:
            numbers = [integer(item) for argument in rest for item in items(argument)]
            if not all(number is not None and -len(type.shape) <= number < len(type.shape) for number in numbers):
                return
            yield permutation(name, type.shape, [number or 0 for number in numbers])
        elif name not in KEEP_ORDER:
            return

"""The U cases: calls that break no rule, and that scaledmm still does not compile."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from scaledmm.formats import dtypes, recipes
from scaledmm.formats.scale_shapes import Extent, ScaleShape, shape_text
from scaledmm.importer.dialect.call_sites import Site, Tensor
from scaledmm.verifiers.rules import (
    Faults,
    element_name,
    has_listed_elements,
    pair_of,
    scales_of,
    swizzle_name,
    takes_other_scales,
)

_RESULT_ELEMENTS = {dtype.mlir for dtype in (*dtypes.HIGH_PRECISION, *dtypes.FP8)}


def _kinds(site: Site) -> list[str]:
    return list(dict.fromkeys(dtype.family or dtype.name for side in site.sides if (dtype := side.operand.dtype)))


def _mixed_operands(site: Site) -> Faults:
    if len(kinds := _kinds(site)) == 2:
        yield f"a is {kinds[0]} and b is {kinds[1]}, which no PyTorch kernel multiplies; give both one width"


def _other_elements(site: Site) -> Faults:
    pair = pair_of(site)
    if pair is not None and len(kinds := _kinds(site)) == 1 and not has_listed_elements(site):
        yield f"{pair.a[0].name} takes {pair.elements[0].family} operands, but these are {kinds[0]}"


def _other_contraction(site: Site) -> Faults:
    dims = site.contraction_dim
    if dims is not None and None not in dims and not site.usual_contraction:
        yield f"contraction_dim is {shape_text(dims)}, which PyTorch's kernels ignore; transpose the operands instead"


def _is_row(tensor: Tensor, n: int | None) -> bool:
    return ScaleShape((Extent("1", 1), Extent("N", n))).admits(tensor.shape)


def _row_wise_column(site: Site) -> Faults:
    for side, name, scale, scaling in scales_of(site):
        if side is site.b and scaling is recipes.ROW_WISE and not _is_row(scale, side.rows):
            yield f"{name} is {shape_text(scale.shape)}, which PyTorch's kernels read differently; reshape it to [1, N]"


def _other_bias(site: Site) -> Faults:
    bias = site.bias
    if bias is None:
        return
    if bias.shape is not None and len(bias.shape) != 1 and not _is_row(bias, site.b.rows):
        yield f"the bias is {shape_text(bias.shape)}, which PyTorch's kernels read differently; reshape it to [N]"
    if bias.element is not None and bias.dtype not in dtypes.HIGH_PRECISION:
        yield f"the bias is {bias.dtype_name}; convert it to float32, bfloat16 or float16"


def _other_result(site: Site) -> Faults:
    if site.out_element is not None and site.out_element not in _RESULT_ELEMENTS:
        yield f"the result is {element_name(site.out_element)}; set out_dtype to float32, bfloat16, float16 or FP8"


def _other_swizzle(site: Site) -> Faults:
    pair = pair_of(site)
    if pair is None:
        return
    if not pair.a[0].swizzles:
        swizzles = [swizzle for side in site.sides for swizzle in side.swizzle or () if swizzle]
        if swizzles and takes_other_scales(site):
            yield (
                "BlockWise1x128 with SWIZZLE_MN_K4 is taken only from an exported program, with FP8 operands, "
                "float8_e8m0fnu scales and static sizes; otherwise repeat each scale four times for BlockWise1x32"
            )
        elif swizzles:
            yield f"{pair.a[0].name} scales have no layout {swizzle_name(swizzles[0])} here; pass NO_SWIZZLE"
    elif (swizzle := site.a.first_swizzle) is not None and swizzle not in recipes.SWIZZLE_LAYOUTS:
        yield f"the layout of {swizzle_name(swizzle)} is not known; pass the scales in another layout"


def _scaled_result(site: Site) -> Faults:
    if site.scale_result is not None and dtypes.BY_MLIR.get(site.out_element or "") in dtypes.FP8:
        yield (
            "scale_result with an FP8 result has no one meaning: PyTorch divides by it on a CPU and multiplies on "
            "CUDA. Ask for a float32 result, and scale and cast that"
        )


def _not_literal(site: Site) -> Faults:
    if names := site.not_literal:
        yield f"only literals can be verified, and the IR has none for {', '.join(names)}"


def _tensors(site: Site) -> Iterator[tuple[str, Tensor]]:
    for side in site.sides:
        yield side.name, side.operand
        yield from ((f"scale_{side.name}", scale) for scale in side.scales or ())
    optional = {"the bias": site.bias, "scale_result": site.scale_result}
    yield from ((name, tensor) for name, tensor in optional.items() if tensor is not None)


def _unknown_types(site: Site) -> Faults:
    for name, tensor in _tensors(site):
        if tensor.shape is None or tensor.element is None:
            yield f"a kernel needs the {'rank' if tensor.shape is None else 'dtype'} of {name}, which its type lacks"
    if site.result.mutable or any(tensor.mutable for _, tensor in _tensors(site)):
        yield "the call has a !torch.tensor, which may change in place; use !torch.vtensor"


LIMITS: dict[str, Callable[[Site], Faults]] = {
    "U1": _mixed_operands,
    "U2": _other_elements,
    "U3": _other_contraction,
    "U4": _row_wise_column,
    "U5": _other_bias,
    "U6": _other_result,
    "U7": _other_swizzle,
    "U8": _scaled_result,
    "U9": _not_literal,
    "U10": _unknown_types,
}

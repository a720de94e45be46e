"""The scaled matmul's relatives in newer PyTorch, each as a call of `aten._scaled_mm_v2` that every kernel takes."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from scaledmm.errors import Diagnostic, InvalidProgramError
from scaledmm.formats import dtypes
from scaledmm.formats.layouts import SWIZZLE_MN_K4, ceil_div
from scaledmm.formats.recipes import BLOCK_1X32, BLOCK_1X128
from scaledmm.importer.graphs.editing import Inserter, aten, example
from scaledmm.importer.graphs.origins import origin_of

_SIDES = "self", "mat2", "scale_a", "recipe_a", "swizzle_a", "scale_b", "recipe_b", "swizzle_b"


def scaled_addmm(insert: Inserter, arguments: dict[str, Any]) -> Node:
    """`beta * input + alpha * product`, summed in float32. As in `addmm`, a `beta` of 0 ignores the input's NaNs."""
    addend, *given = arguments.values()
    call = dict(zip(_SIDES, given, strict=False)) | {"bias": None, "out_dtype": torch.float32}
    call |= {name: arguments[name] for name in ("contraction_dim", "use_fast_accum")}
    product, found = insert(aten._scaled_mm_v2.default, *(_as_mx(insert, call) or call).values()), example(addend)
    if found.shape != example(product).shape or found.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        cause = (
            f"the input of scaled_addmm must be {list(example(product).shape)} in float32, bfloat16 or float16, "
            f"but it is {list(found.shape)} in {dtypes.name_of(found.dtype)}"
        )
        raise InvalidProgramError(Diagnostic(origin_of(insert.anchor), cause))
    total = product if arguments["alpha"] == 1 else insert(aten.mul.Tensor, product, arguments["alpha"])
    if arguments["beta"] != 0:
        wide = insert(aten._to_copy.default, addend, dtype=torch.float32)
        total = insert(aten.add.Tensor, total, wide, alpha=arguments["beta"])
    return _renamed(insert, insert(aten._to_copy.default, total, dtype=found.dtype))


def packed_1x128(insert: Inserter, arguments: dict[str, Any]) -> Node | None:
    call = _as_mx(insert, arguments)
    return None if call is None else _renamed(insert, insert(aten._scaled_mm_v2.default, *call.values()))


def _as_mx(insert: Inserter, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """1x128 blocks under SWIZZLE_MN_K4 have E8M0 scales. With each scale repeated four times, they are MX.

    Any other call is left to the verifier.
    """
    a, b = example(arguments["self"]), example(arguments["mat2"])
    if not (a.dim() == b.dim() == 2 and _is_packed(arguments, "a") and _is_packed(arguments, "b")):
        return None
    if not all(isinstance(size, int) for size in (*a.shape, *b.shape)) or torch.float4_e2m1fn_x2 in (a.dtype, b.dtype):
        return None
    call = dict(arguments)
    for side, rows in ("a", a.shape[0]), ("b", b.shape[1]):
        call[f"scale_{side}"] = [_repeated(insert, f"scale_{side}", arguments[f"scale_{side}"][0], rows, a.shape[1])]
        call[f"recipe_{side}"] = [BLOCK_1X32.number]
    return call


def _renamed(insert: Inserter, result: Node) -> Node:
    """It takes the name of the call that it stands for, since `verify` probes only what the program names."""
    result.name, insert.anchor.name = insert.anchor.name, result.name
    return result


def _is_packed(arguments: dict[str, Any], side: str) -> bool:
    named = list(arguments[f"recipe_{side}"]), list(arguments[f"swizzle_{side}"])
    types = [example(scale).dtype for scale in arguments[f"scale_{side}"]]
    return named == ([BLOCK_1X128.number], [SWIZZLE_MN_K4.swizzle]) and types == [torch.float8_e8m0fnu]


def _repeated(insert: Inserter, name: str, scales: Node, rows: int, k: int) -> Node:
    """From [K / 512, rows, 4] to [K / 128, rows, 4], which is the same layout of blocks of 32."""
    blocks = ceil_div(k, 128)
    rows, padded_blocks = SWIZZLE_MN_K4.padded(rows, blocks)
    if (count := example(scales).numel()) != rows * padded_blocks:
        cause = f"R9: {name} has {count} elements, but BlockWise1x128 with SWIZZLE_MN_K4 needs {rows * padded_blocks}"
        raise InvalidProgramError(Diagnostic(origin_of(insert.anchor), cause))
    codes = insert(aten.reshape.default, insert(aten.view.dtype, scales, torch.uint8), [padded_blocks // 4, rows, 4])
    codes = insert(aten.reshape.default, insert(aten.permute.default, codes, [0, 2, 1]), [padded_blocks, rows, 1])
    codes = insert(aten.expand.default, insert(aten.slice.Tensor, codes, 0, 0, blocks), [blocks, rows, 4])
    return insert(aten.view.dtype, insert(aten.reshape.default, codes, [blocks * rows * 4]), torch.float8_e8m0fnu)

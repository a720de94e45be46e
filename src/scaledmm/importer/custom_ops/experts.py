"""`torch.ops.scaledmm.experts`, which runs all the experts of a checkpoint's layer. Importing this registers it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from scaledmm.errors import InvalidProgramError
from scaledmm.formats.layouts import ceil_div
from scaledmm.formats.rules import RULES
from scaledmm.importer.custom_ops.elements import check_element
from scaledmm.reference import floats
from scaledmm.reference.groups import read_experts


@torch.library.custom_op("scaledmm::experts", mutates_args=())
def experts(
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    scales: Tensor | None,
    global_scale: Tensor | None,
    bias: Tensor | None,
    block_rows: int | None,
    block_k: int | None,
    rule: str | None,
    calibration: Tensor | None,
    input_global_scale: Tensor | None,
    element: str | None = None,
) -> Tensor:
    """Gives the rows of `x` [M, K] from `ends[g - 1]` to `ends[g]` to expert g, and zeros for the rows after those.

    Each expert is a linear layer of its own, and every other tensor is stacked with one entry for each. The scales
    are plain matrices, one entry a block. With `rule`, an expert quantises its rows by that row of RULES. Both global
    scales multiply the result. A compiled model does not check `ends`, which would make the host wait for them.
    `element` is as in `scaledmm.linear`.
    """
    given = x, weight, ends, scales, global_scale, bias, block_rows, block_k, rule, calibration, input_global_scale
    _shape(*given, element)
    return read_experts(*given, element).result()


@experts.register_fake
def _shape(x: Tensor, weight: Tensor, ends: Tensor, scales: Tensor | None, *rest: Any) -> Tensor:
    """Kernels check no size, so this does."""
    global_scale, bias, block_rows, block_k, rule, calibration, input_global_scale, element = (*rest, None)[:8]
    (groups, n, stored), k = weight.shape, x.shape[1]
    check_element(element, weight, scales, k)
    grid = ceil_div(n, block_rows or n), ceil_div(k, block_k or k)
    wanted = {
        "weight": (
            weight,
            (groups, n, stored if element else k / (2 if weight.dtype == floats.FP4 else 1)),
            (weight.dtype,),
        ),
        "ends": (ends, (groups,), (torch.int32,)),
        "scales": (scales, (groups, *grid), (*floats.HIGH_PRECISION, floats.E8M0, torch.float8_e4m3fn)),
        "bias": (bias, (groups, n), floats.HIGH_PRECISION),
        "global_scale": (global_scale, (groups,), (torch.float32,)),
        "calibration": (calibration, (groups,), (torch.float32,)),
        "input_global_scale": (input_global_scale, (groups,), (torch.float32,)),
    }
    for name, (tensor, shape, dtypes) in wanted.items():
        if tensor is not None and (tensor.shape != shape or tensor.dtype not in dtypes):
            found, types = f"{tensor.dtype} {list(tensor.shape)}", " or ".join(map(str, dtypes))
            raise InvalidProgramError(f"the experts' {name} is {found}; it must be {types} {list(map(int, shape))}")
    if (calibration is not None) != bool(rule and RULES[rule].calibrated):
        raise InvalidProgramError("the experts take a calibration if their rule is calibrated, and only then")
    if (global_scale is not None and scales is None) or (input_global_scale is not None and rule is None):
        raise InvalidProgramError("the experts take a global scale only for an operand that has scales")
    return x.new_empty(x.shape[0], n)

"""A checkpoint's linear whose activations are not quantised. Importing this registers it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from scaledmm.importer.custom_ops.elements import check_element
from scaledmm.reference.linears import read_weight_only


@torch.library.custom_op("scaledmm::linear", mutates_args=())
def linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    global_scale: Tensor | None,
    bias: Tensor | None,
    block_rows: int | None,
    block_k: int | None,
    rule: str | None = None,
    element: str | None = None,
) -> Tensor:
    """`x @ (weight * scales * global_scale).T + bias`. The scales are a plain matrix, one a block.

    Beside a weight with scales, `x` may be quantised first, by a `rule` of RULES that takes no calibration.
    `element` names the weight's type if torch lacks it, such as "mxint8" for int8 or "float6_e2m3fn_x4" for uint8.
    """
    check_element(element, weight, scales, x.shape[-1])
    rest = weight, scales, global_scale, bias, block_rows, block_k, rule, element
    return read_weight_only(x.flatten(0, -2), *rest).result().unflatten(0, x.shape[:-1])


@linear.register_fake
def _linear_shape(x: Tensor, weight: Tensor, scales: Tensor | None, *rest: Any) -> Tensor:
    check_element(rest[5] if rest[5:] else None, weight, scales, x.shape[-1])
    return x.new_empty(*x.shape[:-1], weight.shape[0])

"""A checkpoint's linear whose activations are not quantised. Importing this registers it."""

from __future__ import annotations

import torch
from torch import Tensor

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
) -> Tensor:
    """`x @ (weight * scales * global_scale).T + bias`. The scales are a plain matrix, one a block.

    Beside a weight with scales, `x` may be quantised first, by a `rule` of RULES that takes no calibration.
    """
    product = read_weight_only(x.flatten(0, -2), weight, scales, global_scale, bias, block_rows, block_k, rule)
    return product.result().unflatten(0, x.shape[:-1])


@linear.register_fake
def _linear_shape(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])

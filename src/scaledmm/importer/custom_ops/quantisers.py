"""`torch.ops.scaledmm.quantise`, which stands for a whole quantiser in a graph. Importing this registers it."""

from __future__ import annotations

import torch

from scaledmm.formats.rules import RULES
from scaledmm.reference import quantisers as eager


@torch.library.custom_op("scaledmm::quantise", mutates_args=())
def quantise(x: torch.Tensor, rule: str, calibration: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The elements [M, stored K] of `x` [M, K], and their scales in the plain layout: [M, blocks], or [1, 1].

    `rule` names a row of RULES. `calibration` is one float32 if the rule is calibrated, and None otherwise.
    Elements of a type that torch lacks are int8 or uint8.
    """
    return eager.quantise(x, RULES[rule], calibration)


@quantise.register_fake
def _shapes(x: torch.Tensor, rule: str, calibration: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    row, (rows, k) = RULES[rule], x.shape
    assert row.calibrated == (calibration is not None) and k % row.element.group == 0
    scale_rows = 1 if row.scale.block_rows is None else rows
    return (
        x.new_empty(rows, row.element.stored_size(k), dtype=getattr(torch, row.element.torch_name)),
        x.new_empty(scale_rows, row.scale.grid(1, k)[1], dtype=getattr(torch, row.scale.dtype.name)),
    )


QUANTISE = torch.ops.scaledmm.quantise.default

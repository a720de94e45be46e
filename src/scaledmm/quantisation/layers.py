"""The modules that take the place of a model's linears. Each maps [tokens, K] to [tokens, N]."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from scaledmm.formats.formats import FP8_BLOCK, FP8_ROW, Format
from scaledmm.formats.layouts import K_FIRST
from scaledmm.formats.operands import Scale
from scaledmm.formats.rules import RULES
from scaledmm.importer.custom_ops.checkpoints import linear
from scaledmm.importer.custom_ops.quantisers import quantise
from scaledmm.quantisation.weights import row_steps


class Linear(torch.nn.Module):
    """Its tensors become buffers once it is part of a model. Those that it does not have stay None."""

    weight: Tensor
    scales: Tensor
    global_scale: Tensor
    calibration: Tensor
    input_global_scale: Tensor
    bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in Linear.__annotations__:
            setattr(self, name, None)

    def __call__(self, x: Tensor) -> Tensor:
        """A model may call it with more axes, such as its batch of one."""
        if x.ndim == 3 and x.shape[0] == 1:
            return self(x.squeeze(0)).unsqueeze(0)
        result: Tensor = super().__call__(x.flatten(0, -2))
        return result if x.ndim == 2 else result.unflatten(0, x.shape[:-1])


class WeightOnlyLinear(Linear):
    """Keeps its activations unquantised, or takes them by `rule` to a type that `F.scaled_mm` lacks.

    Without a scale, the weight is unquantised too. `element` is the `named_element` of the weight's format.
    """

    def __init__(self, scale: Scale | None = None, rule: str | None = None, element: str | None = None) -> None:
        super().__init__()
        self.rule, self.element = rule, element
        self.block = (scale.block_rows, scale.block_k) if scale else (None, None)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.scales, self.global_scale, self.bias, *self.block, self.rule, self.element)


class ScaledLinear(Linear):
    """Quantises its activations by a tool's rule, and calls `F.scaled_mm`."""

    def __init__(self, format: Format, rule: str) -> None:
        super().__init__()
        self.format, self.rule = format, rule

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.bias)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        elements, scales = quantise(x, self.rule, self.calibration)
        if self.format == FP8_ROW and RULES[self.rule].scale.block_rows is None:
            scales = scales.expand(x.shape[0], 1)
        levels = 1 + self.format.global_scale
        scale_a, scale_b = [scales, self.input_global_scale][:levels], [self.scales, self.global_scale][:levels]
        recipe_a, recipe_b = (
            [F.ScalingType(scaling.number), F.ScalingType.TensorWise][:levels]
            for scaling in (self.format.activations, self.format.scaling)
        )
        plain = [F.SwizzleType.NO_SWIZZLE] * levels
        return F.scaled_mm(elements, self.weight.t(), scale_a, recipe_a, scale_b, recipe_b, plain, plain, bias, x.dtype)


class UncalibratedLinear(ScaledLinear):
    """NVFP4 with no calibrated global scale for its activations. Each token is brought into range by itself."""

    def forward(self, x: Tensor) -> Tensor:
        wide, step = x.float(), row_steps(x)
        result = self.product(wide / step, None) * step
        return (result if self.bias is None else result + self.bias).to(x.dtype)


def scales_for_call(format: Format, scales: Tensor) -> Tensor:
    """A weight's plain scale matrix, as `F.scaled_mm` wants it."""
    if format == FP8_BLOCK:
        return F.pad(scales, (0, -scales.shape[1] % K_FIRST.column_multiple)).t().contiguous()
    return scales.reshape(1, -1) if format == FP8_ROW else scales

"""Seeded linears in the formats that torch has no dtype for, with the weights that their bytes mean."""

import ml_dtypes
import numpy as np
import torch

from scaledmm.formats.packing import packed_array
from scaledmm.importer.custom_ops.experts import experts
from scaledmm.quantisation.conversions import CONVERSIONS
from scaledmm.quantisation.layers import WeightOnlyLinear

RECIPES = ("mxint8", "mxfp6", "mxint8a8", "mxfp6a8")


def weight_of(format, *shape):
    """Elements with every code, their scales, and the float64 values of both together."""
    rng = np.random.default_rng(shape)
    codes = rng.integers(1 << format.element.bits, size=shape, dtype=np.uint8)
    values = codes.view(np.int8) / 64 if format.element.step else codes.view(ml_dtypes.float6_e2m3fn).astype(float)
    scales = 2.0 ** rng.integers(-6, -2, (*shape[:-1], -(-shape[-1] // 32)))
    elements = torch.from_numpy(packed_array(codes, format.element).view(format.element.numpy))
    values = values * scales.repeat(32, -1)[..., : shape[-1]]
    return elements, torch.from_numpy(scales).float().to(torch.float8_e8m0fnu), torch.from_numpy(values)


def linear(recipe, n, k):
    format, rule = CONVERSIONS[recipe].format, CONVERSIONS[recipe].rule
    layer = WeightOnlyLinear(format.scale, rule, format.named_element)
    layer.weight, layer.scales, _ = weight_of(format, n, k)
    return layer


class Experts(torch.nn.Module):
    """Two, of which the first gets one row."""

    def __init__(self, recipe, n, k):
        super().__init__()
        self.conversion = CONVERSIONS[recipe]
        self.weight, self.scales, _ = weight_of(self.conversion.format, 2, n, k)

    def forward(self, x):
        ends = torch.tensor([1, 1000], dtype=torch.int32).clamp(max=x.shape[0])
        rest = self.conversion.rule, None, None, self.conversion.format.named_element
        return experts(x, self.weight, ends, self.scales, None, None, 1, 32, *rest)


class Each(torch.nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]

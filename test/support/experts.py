"""Seeded layers of experts in each checkpoint format, and the check of their results."""

import itertools
import math

import torch
from support.calls import E4M3, E8M0, FP4

from scaledmm.formats.rules import RULES
from scaledmm.importer.custom_ops.experts import experts
from scaledmm.reference.groups import read_experts

# The elements, the scales' type, and their blocks.
FORMATS = {
    "bfloat16": (torch.bfloat16, None, None, None),
    "fp8_tensor": (E4M3, torch.float32, None, None),
    "fp8_row": (E4M3, torch.float32, 1, None),
    "fp8_block": (E4M3, torch.float32, 128, 128),
    "mxfp8": (E4M3, E8M0, 1, 32),
    "mxfp4": (FP4, E8M0, 1, 32),
    "nvfp4": (FP4, E4M3, 1, 16),
}


def ends_of(sizes):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32)


class Experts(torch.nn.Module):
    """No two experts share a scale, a calibration or a bias."""

    def __init__(self, format, groups, n, k, rule=None, bias=False):
        super().__init__()
        random = torch.Generator().manual_seed(n * k)
        element, scale, self.block_rows, self.block_k = FORMATS[format]
        self.rule = rule

        def positive(*shape):
            return 0.25 + torch.rand(shape, generator=random) * 2

        if element == FP4:
            weight = torch.randint(256, (groups, n, k // 2), dtype=torch.uint8, generator=random).view(FP4)
        else:
            weight = torch.stack([torch.randn(n, k, generator=random).to(element) for _ in range(groups)])
        grid = math.ceil(n / (self.block_rows or n)), math.ceil(k / (self.block_k or k))
        tensors = {
            "weight": weight,
            "scales": scale and positive(groups, *grid).to(scale),
            "global_scale": positive(groups) if format == "nvfp4" else None,
            "bias": positive(groups, n).bfloat16() if bias else None,
            "calibration": positive(groups) / 64 if rule and RULES[rule].calibrated else None,
            "input_global_scale": positive(groups) if rule and format == "nvfp4" else None,
        }
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def arguments(self, x, ends):
        of_weight = self.scales, self.global_scale, self.bias, self.block_rows, self.block_k
        return x, self.weight, ends, *of_weight, self.rule, self.calibration, self.input_global_scale

    def forward(self, x, ends):
        return experts(*self.arguments(x, ends))

    def assert_right(self, got, x, ends, sum_error=0.0):
        errors = read_experts(*self.arguments(x, ends)).errors(got, sum_error)
        assert (errors <= 1).all(), f"{self.rule}, ends {ends.tolist()}: rows {(errors > 1).any(1).nonzero().tolist()}"


class Layers(torch.nn.ModuleList):
    """Several layers on the same rows, so that one compile serves them all."""

    def forward(self, x, ends):
        return tuple(layer(x, ends) for layer in self)

    def export(self, k):
        ends = ends_of([1] * len(self[0].weight))
        shapes = ({0: torch.export.Dim("rows")}, None)
        return torch.export.export(self, (torch.zeros(50, k, dtype=torch.bfloat16), ends), dynamic_shapes=shapes)

    def check(self, model, k, sizes, tail=0):
        x, ends = torch.randn(sum(sizes) + tail, k).bfloat16(), ends_of(sizes)
        for layer, got in zip(self, model(x, ends), strict=True):
            layer.assert_right(got, x, ends)

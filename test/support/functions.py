"""Modules whose methods are the functions of one model."""

from unittest import mock

import torch
from support import torchao_models
from torch.export import Dim

WIDTH = 64


def exported(method, *inputs, **options):
    """Export takes only a module's `forward`."""
    with mock.patch.object(method.__self__, "forward", method):
        return torch.export.export(method.__self__, inputs, **options)


class Memory(torch.nn.Module):
    """One quantised linear, and a matrix that `encode` changes, `decode` multiplies by, and `clear` only writes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torchao_models.quantise(torch.nn.Linear(WIDTH, WIDTH, bias=False).bfloat16(), "fp8_per_row")
        self.memory = torch.nn.Buffer(torch.randn(8, WIDTH))

    def encode(self, x):
        y = self.linear(x)
        self.memory.mul_(0.5).add_(y.float().mean(0))
        return y

    def decode(self, x):
        return self.linear(-x).float() @ self.memory.t(), self.memory

    def clear(self):
        self.memory.copy_(torch.ones(8, WIDTH))

    def programs(self):
        x, rows = torchao_models.activations(4, WIDTH), ({0: Dim("rows")},)
        programs = {method.__name__: exported(method, x, dynamic_shapes=rows) for method in (self.encode, self.decode)}
        return programs | {"clear": exported(self.clear)}

"""Modules whose methods are the functions of one model."""

import torch
from support import torchao_models
from torch.export import Dim

WIDTH = 64


class Method(torch.nn.Module):
    """Export takes only a module's `forward`."""

    def __init__(self, method):
        super().__init__()
        self.module, self.forward = method.__self__, method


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

    def exported(self):
        x, rows = torchao_models.activations(4, WIDTH), ({0: Dim("rows")},)
        programs = {name: torch.export.export(Method(getattr(self, name)), (x,), dynamic_shapes=rows) for name in CALLS}
        return programs | {"clear": torch.export.export(Method(self.clear), ())}


CALLS = ("encode", "decode")

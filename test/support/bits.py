"""Compiles many small functions as one model, and holds each to eager bit for bit."""

import torch
from support import expectations

import scaledmm

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Functions(torch.nn.Module):
    """Returns what each of a dict of functions makes of the same arguments."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, *args):
        return {name: function(*args) for name, function in self.functions.items()}


def compiled_and_eager(functions, *args, **options):
    model = Functions(functions)
    return scaledmm.compile(model, args, threads=1, **options)(*args), model(*args)


def every_value(dtype):
    """Each bit pattern of a type of one or two bytes."""
    return torch.arange(1 << 8 * dtype.itemsize).to(_INTEGERS[dtype.itemsize]).view(dtype)


def bits(tensor):
    return tensor.view(_INTEGERS[tensor.itemsize])


def assert_same_bits(got, expected, ignored=None):
    """Any NaN stands for any other."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    expectations.record(expected)
    wrong = bits(got) != bits(expected)
    if got.dtype.is_floating_point and got.dtype != torch.float4_e2m1fn_x2:
        wrong &= ~(got.float().isnan() & expected.float().isnan())
    if ignored is not None:
        wrong &= ~ignored
    places = wrong.nonzero()[:4].tolist()
    assert not places, f"{wrong.sum()} differ; at {places}: {bits(got)[wrong][:4]}, not {bits(expected)[wrong][:4]}"

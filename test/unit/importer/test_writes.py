"""A write is refused if its target is expanded, however it is spelled, and only then."""

import pytest
import torch

import scaledmm
from scaledmm.importer.exporting import export

X = torch.tensor([1.0, 2, 3])


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function((x * 1).expand(2, 3)) + 0


def traced(function):
    return export.trace(torch.export.export(Program(function), (X,))).exported.module()


def in_a_list(h):
    torch._foreach_add_([h[0], h[1]], 1)
    return h


def without_gradients(h):
    row = h[0]
    with torch.no_grad():
        row.add_(1)
    return h


def into_a_row(h):
    torch.mul(h[1].clone(), 2, out=h[0])
    return h


@pytest.mark.parametrize("function", [in_a_list, without_gradients, into_a_row])
def test_a_write_to_an_expanded_tensor_is_refused(function):
    with pytest.raises(scaledmm.UnsupportedProgramError, match="writes to an expanded tensor"):
        traced(function)


OTHERS = {
    "it is only read": lambda h: torch.mul(h, 2, out=torch.empty(2, 3)).add_(1),
    "a copy": lambda h: h[..., None, None].expand(2, 3, 2, 2).contiguous(memory_format=torch.channels_last).add_(1),
    "its shape changes": lambda h: h.unsqueeze_(0),
}


@pytest.mark.parametrize("function", OTHERS.values(), ids=OTHERS)
def test_other_writes_beside_one_give_eagers_result(function):
    assert torch.equal(traced(function)(X), Program(function)(X))

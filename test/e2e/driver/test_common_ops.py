"""The ops that models have around their matmuls compile with a dynamic batch, and give eager's results."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import scaledmm


class Activations(nn.Module):
    def forward(self, x):
        return F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x), F.glu(x), F.logsigmoid(x), x.expm1()


class Norms(nn.Module):
    def forward(self, x):
        return F.layer_norm(x, (16,)), F.rms_norm(x, (16,)), F.normalize(x, dim=-1), x.softmax(-1), x.logsumexp(-1)


class Moves(nn.Module):
    def forward(self, x):
        rows = torch.tensor([2, 0])
        return *x.chunk(2, -1), x.roll(1, 2), F.pad(x, (1, 2)), x[:, rows], x.index_copy(1, rows, x[:, :2]), x.tril()


MODULES = {
    "activations": Activations,
    "norms": Norms,
    "moves": Moves,
    "encoder": lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.Flatten()),
}


@pytest.mark.parametrize("name", MODULES)
def test_matches_eager(name):
    torch.manual_seed(0)
    module, x = MODULES[name]().eval(), torch.randn(5, 4, 16)
    model = scaledmm.compile(module, (x[:3],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.testing.assert_close(model(x), module(x))


def test_threads_can_compile_at_once():
    modules, x = [nn.Linear(4, 4) for _ in range(2)], torch.randn(1, 4)
    with ThreadPoolExecutor(len(modules)) as pool:
        models = list(pool.map(lambda module: scaledmm.compile(module, (x,), kernels="portable"), modules))
    torch.testing.assert_close([model(x) for model in models], [module(x) for module in modules])


def test_example_inputs_that_share_memory_are_separate_inputs():
    class Mixes(nn.Module):
        def forward(self, x, y, column):
            return x - 2 * y + column

    example, inputs = torch.ones(3), (torch.randn(3), torch.randn(3), torch.randn(3, 1))
    model = scaledmm.compile(Mixes(), (example, example, example[:, None]))
    torch.testing.assert_close(model(*inputs), Mixes()(*inputs))

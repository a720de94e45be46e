"""A call changes neither its caller's tensors nor the model's weights, and pays no copy for that unless it must."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.torchao_models import exported_mlp
from torch.export import Dim

import scaledmm
from scaledmm import targets
from scaledmm.cli.main import main


def assigned(x):
    y = x.clone()
    y[2:4] = 7
    return y


# Each has an input to itself: IREE copies one that has a second user.
UPDATES = (
    lambda x, i, v: x.scatter_add(0, i, v),
    lambda x, i, v: x.scatter(0, i, v),
    lambda x, i, v: x.index_put((i,), v),
    lambda x, i, v: x.index_put((i,), v, accumulate=True),
    lambda x, i, v: x.slice_scatter(v, 0, 1, 3),
    lambda x, i, v: x.select_scatter(v[0], 0, 1),
    lambda x, i, v: assigned(x),
    lambda x, i, v: assigned(x.view(-1, 2)),
    lambda x, i, v: x[1:].scatter(0, i, v) + 1,
    lambda x, i, v: x.sort()[0],
)


class Updates(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Buffer(torch.arange(10.0))

    def forward(self, xs, i, v):
        return [update(x, i, v) for update, x in zip(UPDATES, xs, strict=True)], self.weight.scatter_add(0, i, v)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_update_of_an_input_leaves_the_input(dynamic):
    torch.manual_seed(0)
    xs, rest = [torch.randn(10) for _ in UPDATES], (torch.tensor([1, 5]), torch.randn(2))
    sizes = ([{0: Dim.AUTO}] * (len(xs) - 2) + [None] * 2, None, None) if dynamic else None
    model = scaledmm.compile(Updates(), (xs, *rest), dynamic_shapes=sizes, threads=1)
    originals = [x.clone() for x in xs]
    for _ in range(2):
        results = model(xs, *rest)
        torch.testing.assert_close(xs, originals, rtol=0, atol=0)
        torch.testing.assert_close(results, Updates()(originals, *rest))


def test_an_input_that_is_only_read_is_not_copied(tmp_path):
    scaledmm.save_program(exported_mlp("fp8_per_row", dynamic=True), tmp_path / "mlp.pt2")
    assert main(["compile", str(tmp_path / "mlp.pt2"), "-o", str(tmp_path / "mlp"), "--dump-dir", str(tmp_path)]) == 0
    flags = ["--iree-input-type=torch", "--compile-to=stream", *targets.resolve("cpu").iree_flags]
    command = [Path(sys.executable).with_name("iree-compile"), tmp_path / "6-iree.mlir", *flags]
    stream = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "stream.cmd.dispatch" in stream and "stream.cmd.copy" not in stream

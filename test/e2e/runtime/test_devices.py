"""A device with memory of its own: Vulkan, which lavapipe provides without a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.export import Dim

import scaledmm


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.arange(8.0))

    def forward(self, x):
        return x * self.gain + 1


X = torch.arange(24.0).reshape(3, 8)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("vulkan")
    scaledmm.compile(Step(), (X,), dynamic_shapes=({0: Dim("rows")},), target="vulkan").save(path)
    return path


@pytest.fixture
def model(vulkan, saved):
    return scaledmm.load(saved)


@pytest.mark.parametrize("rows", [0, 3])
def test_tensors_stay_on_the_device_between_calls(model, rows):
    x = X[:rows].clone()
    assert torch.equal(model(x), Step()(x))
    given, expected = model.to_device(x), Step()(Step()(x))
    x += 1
    result = model(model(given))
    assert not isinstance(result, torch.Tensor) and result.shape == (rows, 8)
    assert torch.equal(result.to_host(), expected)
    np.testing.assert_array_equal(model(model.to_device(x.numpy())).to_host(), Step()(x).numpy(), strict=True)


def test_tensors_on_the_device_are_checked_too(model):
    with pytest.raises(scaledmm.InputError, match=r"x.shape\[1\] is 4"):
        model(model.to_device(X[:, :4]))
    with pytest.raises(scaledmm.InputError, match="is not a float32 tensor"):
        model(model.to_device(X.int()))
    with pytest.raises(scaledmm.InputError, match="to_device takes"):
        model.to_device([1.0])


def test_a_missing_driver_is_exit_status_3(saved, tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    script = "import sys; from scaledmm.cli.main import main; sys.exit(main(sys.argv[1:]))"
    nothing = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    command = [sys.executable, "-c", script, "run", saved, "--input", "x.npy", "-o", "y.npy"]
    done = subprocess.run(command, cwd=tmp_path, env={**os.environ, **nothing}, capture_output=True, text=True)
    assert done.returncode == 3 and "needs vulkan, but no such device was found" in done.stderr

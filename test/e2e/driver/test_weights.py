"""Weights stay out of the module, reach the kernels as constants, and are stored once."""

import json

import pytest
import safetensors
import torch
import torch.nn.functional as F
from support.calls import Matmuls, assert_within_bound, draw

import scaledmm

ROW_WISE = F.ScalingType.RowWise


def stored_bytes(folder):
    with safetensors.safe_open(folder / "weights.safetensors", "pt") as file:
        return sum(file.get_tensor(name).nbytes for name in file.keys())  # noqa: SIM118


@pytest.mark.parametrize(("kernels", "swizzle"), [("tuned", 0), ("portable", 1)])
def test_no_weight_is_in_the_module_or_stored_twice(kernels, swizzle, tmp_path):
    call = draw("mxfp4", 4, 1024, 2048, swizzle=swizzle)
    module = Matmuls([call])
    scaledmm.compile(module.export(), kernels=kernels).save(tmp_path / "model")
    weight_bytes = call.b.nbytes + call.scale_b[0].nbytes
    assert (tmp_path / "model/module.vmfb").stat().st_size < weight_bytes / 8
    assert weight_bytes <= stored_bytes(tmp_path / "model") <= 1.05 * weight_bytes
    assert_within_bound(scaledmm.load(tmp_path / "model")(*module.inputs())[0], call)


class QuantisesItsWeight(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(64, 128))

    def forward(self, a, a_scale):
        scale = self.weight.abs().amax(1, keepdim=True) / 448
        b = (self.weight / scale).to(torch.float8_e4m3fn)
        return F.scaled_mm(a, b.t(), a_scale, ROW_WISE, scale.t(), ROW_WISE, output_dtype=torch.float32)


def test_what_a_program_computes_from_weights_is_computed_once(tmp_path):
    call, module = draw("rowwise", 3, 64, 128), QuantisesItsWeight()
    inputs = call.a, call.scale_a[0]
    model = scaledmm.compile(module, inputs)
    model.save(tmp_path / "model")
    assert stored_bytes(tmp_path / "model") < module.weight.nbytes / 3
    torch.testing.assert_close(model(*inputs), module(*inputs).detach(), atol=1e-4, rtol=1e-5)


class Derives(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(16.0).reshape(4, 4))

    def forward(self, x):
        chained = self.weight
        for _ in range(300):
            chained = -chained
        return x @ self.weight, x @ (2 * self.weight).t(), x * chained, x * self.weight.max().item()


def test_each_value_made_from_one_weight_is_its_own():
    module, x = Derives(), torch.eye(4)
    torch.testing.assert_close(scaledmm.compile(module, (x,))(x), module(x))


@pytest.mark.parametrize(
    ("table", "message"), [(torch.ones(4, 3), "index 7 is out of bounds"), (torch.ones(8, 3).to_sparse(), "dense")]
)
def test_a_constant_that_cannot_be_computed_is_refused(table, message):
    class LooksUp(torch.nn.Module):
        def forward(self, x):
            return x + self.table.to_dense()[torch.tensor([7])]

    module = LooksUp()
    module.register_buffer("table", table)
    with pytest.raises(scaledmm.UnsupportedProgramError, match=message):
        scaledmm.compile(module, (torch.ones(3),))


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Embedding(64, 64), torch.nn.Embedding(64, 64)
        self.second.weight = self.first.weight
        self.register_buffer("mask", torch.arange(64) % 3 == 0, persistent=False)
        self.offset = torch.tensor(2.0)

    def forward(self, ids):
        return torch.where(self.mask, self.first(ids), self.second(ids + 1) + self.offset)


def test_tied_non_persistent_and_plain_tensors(tmp_path):
    module, ids = Tied(), torch.tensor([3, 62])
    model = scaledmm.compile(module, (ids,))
    model.save(tmp_path / "model")
    assert torch.equal(model(ids), module(ids))
    assert stored_bytes(tmp_path / "model") < 1.1 * module.first.weight.nbytes


def test_names_in_any_script_stay_text(tmp_path):
    name, call = "слой 'один' 層 100%", draw("rowwise", 3, 16, 32)

    class Named(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.add_module(name, Matmuls([call]))

        def forward(self, a, a_scale):
            return getattr(self, name)(a, a_scale)[0]

    folder = tmp_path / "модель 'one'"
    scaledmm.compile(Named(), (call.a, call.scale_a[0])).save(folder)
    assert_within_bound(scaledmm.load(folder)(call.a, call.scale_a[0]), call)
    assert json.loads((folder / "manifest.json").read_bytes())["calls"][0]["layer"].startswith(name)


def test_weights_without_data_are_refused():
    with pytest.raises(scaledmm.InputError, match="has no data"):
        scaledmm.compile(torch.nn.Embedding(4, 4, device="meta"), (torch.zeros(1, dtype=torch.long, device="meta"),))

"""What whole models need beyond single matmuls: weight-only configs, shared quantisers, and a warning."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import torchao_models
from torch import nn
from torchao import quantization
from torchao.prototype import mx_formats
from transformers.pytorch_utils import Conv1D

import scaledmm
from scaledmm import targets
from scaledmm.cli.main import main


class Dequantising(nn.Module):
    """torchao has no weight-only config for MX. `spoil` changes the weight after its scales."""

    def __init__(self, spoil=lambda weight: weight):
        super().__init__()
        packed = mx_formats.mx_tensor.MXTensor.to_mx(torch.randn(64, 64).bfloat16(), torch.float4_e2m1fn_x2)
        self.weight, self.spoil = nn.Parameter(packed, requires_grad=False), spoil

    def forward(self, x):
        return F.linear(x, self.spoil(self.weight.dequantize(x.dtype))) / 8


def test_weight_only_linears_and_addmm_get_tuned_kernels():
    torch.manual_seed(0)
    configs = quantization.Float8WeightOnlyConfig(), mx_formats.NVFP4WeightOnlyConfig()
    linears = [nn.Linear(64, 64).bfloat16() for _ in configs]
    with scaledmm.emulate():
        for linear, config in zip(linears, configs, strict=True):
            quantization.quantize_(linear, config)
    spoiled = Dequantising(lambda weight: weight.roll(1, 0))
    model = nn.Sequential(*linears, Dequantising(), spoiled, Conv1D(64, 64).bfloat16()).requires_grad_(False)
    report = scaledmm.verify(model, (torch.randn(2, 5, 64).bfloat16(),))
    assert report.ok, report
    rows = [row for row in report.rows if row.kind == "matmul"]
    formats = [f"{name} weight-only" for name in ("RowWise", "NVFP4", "MXFP4")]
    assert [row.recipe for row in rows] == [*formats, "unquantised", "unquantised"]
    assert [bool(re.fullmatch(r"\S+ (f32|bf16)", row.kernel)) for row in rows] == [True, True, True, False, True]


class Projections(nn.ModuleList):
    def forward(self, x):
        return [linear(x) for linear in self]


def test_linears_that_share_an_input_quantise_it_once(tmp_path):
    x = torch.randn(1, 5, 64).bfloat16()  # torchao takes a row's largest value over a batch of 1 as well
    model = torchao_models.quantise(Projections(nn.Linear(64, n) for n in (64, 32, 32)).bfloat16(), "fp8_per_row", x)
    program = torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    scaledmm.save_program(program, tmp_path / "qkv.pt2")
    assert main(["compile", str(tmp_path / "qkv.pt2"), "-o", str(tmp_path / "qkv"), "--dump-dir", str(tmp_path)]) == 0
    flags = ["--iree-input-type=torch", "--compile-to=stream", *targets.resolve("cpu").iree_flags]
    command = [Path(sys.executable).with_name("iree-compile"), tmp_path / "6-iree.mlir", *flags]
    stream = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    launches = re.findall(r"stream.cmd.dispatch @scaledmm_(prepare|multiply)", stream)
    assert launches == ["prepare", "multiply", "multiply", "multiply"]
    torch.testing.assert_close(scaledmm.load(tmp_path / "qkv")(x), model(x))


def test_only_a_program_without_a_quantised_matmul_is_warned_of():
    with pytest.warns(UserWarning, match="no quantised matmul.*quantize_") as caught:
        scaledmm.compile(nn.Linear(8, 8), (torch.ones(1, 8),))
    assert __file__ in [warning.filename for warning in caught]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no quantised matmul")
        scaledmm.compile(torchao_models.exported_mlp("fp8_per_row", width=32))

"""Emitted TOSA does nothing twice, and its matmuls still come back with their tuned kernels."""

import json
import re
from collections import Counter

import pytest
import torch
from support import torchao_models, transformer_models
from support.mx_layers import Each

import scaledmm
from scaledmm import targets
from scaledmm.cli.main import main
from scaledmm.core.options import Options
from scaledmm.driver import emitting
from scaledmm.formats import rules
from scaledmm.ir.bindings import mlir, new_context, run_passes, within
from scaledmm.lowering.describing import quantised


def emitted(module, *inputs, **options):
    return emitting.to_tosa(torch.export.export(module, inputs), Options(targets.resolve("cpu"), **options)).text


def counted(text):
    return Counter(re.findall(r'"tosa\.(\w+)"\(', text))


def working(text):
    return sum(count for name, count in counted(text).items() if not name.startswith("const"))


def after_upstream(text, *passes):
    with within(new_context()):
        run_passes(module := mlir.Module.parse(text), *passes)
        return module.operation.get_asm(print_generic_op_form=True)


def linears(count, recipe):
    torch.manual_seed(0)
    x, module = torchao_models.activations(4, 64), Each(torch.nn.Linear(64, 32) for _ in range(count)).bfloat16()
    return torchao_models.quantise(module, recipe, x), x


def fused(text, folder, capsys):
    """For each matmul of the file, whether it comes back as its layer, and its kernel holds its quantiser."""
    (folder / "m.mlir").write_text(text)
    capsys.readouterr()
    assert main(["inspect", str(folder / "m.mlir"), "--json"]) == 0
    calls = json.loads(capsys.readouterr().out)["calls"]
    return [call["layer"] == str(index) and "fused quantiser" in call["kernel"] for index, call in enumerate(calls)]


def test_linears_share_a_quantiser_and_an_edit_of_it_reaches_each(tmp_path, capsys):
    module, x = linears(3, "mxfp8")
    text = emitted(module, x)
    assert [counted(text)[name] for name in ("reduce_max", "cast_to_block_scaled", "matmul_t_block_scaled")] == [
        1,
        1,
        3,
    ]
    assert fused(text, tmp_path, capsys) == [True] * 3
    assert fused(text.replace('"tosa.abs"', '"tosa.ceil"', 1), tmp_path, capsys) == [False] * 3
    assert fused('"tosa.sub"'.join(text.rsplit('"tosa.add"', 1)), tmp_path, capsys) == [True, True, False]


def test_a_scale_never_stands_for_a_constant_of_the_quantiser():
    """An edit of an argument keeps the checksum whole, so it must change nothing else."""

    class Calibrated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.scale = torch.ones(32, 32).to(torch.float8_e4m3fn), torch.ones(1, 1)

        def forward(self, x):
            elements, scale = torch.ops.scaledmm.quantise(x, "modelopt.fp8_static", self.scale)
            return torch._scaled_mm(elements, self.weight.t(), scale, self.scale, out_dtype=x.dtype)

    text = emitted(Calibrated(), torch.ones(2, 32))
    assert text.count("dense<1.000000e+00> : tensor<1x1x1xf32>") == 2


def test_with_tosas_cast_a_linear_is_a_few_ops(tmp_path, capsys, monkeypatch):
    module, x = linears(1, "mxfp4")
    saved, output = str(tmp_path / "m.pt2"), tmp_path / "out.mlir"
    scaledmm.save_program(torch.export.export(module, (x,)), saved)
    assert main(["compile", saved, "--emit", "tosa", "--tosa-cast", "-o", str(output)]) == 0
    assert working(output.read_text()) <= 10 and fused(output.read_text(), tmp_path, capsys) == [True]
    assert main(["verify", saved, "--tosa-cast"]) == 0
    monkeypatch.setattr(quantised, "in_one_cast", lambda name: name)  # torchao's rule gives other values
    assert main(["verify", saved, "--tosa-cast"]) == 1
    assert main(["compile", saved, "--emit", "tosa", "--tosa-cast", "--matmuls-only", "-o", str(output)]) == 2


def test_only_mx_has_a_rule_of_tosas():
    assert rules.in_one_cast("compressed-tensors.mxfp8") == "tosa.float8_e4m3fn"
    assert rules.in_one_cast("torchao.nvfp4") == "torchao.nvfp4"


@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_from_quantize_is_a_few_ops(bias):
    module = scaledmm.quantize(torch.nn.Sequential(torch.nn.Linear(64, 32, bias)).bfloat16(), "mxfp8")
    text = emitted(module, torch.ones(2, 4, 64, dtype=torch.bfloat16))
    assert working(text) <= 10 and counted(text)["cast_to_block_scaled"] == 1


@pytest.mark.parametrize("tool", ["scaledmm", "torchao"])
@pytest.mark.parametrize("name", ["smollm2", "minilm"])
@pytest.mark.always("scaledmm")
def test_upstream_finds_little_to_take_out(name, tool):
    module, inputs = transformer_models.unquantised(name)
    text = emitted((scaledmm.quantize if tool == "scaledmm" else torchao_models.quantise)(module, "mxfp8"), *inputs)
    before, after = counted(text), counted(after_upstream(text, "cse", "canonicalize", "cse"))
    assert after.total() > 0.95 * before.total(), before - after


def test_upstreams_canonicalize_still_changes_results():
    """Once this fails, `shorten_moves` may give way to it."""
    text = """func.func @main(%x: tensor<1xf32>) -> tensor<1xf32> {
      %zero = "tosa.const"() {values = dense<0.0> : tensor<1xf32>} : () -> tensor<1xf32>
      %shift = "tosa.const"() {values = dense<0> : tensor<1xi8>} : () -> tensor<1xi8>
      %y = "tosa.mul"(%x, %zero, %shift) : (tensor<1xf32>, tensor<1xf32>, tensor<1xi8>) -> tensor<1xf32>
      return %y : tensor<1xf32>
    }"""
    assert "mul" not in counted(after_upstream(text, "canonicalize"))

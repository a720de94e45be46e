"""TOSA that is edited after the stage `tosa` runs as it is written. Each edit here negates a result."""

import json

import pytest
import torch
from support import torchao_models
from support.calls import E4M3, FP8, Matmuls, assert_within_bound, draw
from support.grouped_calls import GroupedLayer, draw_grouped

import scaledmm
from scaledmm.cli.main import main
from scaledmm.driver import passes
from scaledmm.importer.dialect import mlir_text
from scaledmm.ir import dialect, tosa, tosa_checksums
from scaledmm.ir.program import before, operands

EDITED = "portable (its TOSA was edited, and is lowered as written)"


def negate_operand(operation):
    (value,) = operands(operation)
    with before(operation):
        operation.operands[0] = tosa.mul(value, tosa.const(-1, tosa.unit_type(value))).raw


def in_functions(program):
    for function in tosa_checksums.sealed_functions(program):
        negate_operand(list(function.regions[0].blocks[0].operations)[-1].operation)


def after_the_first_call(program):
    negate_operand(program.operations(dialect.FROM_TOSA)[0])


@pytest.fixture
def compiled(tmp_path, monkeypatch, capsys):
    """Gives the model and its kernels. The compile goes on from the edited text."""

    def compiled(exported, edit):
        def edit_text(program):
            edit(program)
            text = mlir_text.printed(program, locations=True)
            program.module = mlir_text.parse(text, "edited.mlir").module

        monkeypatch.setitem(passes.STAGES, "tosa", (*passes.STAGES["tosa"], passes.Pass("edit", edit_text, "")))
        scaledmm.save_program(exported, tmp_path / "m.pt2")
        assert main(["compile", str(tmp_path / "m.pt2"), "-o", str(tmp_path / "model")]) == 0
        capsys.readouterr()
        assert main(["inspect", str(tmp_path / "model"), "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        rows = [*report["calls"], *report.get("grouped_matmul", ())]
        return scaledmm.load(tmp_path / "model"), [row["kernel"] for row in rows]

    return compiled


def test_an_edited_function_keeps_its_boundary(compiled):
    calls = [draw("mxfp4", 5, 7, 80, bias=torch.bfloat16), draw("rowwise", 3, 7, 33, a=FP8[3], b=E4M3)]
    model, kernels = compiled((module := Matmuls(calls)).export(), in_functions)
    assert kernels == [EDITED] * 2
    for got, call in zip(model(*module.inputs()), calls, strict=True):
        assert_within_bound(-got, call)


def test_an_edit_beside_one_call_leaves_the_other_its_tuned_kernel(compiled):
    calls = [draw("mxfp8", 5, 8, 64)] * 2
    model, kernels = compiled((module := Matmuls(calls)).export(), after_the_first_call)
    assert kernels[0] == EDITED and "portable" not in kernels[1]
    first, second = model(*module.inputs())
    assert_within_bound(-first, calls[0])
    assert_within_bound(second, calls[1])


@pytest.mark.parametrize("recipe", ["fp8_per_row", "mxfp4", "nvfp4"])
@pytest.mark.always("mxfp4")
def test_the_function_holds_the_quantiser(compiled, recipe):
    x = torchao_models.activations(6, 128)
    linear = torchao_models.quantise(torchao_models.float_mlp(64)[2:], recipe, x)
    model, kernels = compiled(
        torch.export.export(linear, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)), in_functions
    )
    assert kernels == [EDITED]
    with scaledmm.emulate():
        expected = linear(x)
    torch.testing.assert_close(-model(x), expected, atol=2**-7, rtol=2**-7)


def test_the_function_of_a_grouped_matmul_gets_each_rows_scales(compiled):
    call = draw_grouped("mxfp4", "M", [3, 0, 6], tail=2)
    layer = GroupedLayer(call, constant=True)
    exported = torch.export.export(layer, (layer.inputs(call),), dynamic_shapes=(layer.dynamic_shapes(),))
    model, kernels = compiled(exported, in_functions)
    assert kernels == [EDITED]
    call.assert_right(-model(layer.inputs(call)))

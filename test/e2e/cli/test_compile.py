from dataclasses import replace

import pytest
import safetensors.torch
import torch
from support.calls import Matmuls, assert_within_bound, draw

import scaledmm
from scaledmm.cli.main import main

CALL = draw("mxfp4", 5, 48, 96, bias=torch.bfloat16)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Saves a program of some calls as m.pt2, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return lambda *calls, **options: scaledmm.save_program(Matmuls(calls, **options).export(), "m.pt2")


def test_compile_then_run(saved, tmp_path):
    saved(CALL)
    assert main(["compile", "m.pt2", "-o", "model", "--dump-dir", "dumps"]) == 0
    safetensors.torch.save_file({"inputs_0": CALL.a, "inputs_1": CALL.scale_a[0]}, "in.safetensors")
    assert main(["run", "model", "--input", "in.safetensors", "-o", "out.safetensors"]) == 0
    assert_within_bound(safetensors.torch.load_file("out.safetensors")["output_0"], CALL)
    assert "torch.aten._scaled_mm_v2" in (tmp_path / "dumps/1-torch.mlir").read_text()
    assert list((tmp_path / "dumps").glob("*.s"))


def test_no_command_replaces_a_file_of_another_kind_or_an_edited_dump(saved, tmp_path, capsys):
    saved(CALL)
    safetensors.torch.save_file({"inputs_0": CALL.a, "inputs_1": CALL.scale_a[0]}, "in.safetensors")
    safetensors.torch.save_file({"trained": CALL.a}, "mine.safetensors")
    dump = ["compile", "m.pt2", "-o", "model", "--dump-dir", "dumps"]
    run, emit = ["run", "model", "--input", "in.safetensors", "-o"], ["compile", "m.pt2", "--emit", "torch", "-o"]
    for command in dump, [*run, "out.npz"], [*emit, "out.txt"]:
        assert [main(command), main(command)] == [0, 0]

    def assert_kept(command, path):
        before = path.read_bytes()
        assert main(command) == 2 and path.read_bytes() == before
        assert f"{path.name} " in capsys.readouterr().err

    for command in run, emit:
        assert_kept([*command, "mine.safetensors"], tmp_path / "mine.safetensors")
    for edited in next((tmp_path / "dumps").glob("*.s")), tmp_path / "dumps/1-torch.mlir":
        edited.write_text("edited")
        assert_kept(dump, edited)


def test_portable_kernels_compile_the_tosa(saved, tmp_path):
    saved(CALL)
    assert main(["compile", "m.pt2", "-o", "model", "--kernels", "portable", "--dump-dir", "dumps"]) == 0
    assert "tosa.matmul_t_block_scaled" in (tmp_path / "dumps/5-kernels.mlir").read_text()
    assert_within_bound(scaledmm.load("model")(CALL.a, CALL.scale_a[0])[0], CALL)


def test_emitted_torch_has_one_op_and_compiles_again(saved, tmp_path):
    saved(CALL, constant="", form="legacy")
    assert main(["compile", "m.pt2", "-o", "m.mlir", "--emit", "torch"]) == 0
    text = (tmp_path / "m.mlir").read_text()
    assert text.count("aten._scaled_mm") == text.count("aten._scaled_mm_v2") == 1
    result = scaledmm.compile("m.mlir")(*Matmuls([CALL], constant="").inputs())
    assert_within_bound(result, CALL)


@pytest.mark.parametrize(
    ("call", "arguments", "status", "message"),
    [
        (replace(CALL, scale_a=[CALL.scale_a[0][:100]]), [], 2, "layer 'layers.0'"),
        (replace(CALL, bias=CALL.bias.double()), [], 3, "layer 'layers.0'"),
        (CALL, ["--target", "abacus"], 2, "unknown target"),
        (CALL, ["--matmuls-only"], 2, "only with --emit tosa"),
        (CALL, ["--quantize", "fp8"], 2, "only to a checkpoint"),
        (CALL, ["--emit", "torch", "-o", "m.pt2"], 2, "the source itself"),
    ],
)
def test_a_failure_is_one_line_and_a_status(saved, tmp_path, capsys, call, arguments, status, message):
    saved(call)
    assert main(["compile", "m.pt2", "-o", "model", *arguments]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["m.pt2"]


def test_a_files_suffix_may_be_in_capitals(saved, tmp_path):
    saved(CALL, constant="")
    (tmp_path / "m.pt2").rename("M.PT2")
    assert main(["compile", "M.PT2", "-o", "M.MLIR", "--emit", "torch"]) == 0
    assert [call.recipe for call in scaledmm.check("M.MLIR")] == ["MXFP4"]
    assert main(["inspect", "M.MLIR"]) == 0

import json
import re

import pytest
from support.calls import Matmuls, draw
from support.specs import function, recorded
from support.torchao_models import exported_mlp

import scaledmm
from scaledmm.cli.main import main


@pytest.fixture
def inspect(capsys):
    def run(*arguments):
        status = main(["inspect", *map(str, arguments)])
        output, errors = capsys.readouterr()
        return status, json.loads(output) if "--json" in arguments else output + errors

    return run


def mlir_file(folder, *names):
    file = folder / "calls.mlir"
    file.write_text("".join(function(recorded(name), name) for name in names))
    return file


def test_refused_calls_stand_among_the_others_with_their_reasons(inspect, tmp_path):
    file = mlir_file(tmp_path, "bias_int32", "mxfp4_k256", "block_128x128_without_l4")
    status, report = inspect(file, "--json", "--kernels", "portable")
    assert status == 2
    assert [(call["recipe"], call["k"], call["verdict"], call["kernel"]) for call in report["calls"]] == [
        ("TensorWise", 64, "unsupported", ""),
        ("MXFP4", 256, "valid", "portable"),
        ("1x128/128x128", 640, "invalid", ""),
    ]
    _, text = inspect(file, "--kernels", "portable")
    assert re.search(r"calls\.mlir:\d+ +MXFP4 +128 +128 +256 +32_4_4 +valid +portable\n", text)
    assert re.search(r"calls\.mlir:\d+: R9: scale_b is \[5, 2\]", text)


@pytest.mark.parametrize(("name", "status"), [("rowwise", 0), ("bias_int32", 3), ("k_mismatch", 2)])
def test_the_exit_status_is_that_of_a_compile(inspect, tmp_path, name, status):
    assert inspect(mlir_file(tmp_path, name))[0] == status


def test_a_call_whose_result_is_unused_is_shown(inspect, tmp_path):
    file = mlir_file(tmp_path, "rowwise")
    file.write_text(re.sub(r"return .*", "return", re.sub(r"\) -> \S+ \{", ") {", file.read_text())))
    assert [call["recipe"] for call in inspect(file, "--json")[1]["calls"]] == ["RowWise"]


def test_a_torchao_model_has_its_layers_and_each_targets_kernels(inspect, tmp_path):
    scaledmm.save_program(exported_mlp("mxfp8"), tmp_path / "mlp.pt2")
    on_cpu, on_gpu = (inspect(tmp_path / "mlp.pt2", "--json", "--target", name)[1] for name in ("cpu", "rocm:gfx950"))
    assert on_gpu["target"] == "rocm:gfx950"
    assert len({call["layer"] for call in on_cpu["calls"]} - {""}) == len(on_cpu["calls"]) > 1
    for here, there in zip(on_cpu["calls"], on_gpu["calls"], strict=True):
        assert (here["recipe"], here["verdict"]) == (there["recipe"], there["verdict"]) == ("MXFP8", "valid")
        assert here["kernel"] != there["kernel"]


def test_a_compiled_folder_shows_what_its_source_promised(inspect, tmp_path):
    program = Matmuls([draw("mxfp4", 5, 48, 64)]).export(dynamic_m=True)
    scaledmm.save_program(program, tmp_path / "source.pt2")
    scaledmm.compile(program).save(tmp_path / "model")
    (promised,), (kept,) = (inspect(tmp_path / name, "--json")[1]["calls"] for name in ("source.pt2", "model"))
    assert kept.items() <= promised.items()
    assert (kept["layer"], kept["m"], kept["n"], kept["k"]) == ("layers.0", None, 48, 64)
    status, text = inspect(tmp_path / "model")
    assert status == 0
    assert re.search(r"layers\.0 +MXFP4 +\? +48 +64 ", text)
    assert re.search(r"outputs +output_0: ", text)
    assert text.splitlines()[-1].startswith("iree-run-module ")
    status, text = inspect(tmp_path / "model", "--target", "h100")
    assert status == 2
    assert "compiled already; --target" in text

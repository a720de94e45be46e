import re

import pytest
import torch
from safetensors.torch import save_file
from support.torchao_models import activations, exported_mlp

import scaledmm
from scaledmm.cli.main import main


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("bench"), exported_mlp("mxfp4", width=64, dynamic=True)
    scaledmm.save_program(program, folder / "mlp.pt2")
    scaledmm.compile(program).save(folder / "mlp")
    save_file({"input": activations(7, 64)}, folder / "x.safetensors")
    return folder


def test_a_program_is_timed_by_layer_and_whole_beside_eager(files, capsys):
    threads = torch.get_num_threads()
    assert main(["bench", str(files / "mlp.pt2"), "--input", str(files / "x.safetensors"), "--threads", "1"]) == 0
    torch.set_num_threads(threads)
    matmuls, others, totals, summary = (table.splitlines() for table in capsys.readouterr().out.split("\n\n"))
    (_, first, second), (whole, eager) = matmuls, summary
    assert [row.split()[:2] for row in others[1:]] == [["1", "activation"]]
    times = {kind: float(time) for kind, time, _ in (re.split("  +", row) for row in totals[1:])}
    assert times.keys() == {"matmul", "activation", "left over"}
    assert sum(times.values()) == pytest.approx(float(whole.split()[4]), abs=0.003)
    assert re.fullmatch(r"0 .* 7x128x64 .*fused quantiser( +\d+\.\d+){3}", first)
    assert re.fullmatch(r"2 .* 7x64x128 .*fused quantiser( +\d+\.\d+){3}", second)
    assert re.fullmatch(r"The whole model takes \d+\.\d+ ms on cpu:\S+, with 1 thread\.", whole)
    assert eager.startswith("Eager takes")


def test_a_compiled_model_is_timed_whole(files, capsys):
    assert main(["bench", str(files / "mlp"), "--threads", "2"]) == 0
    assert "with 2 threads" in capsys.readouterr().out


def test_options_of_a_compile_are_refused_for_a_compiled_model(files, capsys):
    assert main(["bench", str(files / "mlp"), "--kernels", "portable"]) == 2
    assert "compiled already" in capsys.readouterr().err

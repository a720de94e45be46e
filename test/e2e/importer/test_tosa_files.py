"""Serialised TOSA, in and out."""

import numpy as np
import pytest
from support.tosa_graphs import FP4, MXINT8, Graph

import scaledmm
from scaledmm.cli.main import main
from scaledmm.importer.tosa import arm_tools


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """By Arm's translator alone, which gives MXINT8 back as `mxi8`. It names the older release that ExecuTorch uses."""
    graph, file = Graph(), tmp_path_factory.mktemp("tosa") / "graph.tosa"
    expected = [graph.matmul(graph.operand(e, 1, 3), graph.operand(e, 1, 5, constant=True)) for e in (FP4, MXINT8)]
    arm_tools.call("tosa-translate", "--serialize", "-o", file, text=graph.text())
    data, (ours, older) = file.read_bytes(), (np.int32([2026, month]).tobytes() for month in (11, 5))
    assert ours in data
    file.write_bytes(data.replace(ours, older))
    arrays = [array if array.dtype == np.int8 else array.view(np.uint8) for array in graph.arrays]
    return file, arrays, expected


def test_a_file_goes_in_and_out_and_in_again(written, tmp_path, capsys):
    file, arrays, expected = written
    again = tmp_path / "Again.TOSA"
    for _ in range(2):  # the second replaces the first
        assert main(["compile", str(file), "--emit", "tosa", "-o", str(again)]) == 0
    assert again.read_bytes()[4:8] == b"TOSA" and "// TOSA written by scaledmm" in capsys.readouterr().out
    assert main(["inspect", str(again)]) == 0
    assert "MXFP4" in (shown := capsys.readouterr().out) and "portable" not in shown
    for got, (exact, magnitude) in zip(scaledmm.compile(again, threads=1)(*arrays), expected, strict=True):
        assert (abs(got - exact) <= 2**-18 * magnitude).all()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) // 2], "it is damaged"),
        (lambda data: data.replace(b"TosaInput_0", b"TosaInput_9", 1), "it is damaged"),
        (lambda data: b"", "is not serialised TOSA"),
        (lambda data: b"func.func @main() { return }", "name it bad.mlir"),
    ],
)
def test_a_damaged_file_is_named(written, tmp_path, damage, cause):
    (tmp_path / "bad.tosa").write_bytes(damage(written[0].read_bytes()))
    with pytest.raises(scaledmm.InputError, match=cause):
        scaledmm.compile(tmp_path / "bad.tosa")


def test_what_cannot_be_written_leaves_the_file(written, tmp_path, monkeypatch, capsys):
    source, output = str(written[0]), tmp_path / "out.tosa"
    output.write_bytes(old := written[0].read_bytes())
    for flags, status, cause in [
        (["--emit", "torch"], 2, "can hold only TOSA"),
        (["--emit", "tosa", "--matmuls-only"], 3, "holds one function"),
    ]:
        assert main(["compile", source, *flags, "-o", str(output)]) == status
        assert cause in capsys.readouterr().err
    monkeypatch.setattr(arm_tools.shutil, "which", lambda *_, **__: None)
    for command in ["inspect", source], ["compile", source, "--emit", "tosa", "-o", str(output)]:
        assert main(command) == 2
        assert "install scaledmm[tosa]" in capsys.readouterr().err
    assert output.read_bytes() == old

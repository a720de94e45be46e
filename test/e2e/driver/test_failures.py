"""Each way that a compile can fail gives its own exception, and says where."""

import inspect
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import torchao_models
from support.calls import Matmuls, draw

import scaledmm
from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.driver import iree_compile, pipeline
from scaledmm.importer.dialect import mlir_text


@pytest.fixture(autouse=True)
def without_cache(monkeypatch):
    """A module from the cache would need no compiler."""
    monkeypatch.setenv("SCALEDMM_CACHE_GB", "0")
    monkeypatch.setenv("SCALEDMM_CACHE_DIR", "/dev/null/none")


class Decomposes(torch.nn.Module):
    def forward(self, x):
        return torch.linalg.qr(x)[0]


def stand_in_compiler(folder, script):
    path = folder / "compiler"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_an_unsupported_op_is_named_with_its_layer_and_line():
    with pytest.raises(scaledmm.UnsupportedProgramError) as caught:
        scaledmm.compile(torch.nn.Sequential(torch.nn.ReLU(), Decomposes()), (torch.ones(3, 3),))
    line = inspect.getsourcelines(Decomposes.forward)[1] + 1
    assert f"layer '1' ({__file__}:{line})" in str(caught.value)
    assert "linalg_qr" in str(caught.value)


def test_a_call_that_tracing_refuses_is_invalid():
    class Mismatched(torch.nn.Module):
        def forward(self, a, b, scale):
            return F.scaled_mm(a, b.t(), scale, F.ScalingType.TensorWise, scale, F.ScalingType.TensorWise)

    a, b = (torch.ones(16, k).to(torch.float8_e4m3fn) for k in (16, 32))
    with pytest.raises(scaledmm.InvalidProgramError, match=r"test_failures\.py:\d+: PyTorch refuses"):
        scaledmm.compile(Mismatched(), (a, b, torch.ones(())))


def test_a_program_that_cannot_be_traced_is_unsupported():
    class Branches(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(scaledmm.UnsupportedProgramError, match=r"test_failures\.py:\d+: torch.export cannot trace"):
        scaledmm.compile(Branches(), (torch.ones(2),))


def test_a_valid_call_whose_rows_depend_on_data_is_not_called_invalid():
    class Routes(torch.nn.Module):
        def forward(self, a, chosen):
            rows = a[torch.where(chosen)[0]].to(torch.float8_e4m3fn)
            b = a.to(torch.float8_e4m3fn).t()
            return torch._scaled_mm(rows, b, torch.ones(rows.shape[0], 1), torch.ones(1, 16), out_dtype=torch.bfloat16)

    args = torch.ones(16, 32), torch.arange(16) < 3
    assert Routes()(*args).shape == (3, 16)
    with pytest.raises(scaledmm.UnsupportedProgramError, match=r"test_failures\.py:\d+: .* depends on the data"):
        scaledmm.compile(Routes(), args)


@pytest.mark.parametrize("shape", [(4, 64), (2, 4, 64)])
def test_an_error_of_a_library_is_named_as_that_librarys(shape):
    class Strided(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x[..., 1:, ::2])

    module = Strided(torchao_models.quantised_mlp("mxfp8", 32)[0])
    with pytest.raises(
        scaledmm.UnsupportedProgramError, match=r"torchao raised an error \(torchao/.*call \.contiguous"
    ):
        scaledmm.compile(module, (torch.ones(shape, dtype=torch.bfloat16),))


def test_random_numbers_are_refused():
    with pytest.raises(scaledmm.UnsupportedProgramError, match=r"layer '1'.*random numbers.*\.eval\(\)"):
        scaledmm.compile(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Dropout()), (torch.ones(2),))


def test_an_assertion_on_a_tensor_is_checked_on_each_call():
    class Asserts(torch.nn.Module):
        def forward(self, x):
            torch._assert_async((x > 0).all(), "x must be positive")
            return -x

    model = scaledmm.compile(Asserts(), (torch.ones(2),))
    with pytest.raises(scaledmm.InputError, match=r"test_failures\.py:\d+: x must be positive"):
        model(torch.tensor([1.0, -1.0]))
    assert model(torch.ones(2)).tolist() == [-1, -1]


def test_a_crash_leaves_a_reproducer_that_the_real_compiler_reads(tmp_path, monkeypatch):
    real = iree_compile._compiler()
    monkeypatch.setattr(iree_compile, "_compiler", lambda: stand_in_compiler(tmp_path, "kill -SEGV $$"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(scaledmm.CompilerError, match=r"crashed \(Segmentation fault") as caught:
        scaledmm.compile(torch.nn.ReLU(), (torch.ones(2),))
    _, *flags = shlex.split((caught.value.reproducer / "command.txt").read_text())
    subprocess.run([real, *flags], cwd=caught.value.reproducer, check=True)


def test_an_error_of_the_compiler_is_traced_to_its_layer(tmp_path, monkeypatch):
    script = 'echo "input.mlir:$(grep -n math.tanh input.mlir | cut -d: -f1):3: error: too hard" >&2; exit 1'
    monkeypatch.setattr(iree_compile, "_compiler", lambda: stand_in_compiler(tmp_path, script))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(scaledmm.CompilerError, match=r"layer '1'.*too hard"):
        scaledmm.compile(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh(), torch.nn.ReLU()), (torch.ones(2),))


def test_ctrl_c_ends_the_child_compiler(tmp_path):
    started = tmp_path / "pid"
    compiler = stand_in_compiler(tmp_path, f"echo $$ > {started}.new; mv {started}.new {started}; exec sleep 600")
    (tmp_path / "in.mlir").write_text("func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {return %x : tensor<2xf32>}")
    script = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from scaledmm.driver import iree_compile; from scaledmm.cli.main import main\n"
        f"iree_compile._compiler = lambda: {str(compiler)!r}\n"
        "sys.exit(main(['compile', 'in.mlir', '-o', 'out']))"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as command:
        while not started.exists() and command.poll() is None:
            time.sleep(0.05)
        command.send_signal(signal.SIGINT)
        assert (command.stderr.read(), command.wait()) == ("scaledmm: error: interrupted\n", 130)
    status = Path(f"/proc/{int(started.read_text())}/stat")
    assert not status.exists() or status.read_text().split()[2] == "Z"
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((torch.nn.ReLU(),), {}, "needs example inputs"),
        ((torch.nn.ReLU(), torch.ones(2)), {}, "must be a tuple"),
        ((torch.nn.ReLU(), (), 3), {}, "must be a dict"),
        ((3,), {}, "not a int"),
        (("m.pt2", (torch.ones(2),)), {}, "apply only to a module"),
        (("missing.pt2",), {}, "missing.pt2"),
        (("missing.mlir",), {}, "missing.mlir"),
        (("m.pt2",), {"target": "abacus"}, "unknown target 'abacus'"),
        (("m.pt2",), {"kernels": "fast"}, "'tuned' or 'portable'"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(scaledmm.InputError, match=message):
        scaledmm.compile(*arguments, **options)


def test_a_wrong_scale_size_under_a_dynamic_m_is_found_before_any_run():
    call = draw("mxfp8", 200, 16, 128)
    module, dynamic = Matmuls([call]), {0: torch.export.Dim.DYNAMIC}
    with pytest.raises(scaledmm.InvalidProgramError, match="R9: in the example inputs"):
        scaledmm.check(module, (call.a, call.scale_a[0][:512]), dynamic_shapes=((dynamic, dynamic),))


def test_a_real_crash_in_llvm_is_traced_to_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    source = tmp_path / "avx2.mlir"
    source.write_text("""\
func.func @main(%x: tensor<64xi32>) -> tensor<64xi32> {
  %empty = tensor.empty() : tensor<64xi32>
  %y = linalg.map ins(%x : tensor<64xi32>) outs(%empty : tensor<64xi32>) (%element: i32, %old: i32) {
    %lanes = vector.broadcast %element : i32 to vector<8xi32>
    %steps = arith.constant dense<[1, 2, 3, 4, 5, 6, 7, 0]> : vector<8xi32>
    %order = arith.addi %lanes, %steps : vector<8xi32>
    %moved = llvm.call_intrinsic "llvm.x86.avx2.permd"(%lanes, %order) : (vector<8xi32>, vector<8xi32>) -> vector<8xi32>
    %sum = vector.reduction <add>, %moved : vector<8xi32> into i32
    linalg.yield %sum : i32
  }
  return %y : tensor<64xi32>
}""")
    with pytest.raises(scaledmm.CompilerError, match=r"avx2\.mlir:3: IREE's compiler crashed"):
        pipeline.build(mlir_text.read(source), Options(targets.resolve("cpu:x86-64-v2")), tmp_path / "out")

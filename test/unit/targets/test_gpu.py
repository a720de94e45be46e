import ctypes
import sys
from types import SimpleNamespace

import pytest
from support.gpu.simulation import Machine

from scaledmm import DeviceError, targets
from scaledmm.cli.main import main
from scaledmm.formats import recipes
from scaledmm.formats.dtypes import BF16, E4M3, E4M3FNUZ, E5M2
from scaledmm.formats.operands import Operand, Quantiser
from scaledmm.kernels.gpu import matmul as lowering
from scaledmm.kernels.kernel import NoKernel
from scaledmm.ops.matmul import Matmul
from scaledmm.targets import drivers, gpu

ROW_WISE = recipes.ROW_WISE.scale


def test_names_and_products_are_distinct():
    assert len(gpu.BY_NAME) == sum(1 + len(row.products) for row in gpu.GPUS)
    assert [targets.resolve(name).name for name in ("H100", "mi355x")] == ["cuda:sm_90", "rocm:gfx950"]


def test_bare_cuda_is_the_latest_target_that_the_gpu_runs_and_an_older_one_is_told():
    machine = Machine("cuda:sm_90", "cuda:sm_87", "cuda:sm_103", "cuda:sm_121", "cuda:sm_130")
    script = """
        import warnings
        from scaledmm import targets
        with warnings.catch_warnings(record=True) as caught:
            found = [targets.resolve("cuda", index).arch for index in range(5)]
            targets.gpu.check_device("cuda:sm_80")
        result = found, [str(each.message) for each in caught]
    """
    found, (unknown, older) = machine.python(script)
    assert found == ["sm_90", "sm_86", "sm_103", "sm_121", "sm_89"]
    assert "(sm_130) gets the code of the older cuda:sm_89" in unknown and older.endswith("compile it for cuda:sm_90")


def test_a_gpu_that_is_too_old_is_named():
    with pytest.raises(DeviceError, match=r"no target runs on Stub GPU \(sm_75\)"):
        Machine("cuda:sm_75").python("from scaledmm import targets; targets.resolve('cuda')")


def test_rocm_is_asked_for_its_architecture(monkeypatch):
    def properties(buffer, index):
        record = b"Instinct".ljust(1160, b"\0") + b"gfx942:sramecc+:xnack-"
        ctypes.memmove(buffer, record, len(record))

    def count(out):
        out._obj.value = 1

    library = SimpleNamespace(hipInit=lambda flags: 0, hipGetDeviceCount=count, hipGetDeviceProperties=properties)
    monkeypatch.setattr(drivers, "_load", lambda names: (names[0], library))
    assert targets.resolve("rocm").name == "rocm:gfx942"
    with pytest.raises(DeviceError, match=r"needs rocm:gfx950, but the GPU is Instinct \(gfx942\)"):
        gpu.check_device("rocm:gfx950")


@pytest.mark.parametrize("backend", ["cuda", "rocm"])
def test_a_bare_name_without_a_driver_says_how_to_compile_anyway(backend, monkeypatch):
    monkeypatch.setattr(drivers, "_load", lambda names: None)
    with pytest.raises(DeviceError, match=rf"name one, such as {backend}:.* was not found"):
        targets.resolve(backend)


def select(target, a=E4M3, b=E4M3, k=8192, quantiser=None, **options):
    matmul = Matmul(Operand(a, ROW_WISE, quantiser=quantiser), Operand(b, ROW_WISE), 256, 256, k, BF16, **options)
    return lowering.select(matmul, targets.resolve(target))


@pytest.mark.parametrize(
    ("target", "a", "b", "name"),
    [
        ("mi300x", E4M3, E4M3FNUZ, "mfma fp8"),
        ("mi300x", E5M2, E4M3FNUZ, "mfma bf16"),
        ("mi355x", E4M3, E4M3FNUZ, "mfma bf16"),
        ("mi355x", E4M3, E5M2, "mfma fp8"),
        ("rtx5090", E4M3, E5M2, "mma.sync bf16"),
    ],
)
def test_bytes_go_to_a_unit_only_if_it_has_their_values(target, a, b, name):
    assert select(target, a, b).name.startswith(f"{name} by Triton")


def test_a_narrow_accumulator_states_its_bound():
    kernels = [select("h100"), select("h100", fast_accum=True), select("l4", k=512, fast_accum=True), select("b200")]
    assert [kernel.sum_error for kernel in kernels] == [2**-10, 2**-7, 2**-9, 0]


@pytest.mark.parametrize(("target", "extra"), [("h100", "cuda"), ("mi355x", "rocm")])
def test_without_triton_no_matmul_is_tuned(target, extra, monkeypatch):
    quantiser = Quantiser("torchao.fp8_row", BF16)
    assert select(target, quantiser=quantiser).name.endswith("fp8 by Triton" + " with TMA" * (extra == "cuda"))
    monkeypatch.setitem(sys.modules, "triton", None)
    refusal = NoKernel(f"it needs Triton: install scaledmm[{extra}]")
    assert select(target, quantiser=quantiser) == select(target) == refusal


def test_the_command_lists_every_target(capsys):
    assert main(["targets"]) == 0
    shown = capsys.readouterr().out
    assert all(name in shown for name in [*targets.cpu.TARGETS, *gpu.BY_NAME])
    assert "mi355x): run in an interpreter of its machine code, not on a GPU" in shown
    assert "  mfma block-scaled by Triton: MXFP8, MXFP4\n" in shown
    assert shown.count("MXINT8, MXFP6, int8 activations") == sum(bool(row.units) for row in gpu.GPUS)

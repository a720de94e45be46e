"""A missing driver, the wrong GPU, a missing or crashing Triton, and what IREE gets wrong about devices."""

import re
import sys

import pytest
import torch
from support.calls import Matmuls, draw
from support.gpu import simulation
from support.gpu.builds import assert_all_within_bound, build, exported

import scaledmm
from scaledmm.driver import passes
from scaledmm.kernels.gpu import device
from scaledmm.kernels.gpu.triton import compiler
from scaledmm.targets import drivers

MODULE = Matmuls([draw("rowwise", 2, 32, 512, result=torch.float32)])


@pytest.fixture(scope="module")
def for_hopper(tmp_path_factory):
    return build(tmp_path_factory.mktemp("hopper"), exported(MODULE), "h100").folder


@pytest.mark.parametrize(
    ("found", "message"),
    [
        ("cuda:sm_80", r"needs cuda:sm_90, but the GPU is Stub GPU \(sm_80\)"),
        ("cuda:sm_100", r"needs cuda:sm_90, but the GPU is Stub GPU \(sm_100\)"),
        ("cuda", r"needs cuda:sm_90, but NVIDIA's driver found no usable GPU \(cuInit gave error 100\)"),
    ],
)
def test_the_wrong_gpu_is_named(for_hopper, found, message):
    with pytest.raises(scaledmm.DeviceError, match=message):
        simulation.run(for_hopper, [MODULE.inputs()], found)


def test_the_commands_of_a_call_with_static_sizes_are_recorded_once(for_hopper):
    """IREE then binds each call's buffers to them, with this function."""
    assert b"hal.device.queue.execute.indirect" in (for_hopper / "module.vmfb").read_bytes()


def test_too_little_shared_memory_is_refused_before_a_launch(for_hopper):
    with pytest.raises(scaledmm.DeviceError, match="shared memory"):
        simulation.run(for_hopper, [MODULE.inputs()], "cuda:sm_90", shared_kib=8)


def test_a_missing_driver_is_named(for_hopper, monkeypatch):
    monkeypatch.setattr(drivers, "_load", lambda names: None)
    with pytest.raises(scaledmm.DeviceError, match=r"needs cuda:sm_90, but NVIDIA's driver \(libcuda.so.1\) was not"):
        scaledmm.load(for_hopper)


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx950"])
@pytest.mark.always("sm_90")
def test_without_triton_the_kernel_is_portable_and_says_so(target, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    made, extra = build(tmp_path, exported(MODULE), target), target.partition(":")[0]
    assert made.labels() == [f"portable (no tuned kernel: it needs Triton: install scaledmm[{extra}])"]
    assert_all_within_bound(simulation.run(made.folder, [MODULE.inputs()], target).results[0], MODULE.calls)


def test_a_crash_of_triton_is_an_error_with_a_reproducer(tmp_path, monkeypatch):
    script = tmp_path / "compile_kernel.py"
    script.write_text("import os; os.abort()")
    monkeypatch.setattr(compiler, "_SCRIPT", script)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    compiler.compile_kernel.cache_clear()
    with pytest.raises(scaledmm.CompilerError, match=r"Triton crashed \(Aborted\)") as caught:
        scaledmm.compile(exported(MODULE), target="h100")
    assert '"arch": "sm_90"' in (caught.value.reproducer / "spec.json").read_text()


def test_iree_still_has_no_description_of_hopper(tmp_path, monkeypatch):
    others = [each for each in passes.STAGES["iree"] if each.name != "describe-device"]
    monkeypatch.setitem(passes.STAGES, "iree", others)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(scaledmm.CompilerError, match="missing GPU target"):
        scaledmm.compile(exported(MODULE), target="h100", kernels="portable")


class Widen(torch.nn.Module):
    def forward(self, x):
        return x.int() + 1


def test_iree_still_misreads_bytes_on_a_vulkan_device_without_8_bit_storage(vulkan, monkeypatch):
    """As its default Vulkan target is: a vector of four bytes is loaded as four words."""
    x = torch.arange(4096).remainder(100).to(torch.int8).reshape(128, 32)
    assert torch.equal(scaledmm.compile(Widen(), (x,), target="vulkan")(x), x.int() + 1)
    poorer = re.sub(r"\|(int8|b8)", "", device._DEVICES["vulkan"])
    monkeypatch.setitem(device._DEVICES, "vulkan", poorer)
    assert not torch.equal(scaledmm.compile(Widen(), (x,), target="vulkan")(x), x.int() + 1)

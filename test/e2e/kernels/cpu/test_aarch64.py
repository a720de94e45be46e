"""The AArch64 kernels, run by IREE's own AArch64 build under qemu-user."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support import mx_layers
from support.calls import E8M0, Matmuls, assert_within_bound, draw
from support.checkpoints import error
from support.cpu_kernels import kernels_of

import scaledmm

RUNNER = Path(os.environ.get("SCALEDMM_AARCH64_RUNTIME", "")) / "iree/_runtime_libs/iree-run-module"
LIBRARIES = Path("/usr/aarch64-linux-gnu")
STORAGE = {torch.float32: "f32", torch.bfloat16: "bf16"}

pytestmark = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and RUNNER.exists() and LIBRARIES.exists()),
    reason="needs qemu-user, libstdc++6-arm64-cross and SCALEDMM_AARCH64_RUNTIME (see docs/performance.md)",
)


def emulated(folder, cpu, inputs, count):
    """The bytes of each result."""
    flags = ["--device=local-sync", "--module=module.vmfb", "--parameters=model=weights.safetensors", "--function=main"]
    for index, tensor in enumerate(inputs):
        tensor.flatten().view(torch.uint8).numpy().tofile(folder / f"in{index}.bin")
        flags.append(f"--input={'x'.join([*map(str, tensor.shape), STORAGE.get(tensor.dtype, 'i8')])}=@in{index}.bin")
    flags += [f"--output=@out{index}.bin" for index in range(count)]
    subprocess.run(["qemu-aarch64", "-cpu", cpu, "-L", LIBRARIES, RUNNER.resolve(), *flags], cwd=folder, check=True)
    return [np.fromfile(folder / f"out{index}.bin", np.float32) for index in range(count)]


@pytest.mark.parametrize(
    ("target", "cpu", "kernel", "recipes"),
    [
        ("cpu:aarch64", "neoverse-n1", "neon-dot int8", ("mxfp4", "nvfp4_two_level", "rowwise", "mxfp8")),
        ("cpu:aarch64-i8mm", "max", "neon-i8mm int8", ("mxfp4", "nvfp4_two_level")),
        ("cpu:armv8", "cortex-a53", "neon f32", ("mxfp4",)),
    ],
)
def test_kernels_equal_the_reference(tmp_path, target, cpu, kernel, recipes):
    calls = [
        draw(recipe, 5, 21, 294, bias=torch.bfloat16, result=torch.float32, values="special") for recipe in recipes
    ]
    calls[0].scale_b[0].view(torch.uint8)[[16, 17, 18, 19, 528, 529, 530, 531, 1040, 1041]] = 0  # subnormal results
    assert calls[0].scale_b[0].dtype == E8M0
    module = Matmuls(calls, constant=["b", "", "", "b"][: len(calls)])
    model = scaledmm.compile(module.export(dynamic_m=True), target=target)
    assert kernels_of(model)[0] == kernel
    model.save(tmp_path / "model")
    for m in 1, 15:
        batch = [call.with_rows(m, values="special" if m > 1 else "normal") for call in calls]
        for got, call in zip(emulated(tmp_path / "model", cpu, module.inputs(batch), len(batch)), batch, strict=True):
            assert_within_bound(got.reshape(m, -1), call)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("target", "cpu"), [("cpu:aarch64", "neoverse-n1"), ("cpu:aarch64-i8mm", "max")])
def test_mxint8_and_mxfp6(tmp_path, target, cpu):
    module = mx_layers.Each(mx_layers.linear(recipe, 21, 300) for recipe in ("mxint8", "mxfp6a8"))
    model = scaledmm.compile(
        module, (torch.ones(4, 300),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), target=target
    )
    assert all("int8, fused quantiser" in kernel for kernel in kernels_of(model))
    model.save(tmp_path / "model")
    for x in torch.randn(1, 300), torch.randn(15, 300):
        for got, wanted in zip(emulated(tmp_path / "model", cpu, [x], len(module)), module(x), strict=True):
            assert error(torch.from_numpy(got).view_as(wanted), wanted) < 1e-6

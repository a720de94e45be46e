"""Runs a model that was compiled for CUDA, with no GPU: IREE's real driver on a stub, and interpreters behind it."""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

_HERE = Path(__file__).parent
_SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # from NVIDIA's table of compute capabilities


@dataclass(frozen=True)
class Run:
    results: list  # of each call
    largest_allocation: int


@functools.cache
def _stub():
    folder = tempfile.TemporaryDirectory()
    command = ["cc", "-shared", "-fPIC", _HERE / "stub_cuda.c", "-o", "libcuda.so"]
    subprocess.run(command, cwd=folder.name, check=True)
    Path(folder.name, "libcuda.so.1").symlink_to("libcuda.so")
    return folder


def run(folder, calls, gpu, shared_kib=None):
    """Calls the model in `folder` with each tuple of tensors, on the GPU of that target's name, or on none."""
    capability = int(gpu.removeprefix("cuda:sm_")) if gpu else 0
    stub, shared = Path(_stub().name), 1024 * (shared_kib or _SHARED_KIB.get(capability, 48))
    environment = os.environ | {"LD_LIBRARY_PATH": str(stub), "PYTHONPATH": str(_HERE.parents[1])}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "calls").write_bytes(pickle.dumps([[as_array(tensor) for tensor in call] for call in calls]))
        arguments = map(str, (stub / "libcuda.so", capability, shared, folder, scratch))
        command = [sys.executable, "-m", "support.gpu.stub_driver", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"exit status {done.returncode}\n{done.stderr[-4000:]}"
        results, error, largest = pickle.loads(Path(scratch, "results").read_bytes())
    if error:
        raise error
    return Run(results, largest)


def as_array(tensor):
    """The child does without torch, so types that NumPy lacks go as their bits."""
    bits = {1: torch.uint8, 2: torch.uint16}
    plain = tensor.dtype == torch.float16 or not tensor.is_floating_point() or tensor.itemsize not in bits
    return (tensor if plain else tensor.view(bits[tensor.itemsize])).numpy()

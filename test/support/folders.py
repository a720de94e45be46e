"""Compiled folders with a stand-in module, for tests of files that run nothing."""

import json
import tempfile
from pathlib import Path

import numpy as np

from scaledmm.core.signature import Function, Signature, TensorSpec
from scaledmm.formats.dtypes import E2M1, E8M0, F32
from scaledmm.runtime.artifact import folder, manifest
from scaledmm.runtime.tensor_files import in_memory
from scaledmm.targets import Target

TARGET = Target("cpu", "x86-64-v3", (), frozenset({"avx2"}))
SIGNATURE = Signature.flat(
    [TensorSpec("a", E2M1, ("m", 16)), TensorSpec("scale", E8M0, ("512 * ((m + 127) // 128)",))],
    [TensorSpec("output_0", F32, ("m", 3))],
).with_range("m", 0, 4096)


def weights(seed=0):
    """Of sizes that are no multiple of the alignment."""
    rng = np.random.default_rng(seed)
    return {
        "fc.weight": in_memory(E2M1, rng.integers(0, 256, (3, 16), np.uint8)),
        "fc.scale": in_memory(E8M0, rng.integers(0, 256, 3, np.uint8)),
        "слой 1.bias": in_memory(F32, rng.random((3, 2), np.float32).T),
    }


def write(path, seed=0, tensors=None, extras=()):
    """Folders of different seeds are as if from different compiles."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in extras:
            Path(scratch, name).write_bytes(f"{name} {seed}".encode())
        files = {name: Path(scratch, name) for name in extras}
        folder.write(
            path, f"module {seed}".encode, tensors or weights(seed), {"main": Function(SIGNATURE)}, TARGET, files
        )
    return path


def contents(path):
    return {str(file.relative_to(path)): file.is_file() and file.read_bytes() for file in path.rglob("*")}


def edit_manifest(path, change):
    """Calls `change` on the manifest's data, and seals the result as a compile would."""
    document = json.loads((path / "manifest.json").read_text())
    change(document)
    document["checksum"] = manifest.checksum(document)
    (path / "manifest.json").write_text(json.dumps(document))

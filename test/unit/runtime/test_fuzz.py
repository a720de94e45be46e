"""Seeded fuzzing of the readers: each input is read, or refused with one of our errors.

SCALEDMM_FUZZ_ROUNDS=200000 runs it at length.
"""

import contextlib
import json
import os
import random

import numpy as np
import pytest
from support import folders

import scaledmm
from scaledmm import targets
from scaledmm.runtime import tensor_files, trees, upstream_command
from scaledmm.runtime.artifact import folder, manifest, safetensors

ROUNDS = int(os.environ.get("SCALEDMM_FUZZ_ROUNDS", 400))
ODD = [
    None,
    True,
    -1,
    0,
    3,
    2**70,
    0.5,
    float("nan"),
    "",
    "m",
    "m // 0",
    "m / 3",
    "2 ** m ** m",
    "../x",
    "\0",
    "\ud800",
]
ODD += [
    "size",
    "dict",
    "record",
    "tensor",
    "F4",
    "I64",
    "cuda",
    "os:system",
    [],
    [[]],
    [-1, 2**63],
    [0] * 70,
    {},
    {"": {}},
]


def with_changed_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        piece = rng.choice([b"", b"9", b"-", b"[", b"(", b'"', b"\\", b"\xff", rng.randbytes(1), rng.randbytes(4)])
        data[start : start + rng.choice([0, len(piece), len(piece), len(piece), 1, 10**6])] = piece
    return bytes(data)


def with_changed_value(document, rng):
    """Replaces or removes one value, at any depth."""

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    document = json.loads(json.dumps(document))
    node, key = rng.choice(list(places(document)))
    if rng.random() < 0.15:
        del node[key]
    else:
        node[key] = rng.choice(ODD)
    return document


def test_a_changed_manifest_is_refused_or_means_the_same(tmp_path):
    path, rng = folders.write(tmp_path) / "manifest.json", random.Random(0)
    whole, clean = path.read_bytes(), manifest.read(path)
    for _ in range(ROUNDS):
        path.write_bytes(with_changed_bytes(whole, rng))
        with contextlib.suppress(scaledmm.InputError):
            assert manifest.read(path) == clean


def test_a_wrong_manifest_with_a_right_checksum_raises_only_our_errors(tmp_path):
    path, rng, accepted = folders.write(tmp_path) / "manifest.json", random.Random(0), 0
    whole = json.loads(path.read_text())
    for _ in range(ROUNDS):
        document = with_changed_value(whole, rng)
        path.write_text(json.dumps({**document, "checksum": manifest.checksum(document)}))
        with contextlib.suppress(scaledmm.InputError):
            opened = folder.read(tmp_path)
            signature = opened.manifest.signatures()[opened.manifest.function()]
            upstream_command.command(opened, opened.manifest.function())
            shapes = trees.flatten(signature, ((5, 16), (512,)), {})
            trees.unflatten(signature.result, iter(signature.outputs), signature.bind(shapes))
            accepted += 1
    assert 0 < accepted < ROUNDS


@pytest.mark.filterwarnings("ignore")  # NumPy remarks on odd headers
@pytest.mark.parametrize("suffix", tensor_files.SUFFIXES)
def test_damaged_tensor_files(suffix, tmp_path):
    path, rng, accepted = tmp_path / f"x{suffix}", random.Random(0), 0
    tensor_files.write(path, dict(list(folders.weights().items())[: 1 if suffix == ".npy" else 3]))
    wholes = [path.read_bytes()]
    if suffix == ".npz":
        np.savez_compressed(path, x=np.arange(40.0))
        wholes.append(path.read_bytes())
    for _ in range(ROUNDS):
        path.write_bytes(with_changed_bytes(rng.choice(wholes), rng))
        with contextlib.suppress(scaledmm.InputError):
            assert all(tensor.load().shape == tensor.shape for tensor in tensor_files.read(path).values())
            accepted += 1
    assert 0 < accepted < ROUNDS


def test_wrong_safetensors_headers():
    tensors, rng = folders.weights(), random.Random(0)
    whole, data = json.loads(safetensors.header(tensors, {"a": "b"})[8:]), b"".join(safetensors.data(tensors))
    for _ in range(ROUNDS):
        header = json.dumps(with_changed_value(whole, rng)).encode()
        with contextlib.suppress(scaledmm.InputError):
            archive = safetensors.parse(len(header).to_bytes(8, "little") + header + data, "file")
            assert sum(tensor.load().nbytes for tensor in archive.tensors.values()) == len(data)


def test_target_names():
    names, rng = (
        ["cpu", "cpu:x86-64-v3", "cpu:aarch64", "cuda:sm_90", "rocm:gfx950", "vulkan", "h100"],
        random.Random(0),
    )
    for _ in range(ROUNDS):
        name = with_changed_bytes(rng.choice(names).encode(), rng).decode(errors="surrogateescape")
        with contextlib.suppress(scaledmm.InputError, scaledmm.DeviceError):
            target = targets.resolve(name)
            assert targets.resolve(target.name).backend == target.backend

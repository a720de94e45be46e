"""The cache never takes a changed checkpoint for the one that it compiled."""

import os
import shutil
import tempfile
import types
from pathlib import Path

import numpy as np
import pytest
from support import folders
from support.checkpoints import edit_json, edited, save_tokenizer

import scaledmm
from scaledmm import checkpoints
from scaledmm.checkpoints.files import fingerprints
from scaledmm.checkpoints.files.fingerprints import fingerprint


@pytest.fixture(params=["small", "large", "large in memory"])
def folder(request, tmp_path, monkeypatch):
    if "large" in request.param:
        monkeypatch.setattr(fingerprints, "_ALWAYS_HASHED_BYTES", 0)
    in_memory = "memory" in request.param
    if in_memory and not os.access("/dev/shm", os.W_OK):
        pytest.skip("there is no /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else tmp_path) as name:
        yield edited("modelopt-fp8", Path(name))


def test_any_change_to_a_checkpoint_changes_its_key(folder):
    weights, seen = folder / "model.safetensors", [fingerprint(folder)]
    assert fingerprint(folder) in seen
    times, mapped = weights.stat(), np.memmap(weights, np.uint8, "r+")
    for _ in range(3):  # only the first write to a clean page moves the times
        mapped[-1] += 1
        if len(seen) == 1:
            os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
        seen.append(fingerprint(folder))
    edit_json(folder / "config.json", lambda config: config.update(rms_norm_eps=0.1))
    seen.append(fingerprint(folder))
    save_tokenizer(folder)
    assert len({*seen, fingerprint(folder)}) == 6


def test_a_large_file_is_not_read_where_its_times_tell(tmp_path, monkeypatch):
    if fingerprints._file_system(tmp_path.stat().st_dev) not in ("ext4", "xfs"):
        pytest.skip("the temporary folder is on neither ext4 nor XFS")
    read = []
    monkeypatch.setattr(fingerprints, "_digest", lambda path: read.append(path.name))
    os.truncate(edited("compressed-tensors-fp8", tmp_path) / "model.safetensors", 2**27)
    fingerprint(tmp_path)
    assert read == ["config.json"]


def test_the_weights_that_the_config_names_count(tmp_path):
    edited("modelopt-fp8", tmp_path, config=lambda config: config.update(transformers_weights="tuned.safetensors"))
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "tuned.safetensors")
    before = fingerprint(tmp_path)
    np.memmap(tmp_path / "tuned.safetensors", np.uint8, "r+")[-1] += 1
    assert fingerprint(tmp_path) != before


def test_a_checkpoint_that_changes_during_its_compile_is_not_cached(tmp_path, monkeypatch):
    def compile(folder, output, *_):
        np.memmap(folder / "model.safetensors", np.uint8, "r+")[-1] += 1
        folders.write(output)

    monkeypatch.setenv("SCALEDMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(checkpoints, "_task", lambda *_: types.SimpleNamespace(compile=compile))
    with pytest.raises(scaledmm.InputError, match="changed while it was compiled"):
        scaledmm.from_pretrained(edited("modelopt-fp8", tmp_path / "checkpoint"))
    assert not list((tmp_path / "cache").iterdir())

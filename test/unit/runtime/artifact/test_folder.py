"""Writing a compiled folder, and noticing every kind of damage to one."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
from support import folders

from scaledmm import InputError
from scaledmm.core.dtypes import F32
from scaledmm.core.weights import Weight
from scaledmm.runtime.artifact import folder

FILES = ("manifest.json", "module.vmfb", "weights.safetensors", "tokenizer.json")


@pytest.fixture
def model(tmp_path):
    return folders.write(tmp_path / "a \"modèle\" 'x'", extras=["tokenizer.json"])


def test_weights_are_aligned_and_stock_safetensors_reads_them(model):
    opened = folder.read(model)
    assert opened.manifest.signature == folders.SIGNATURE
    upstream = dict(safetensors.deserialize((model / "weights.safetensors").read_bytes()))
    for name, weight in folders.weights().items():
        assert bytes(upstream[name]["data"]) == weight.load().tobytes()
        assert opened.weights.tensors[name].load().ctypes.data % 64 == 0
    assert (upstream["fc.weight"]["dtype"], upstream["fc.weight"]["shape"]) == ("F4", [3, 32])


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["missing", "empty", "halved", "longer", "flipped", "foreign", "pipe"])
def test_damage_is_noticed_and_compiling_again_cures_it(name, damage, model, tmp_path):
    whole = (model / name).read_bytes()
    (model / name).unlink()
    if damage == "foreign":
        shutil.copy(folders.write(tmp_path / "other", seed=1, extras=["tokenizer.json"]) / name, model)
    elif damage == "pipe":
        os.mkfifo(model / name)
    elif damage != "missing":
        flipped = whole.replace(b"4096", b"4097").replace(b"F8_E8M0", b"F8_E4M3").replace(b" 0", b" 2", len(whole) < 20)
        cases = {"empty": b"", "halved": whole[: len(whole) // 2], "longer": whole + b"x", "flipped": flipped}
        (model / name).write_bytes(cases[damage])
    with pytest.raises(InputError, match=r"again|give a folder") as caught:
        folder.read(model)
    assert name in str(caught.value) or damage == "foreign"
    folder.read(folders.write(model))


def test_the_weights_hash_is_checked_on_request(model):
    folder.read(model).check_weights()
    whole = (model / "weights.safetensors").read_bytes()
    (model / "weights.safetensors").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    opened = folder.read(model)
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged"):
        opened.check_weights()


def test_a_newer_format_says_so_whatever_else_changed(model):
    (model / "manifest.json").write_text('{"format": "scaledmm", "format_version": 3}')
    with pytest.raises(InputError, match=r"format version 3.*upgrade scaledmm"):
        folder.read(model)


@pytest.mark.parametrize("name", ["../outside", "{}/outside", "..\\outside", "sub/../../outside", ".."])
def test_a_manifest_cannot_point_outside_its_folder(name, model, tmp_path):
    shutil.copy(model / "tokenizer.json", tmp_path / "outside")
    folders.edit_manifest(model, lambda m: m["files"].update({name.format(tmp_path): m["files"]["tokenizer.json"]}))
    with pytest.raises(InputError, match="outside its folder"):
        folder.read(model)
    folders.write(model)
    assert (tmp_path / "outside").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_again_reads_the_same(encoding, model):
    clean = folder.read(model).manifest
    text = json.dumps(json.loads((model / "manifest.json").read_text()), indent=4, sort_keys=True, ensure_ascii=False)
    (model / "manifest.json").write_text(text, encoding, newline="\r\n")
    assert folder.read(model).manifest == clean


def test_writing_again_replaces_only_the_model(model):
    (model / "notes").mkdir()
    (model / "notes" / "mine.txt").write_text("mine")
    earlier = folder.read(model)
    folders.write(model, seed=1)
    assert sorted(folders.contents(model)) == sorted([*FILES[:3], "notes", "notes/mine.txt"])
    assert folder.read(model).manifest.compile_id != earlier.manifest.compile_id
    earlier.check_weights()
    earlier.copy_to(model)
    assert folder.read(model).manifest == earlier.manifest


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_the_users_is_never_replaced(name, tmp_path):
    (tmp_path / name).write_text('{"mine": true}')
    with pytest.raises(InputError, match="is not part of a compiled model"):
        folders.write(tmp_path, extras=["tokenizer.json"])
    with pytest.raises(InputError, match="is not a folder"):
        folders.write(tmp_path / name)
    assert folders.contents(tmp_path) == {name: b'{"mine": true}'}


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left on device"), InputError)],
)
def test_a_failure_while_writing_changes_nothing(failure, raised, model, tmp_path):
    def fail():
        raise failure

    before = folders.contents(tmp_path)
    for path in model, tmp_path / "new":
        with pytest.raises(raised):
            folders.write(path, tensors={**folders.weights(1), "last": Weight(F32, (1,), fail)})
    assert folders.contents(tmp_path) == before


def test_an_interrupt_between_the_renames_finishes_them(model, monkeypatch):
    rename = Path.replace

    def interrupted(source, target):
        rename(source, target)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        folders.write(model, seed=1)
    assert folder.read(model).contents["module.vmfb"][:] == b"module 1"


def test_a_killed_writer_leaves_the_model_whole_and_the_next_clears_up(model):
    script = (
        "import os, sys; from support import folders; from scaledmm.core import dtypes, weights;"
        "folders.write(sys.argv[1], tensors={'w': weights.Weight(dtypes.F32, (), lambda: os._exit(9))})"
    )
    before = folder.read(model).manifest
    done = subprocess.run([sys.executable, "-c", script, model], cwd=Path(folders.__file__).parents[1])
    assert done.returncode == 9 and len(list(model.iterdir())) == len(FILES) + 1
    assert folder.read(model).manifest == before
    assert sorted(folders.contents(folders.write(model))) == sorted(FILES[:3])

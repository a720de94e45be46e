"""Writing a compiled folder, and noticing every kind of damage to one."""

import errno
import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import folders

from scaledmm import InputError
from scaledmm.core.weights import Weight
from scaledmm.formats.dtypes import F32
from scaledmm.runtime.artifact import folder, staging

FILES = ("manifest.json", "module.vmfb", "weights.safetensors", "tokenizer.json")


@pytest.fixture
def model(tmp_path):
    return folders.write(tmp_path / "a \"modèle\" 'x'", extras=["tokenizer.json"])


def test_weights_are_aligned_and_stock_safetensors_reads_them(model):
    opened = folder.read(model)
    assert opened.manifest.signatures() == {"main": folders.SIGNATURE}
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
    could_be_the_users = name == "module.vmfb" or (damage == "pipe" and name != "tokenizer.json")
    if could_be_the_users and damage not in ("missing", "empty"):
        with pytest.raises(InputError, match=f"{name} is not part of a compiled model.*move or delete it"):
            folders.write(model)
        (model / name).unlink()
    folder.read(folders.write(model))


def test_the_weights_hash_is_checked_on_request(model):
    folder.read(model).check_weights()
    whole = (model / "weights.safetensors").read_bytes()
    (model / "weights.safetensors").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    opened = folder.read(model)
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged"):
        opened.check_weights()


def test_a_newer_format_says_so_whatever_else_changed(model):
    (model / "manifest.json").write_text('{"format": "scaledmm", "format_version": 4}')
    with pytest.raises(InputError, match=r"format version 4.*upgrade scaledmm"):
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


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("kind", ["file", "link", "dangling link", "written meanwhile"])
def test_a_file_of_the_users_in_an_earlier_models_place_is_kept(name, kind, model, tmp_path):
    path, elsewhere, before = model / name, tmp_path / "elsewhere", {}

    def take_its_place():
        path.rename(elsewhere)
        if "link" in kind:
            path.symlink_to(elsewhere if kind == "link" else tmp_path / "absent")
        else:
            path.write_text('["mine"]')
        before.update({each: (model / each).lstat().st_ino for each in FILES})
        return np.zeros((), np.float32)

    tensors = {"w": Weight(F32, (), take_its_place)} if kind == "written meanwhile" else None
    if not tensors:
        take_its_place()
    with pytest.raises(InputError, match=f"{name} is not part of a compiled model"):
        folders.write(model, seed=1, tensors=tensors, extras=["tokenizer.json"])
    assert {each.name: each.lstat().st_ino for each in model.iterdir()} == before


def test_weights_that_were_edited_and_saved_with_their_metadata_are_kept(model):
    path = model / "weights.safetensors"
    metadata = folder.read(model).weights.metadata
    path.unlink()
    path.write_bytes(edited := safetensors.numpy.save({"trained": np.arange(6.0)}, metadata))
    with pytest.raises(InputError, match=r"weights\.safetensors is not part of a compiled model"):
        folders.write(model)
    assert path.read_bytes() == edited


def test_an_edited_file_that_the_new_model_lacks_stays(model):
    (model / "tokenizer.json").write_text("edited")
    folders.write(model, seed=1)
    assert (model / "tokenizer.json").read_text() == "edited"


def mode(path):
    return path.stat().st_mode & 0o7777


def test_writing_again_keeps_each_mode_and_is_private_meanwhile(model):
    modes = {".": 0o2751, "manifest.json": 0o664, "module.vmfb": 0o440, "weights.safetensors": 0o600}
    for name, bits in modes.items():
        (model / name).chmod(bits)
    meanwhile = []

    def look():
        meanwhile.extend(mode(path) & 0o777 for path in model.iterdir() if path.is_dir())
        return np.zeros((), np.float32)

    folders.write(model, tensors={"w": Weight(F32, (), look)}, extras=["added.json"])
    assert {name: mode(model / name) for name in [*modes, "added.json"]} == modes | {"added.json": 0o600}
    assert meanwhile == [0o700]


def test_a_single_file_keeps_its_mode_and_a_link_to_it_stays_one(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    with staging.replacing_file(tmp_path / "link") as staged:
        staged.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert ((tmp_path / "file").read_text(), mode(tmp_path / "file")) == ("new", 0o600)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_and_group_are_kept_or_else_the_group_loses_its_access(model, monkeypatch):
    weights = model / "weights.safetensors"
    os.chown(weights, 1234, 5678)
    weights.chmod(0o640)
    folders.write(model)
    assert (weights.stat().st_uid, weights.stat().st_gid, mode(weights)) == (1234, 5678, 0o640)

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    assert mode(folders.write(model) / weights.name) == 0o600


def test_an_access_list_is_kept(model):
    """The mode shows the list's mask as the group's bits, so without the list the group could read."""
    owner, user, group, mask, others = (1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    entries = b"".join(struct.pack("<HHi", *entry) for entry in (owner, user, group, mask, others))
    weights, name, access = model / "weights.safetensors", "system.posix_acl_access", struct.pack("<I", 2) + entries
    try:
        os.setxattr(weights, name, access)
    except OSError:
        pytest.skip("this file system has no access lists")
    folders.write(model, seed=1)
    assert os.getxattr(weights, name) == access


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
        "import os, sys; from support import folders; from scaledmm.core import weights;"
        "from scaledmm.formats import dtypes;"
        "folders.write(sys.argv[1], tensors={'w': weights.Weight(dtypes.F32, (), lambda: os._exit(9))})"
    )
    before = folder.read(model).manifest
    done = subprocess.run([sys.executable, "-c", script, model], cwd=Path(folders.__file__).parents[1])
    assert done.returncode == 9 and len(list(model.iterdir())) == len(FILES) + 1
    assert folder.read(model).manifest == before
    assert sorted(folders.contents(folders.write(model))) == sorted(FILES[:3])


def test_without_locks_a_model_opens_and_is_not_replaced(model, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    opened = folder.read(model)
    with pytest.raises(InputError, match=r"cannot be locked .* local disk .* unchanged"):
        opened.copy_to(model)
    assert folder.read(model).manifest == opened.manifest

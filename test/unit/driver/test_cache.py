"""The disk cache of compiled folders."""

import dataclasses
import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import folders

from scaledmm import InputError
from scaledmm.core.options import Options
from scaledmm.driver import cache

OPTIONS = Options(folders.TARGET)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SCALEDMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("SCALEDMM_CACHE_GB", raising=False)
    return tmp_path / "cache"


def is_built(name):
    """Asks for the entry `name`, and tells whether it had to be built."""
    built = []
    entry = cache.load_or_build(cache.key(OPTIONS, name), lambda path: built.append(folders.write(path)))
    entry.check_weights()
    return bool(built)


def test_the_key_tells_parts_options_and_tools_apart(monkeypatch):
    other_target = Options(dataclasses.replace(folders.TARGET, features=frozenset()))
    keys = [cache.key(OPTIONS, "ab", "c"), cache.key(OPTIONS, "a", "bc"), cache.key(other_target, "ab", "c")]
    keys.append(cache.key(dataclasses.replace(OPTIONS, kernels="portable"), "ab", "c"))
    keys.append(cache.key(dataclasses.replace(OPTIONS, decode_entry=True), "ab", "c"))
    assert cache.key(dataclasses.replace(OPTIONS, dump_dir=Path("dumps")), "ab", "c") == keys[0]
    monkeypatch.setattr(cache, "_toolchain", cache._toolchain.__wrapped__)
    assert cache.key(OPTIONS, "ab", "c") == keys[0]
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    assert len({*keys, cache.key(OPTIONS, "ab", "c")}) == 6


def test_an_entry_is_built_once_and_again_if_damaged(root):
    assert [is_built("a"), is_built("a")] == [True, False]
    (root / cache.key(OPTIONS, "a") / "module.vmfb").unlink()
    assert [is_built("a"), is_built("a")] == [True, False]


def test_the_least_recently_used_entry_goes_and_nothing_of_the_users(root, monkeypatch):
    is_built("a")
    size = sum(file.stat().st_size for file in root.glob("*/*"))
    monkeypatch.setenv("SCALEDMM_CACHE_GB", str(2.5 * size / 1e9))
    folders.write(root / "mine")
    is_built("b")
    for age, name in enumerate("ab"):
        os.utime(root / cache.key(OPTIONS, name), (age, age))
    assert [is_built("a"), is_built("c")] == [False, True]
    assert {path.name for path in root.iterdir()} == {"mine", cache.key(OPTIONS, "a"), cache.key(OPTIONS, "c")}


def test_an_entry_is_private_in_a_folder_that_is_not(root):
    root.mkdir(0o755)
    is_built("a")
    assert [path.stat().st_mode & 0o777 for path in (root, *root.iterdir())] == [0o755, 0o700]


def test_a_failed_build_leaves_nothing(root):
    with pytest.raises(ZeroDivisionError):
        cache.load_or_build(cache.key(OPTIONS), lambda path: folders.write(path) and 1 / 0)
    assert not list(root.iterdir())


def test_a_cache_that_is_off_or_cannot_be_written_still_builds(root, monkeypatch):
    warnings = []
    monkeypatch.setattr(cache._log, "warning", lambda *parts: warnings.extend(parts))
    root.write_text("a file")
    assert is_built("a") and "SCALEDMM_CACHE_DIR" in warnings
    root.unlink()
    monkeypatch.setenv("SCALEDMM_CACHE_GB", "0")
    assert is_built("a") and not root.exists()
    monkeypatch.setenv("SCALEDMM_CACHE_GB", "lots")
    with pytest.raises(InputError, match="number of gigabytes"):
        is_built("a")


def test_processes_that_evict_each_others_entries_all_get_their_own_models(root, monkeypatch):
    script = """
from scaledmm.driver import cache
from support import folders
for turn in range(30):
    seed = turn % 3
    entry = cache.load_or_build(f"{seed:064}", lambda path: folders.write(path, seed))
    assert entry.contents["module.vmfb"][:] == f"module {seed}".encode()
"""
    monkeypatch.setenv("SCALEDMM_CACHE_GB", "0.000006")
    children = [subprocess.Popen([sys.executable, "-c", script], cwd=Path(folders.__file__).parents[1]) for _ in "abc"]
    assert [child.wait() for child in children] == [0, 0, 0]
    assert 0 < sum(file.stat().st_size for file in root.glob("*/*")) <= 6000


@pytest.mark.parametrize("call", ["mkdir", "open"])
def test_a_full_disk_under_the_cache_does_not_fail_a_build(call, root, monkeypatch):
    original, warnings = getattr(Path, call), []

    def failing(path, *args, **kwargs):
        if root in path.parents and len(path.relative_to(root).parts) > 1 and "rb" not in args:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(path, *args, **kwargs)

    monkeypatch.setattr(Path, call, failing)
    monkeypatch.setattr(cache._log, "warning", lambda *parts: warnings.extend(parts))
    assert is_built("a") and not list(root.iterdir())
    assert "No space left" in str(warnings)

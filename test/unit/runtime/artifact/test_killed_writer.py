"""A writer that is killed at any call to the file system leaves the old model or the new one."""

import itertools
import os
import shutil
import signal
import sys

import pytest
from support import folders, forks

from scaledmm import InputError
from scaledmm.runtime.artifact import folder

CHANGES = {"open", "write", "close", "__exit__", "mkdir", "rename", "replace", "unlink", "rmdir", "fsync", "flock"}


def is_killed_before_call(count, write):
    """The calls are those from Python to the system that change or lock a file."""

    def run():
        calls = itertools.count()

        def watch(frame, event, function):
            home = event == "c_call" and (function.__module__ or type(function.__self__).__module__)
            if home in ("posix", "io", "_io", "fcntl") and function.__name__ in CHANGES and next(calls) == count:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.setprofile(watch)
        write()

    status = forks.exit_code_of(run)
    assert status in (0, -signal.SIGKILL)
    return status != 0


def seed_of(path):
    """Which model the folder holds, whole."""
    opened = folder.read(path)
    opened.check_weights()
    assert folder.is_model(path)
    return int(opened.contents["module.vmfb"][-1:])


@pytest.mark.parametrize("earlier", ["nothing", "a model", "a killed save"])
def test_a_kill_at_each_call_leaves_a_whole_model_and_the_next_save_clears_up(earlier, tmp_path):
    new = folder.read(folders.write(tmp_path / "new", seed=2, extras=["added.json", "both.json"]))
    start, model = tmp_path / "start", tmp_path / "model"
    start.mkdir()
    (start / "notes.txt").write_text("mine")
    if earlier != "nothing":
        folders.write(start, seed=1 if earlier == "a model" else 0, extras=["dropped.json", "both.json"])
    if earlier == "a killed save":
        committed = folders.write(start / ".scaledmm-committed", seed=1, extras=["both.json", "between.json"])
        (committed / "module.vmfb").replace(start / "module.vmfb")
    found = []
    for count in itertools.count():
        shutil.rmtree(model, ignore_errors=True)
        shutil.copytree(start, model)
        killed = is_killed_before_call(count, lambda: new.copy_to(model))
        try:
            found.append(seed_of(model))
        except InputError as error:
            assert earlier == "nothing" and "has no manifest.json" in str(error)
            found.append(1)
        folders.write(model, seed=3)
        files = {name for name, content in folders.contents(model).items() if content}
        assert (seed_of(model), files) == (3, {"manifest.json", "module.vmfb", "weights.safetensors", "notes.txt"})
        if not killed:
            break
    assert found == sorted(found) and min(found.count(1), found.count(2)) > 8 and set(found) == {1, 2}

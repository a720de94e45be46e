"""Runs the compilers in child processes, so that a crash is an exception with a reproducer."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

Finished = subprocess.CompletedProcess[str]

# Asks Linux to kill this process when its parent ends, and then becomes the command. `preexec_fn` would do the same
# by a fork, which is unsafe beside threads, and can fail beside a large model.
_TIED_TO_PARENT = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG := 1, signal.SIGKILL)
signal.signal(signal.SIGINT, signal.SIG_DFL)
if os.getppid() == int(sys.argv[1]):
    os.execvp(sys.argv[2], sys.argv[2:])
"""


def run(
    command: Sequence[str | Path], *, text: str = "", cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> Finished:
    """`text` is the child's input. Its failure is for the caller to word, but a Ctrl-C that ends it is passed on.

    The child ends with this process, even if that is killed.
    """
    tied = [sys.executable, "-I", "-S", "-c", _TIED_TO_PARENT, str(os.getpid()), *command]
    done = subprocess.run(tied, input=text, cwd=cwd, env=env, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode == -signal.SIGINT:
        raise KeyboardInterrupt
    return done


def ending(done: Finished) -> str:
    return str(signal.strsignal(-done.returncode)) if done.returncode < 0 else f"exit status {done.returncode}"


def keep_reproducer(done: Finished, command: Sequence[str], files: Iterable[Path]) -> Path:
    """A folder that outlives the compile, in which `command` fails again."""
    folder = Path(tempfile.mkdtemp(prefix="scaledmm-reproducer-"))
    for file in files:
        shutil.copy(file, folder)
    (folder / "command.txt").write_text(shlex.join(command) + "\n", encoding="utf-8")
    (folder / "log.txt").write_text(done.stderr, encoding="utf-8")
    return folder

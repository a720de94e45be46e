"""Runs the compilers in child processes, so that a crash is an exception with a reproducer."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

Finished = subprocess.CompletedProcess[str]
_Result = TypeVar("_Result")
_IS_CANCELLED = ContextVar[Callable[[], bool]]("is_cancelled", default=lambda: False)
_BESIDE = ContextVar[Future[Any] | None]("beside", default=None)
_POLL_SECONDS = 0.1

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
    pipe = subprocess.PIPE
    with subprocess.Popen(
        tied, stdin=pipe, stdout=pipe, stderr=pipe, cwd=cwd, env=env, encoding="utf-8", errors="replace"
    ) as child:
        try:
            stdout, stderr = _communicate(child, text)
        finally:
            child.kill()
    if child.returncode == -signal.SIGINT:
        raise KeyboardInterrupt
    return Finished(tied, child.returncode, stdout, stderr)


def _communicate(child: subprocess.Popen[str], text: str) -> tuple[str, str]:
    if text:  # a second `communicate` would not write what is left of it
        return child.communicate(text)
    while not _IS_CANCELLED.get()():
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=_POLL_SECONDS)
    raise CancelledError


@contextlib.contextmanager
def in_background(work: Callable[[], _Result]) -> Iterator[Future[_Result]]:
    """For work that mostly waits for `run`. If the block ends first, as on an error, that child is killed."""
    result, left = Future[_Result](), threading.Event()

    def attempt() -> None:
        _IS_CANCELLED.set(left.is_set)
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=attempt, name="scaledmm-compiler")
    thread.start()
    outer = _BESIDE.set(result)
    try:
        yield result
    finally:
        _BESIDE.reset(outer)
        left.set()
        thread.join()


def is_busy() -> bool:
    """Whether the work that this thread put in the background still goes on."""
    return (work := _BESIDE.get()) is not None and not work.done()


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

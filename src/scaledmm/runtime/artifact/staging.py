"""Writes files so that a failure leaves what was there before, and nothing of the user's is ever lost.

A model has several files, and only one rename is atomic. So the new files are written in a scratch folder, and renaming
that folder to `_COMMITTED` makes them the model. They are then moved to their places. A reader prefers a file that is
still in `_COMMITTED`, and the next writer finishes the moves of one that was killed.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from scaledmm.errors import InputError
from scaledmm.runtime.artifact import ownership, permissions
from scaledmm.runtime.artifact.manifest import MANIFEST, MODULE, PROGRAM, WEIGHTS

_STAGE_PREFIX = ".scaledmm-partial-"
_COMMITTED = ".scaledmm-committed"


class WriteError(InputError):
    """The file system refused a write, as when it is full."""


def current(folder: Path, name: str) -> Path:
    """Where the model in `folder` has its file `name`."""
    committed = folder / _COMMITTED / name
    return committed if os.path.lexists(committed) else folder / name


@contextlib.contextmanager
def locked(folder: Path, exclusive: bool, wait: bool = True) -> Iterator[None]:
    """Keeps readers and writers of a folder apart. Where there are no locks a writer fails, so a reader needs none."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            if exclusive:
                fault = f"its folder cannot be locked ({error.strerror}), so write to a local disk and copy from there"
                raise OSError(error.errno, fault) from None
        yield


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields a path to write, which takes the place and the permissions of `path` if the block ends well."""
    with explained(path):
        if path.is_dir():
            raise InputError(f"{path} is a folder; name a file to write")
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            yield path
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with stage(path.parent) as staged:
            yield staged / path.name
            _prepare(staged / path.name, path)
            (staged / path.name).replace(path)


@contextlib.contextmanager
def replacing_model(folder: Path, names: Collection[str]) -> Iterator[Path]:
    """Yields a folder in which to write `names`. They replace the model in `folder` if the block ends well."""
    check_destination(folder, names)
    with explained(folder), _made(folder), stage(folder) as staged:
        yield staged
        for name in names:
            # A file that the earlier model lacks is as private as that model's weights.
            _prepare(staged / name, current(folder, name), current(folder, WEIGHTS))
        permissions.inherit(staged, folder)  # readers may have to look in it
        with locked(folder, exclusive=True):
            _check_files(folder, names)  # again, as writing may have taken minutes
            _commit(staged, folder)


@contextlib.contextmanager
def filling_folder(folder: Path, last: str) -> Iterator[Path]:
    """Yields a folder whose files move to the new or empty `folder` if the block ends well, the file `last` last."""
    check_empty(folder)
    with explained(folder), _made(folder), stage(folder) as staged:
        yield staged
        names = sorted((path.name for path in staged.iterdir()), key=lambda name: name == last)
        with locked(folder, exclusive=True):
            check_empty(folder)  # again, as writing may have taken minutes
            try:
                for name in names:
                    (staged / name).rename(folder / name)
            except BaseException:
                for name in names:
                    if not (staged / name).exists():
                        (folder / name).rename(staged / name)
                raise


def check_empty(folder: Path) -> None:
    with explained(folder):
        if os.path.lexists(folder) and not folder.is_dir():
            raise InputError(f"{folder} exists and is not a folder; choose a new folder")
        if folder.exists() and any(not path.name.startswith(_STAGE_PREFIX) for path in folder.iterdir()):
            raise InputError(f"{folder} is not empty, and its files are kept; choose a new folder, or empty it")


@contextlib.contextmanager
def _made(folder: Path) -> Iterator[None]:
    """A folder that is new goes again if the block fails."""
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        if created:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


def check_destination(folder: Path, extra_files: Collection[str] = ()) -> None:
    """Raises InputError if writing a model to `folder` would replace anything but an earlier model."""
    with explained(folder), locked(folder, exclusive=False):
        if os.path.lexists(folder) and not folder.is_dir():
            raise InputError(f"{folder} exists and is not a folder; choose another place for the model")
        _check_files(folder, [MANIFEST, MODULE, WEIGHTS, *extra_files])


def _check_files(folder: Path, names: Collection[str]) -> None:
    ours, waiting = _compiled_files(folder), (path.name for path in (folder / _COMMITTED).glob("*"))
    stopped = ownership.listed(folder / MANIFEST).keys() & {PROGRAM}  # edited IR would lose its weights
    for name in sorted({*names, *waiting, *stopped} - ours):
        if os.path.lexists(folder / name):
            raise InputError(
                f"{folder / name} is not part of a compiled model, or was changed since, and is kept; "
                "move or delete it, or choose another folder"
            )


def _compiled_files(folder: Path) -> set[str]:
    return ownership.compiled_files(folder, folder / MANIFEST, folder / _COMMITTED / MANIFEST)


def _commit(staged: Path, folder: Path) -> None:
    """Only renames, which need no space. Once begun they are finished, even through a Ctrl-C."""
    _move_in(folder)
    try:
        staged.rename(folder / _COMMITTED)
        _move_in(folder)
    except KeyboardInterrupt:
        _move_in(folder)
        raise


def _move_in(folder: Path) -> None:
    """It may stop at any step and start again: the two manifests, which say what is left to do, change last."""
    committed = folder / _COMMITTED
    if committed.is_symlink() or not committed.is_dir():
        return
    if (committed / MANIFEST).exists():
        names = {MANIFEST, *ownership.listed(committed / MANIFEST)}
        for name in _compiled_files(folder) - names:
            (folder / name).unlink()
        for name in sorted(names, key=lambda name: name == MANIFEST):
            if (committed / name).exists():
                (committed / name).replace(folder / name)
    shutil.rmtree(committed)


@contextlib.contextmanager
def stage(parent: Path) -> Iterator[Path]:
    """A private folder, locked while in use. One that is unlocked and has files was left by a killed process."""
    for abandoned in parent.glob(f"{_STAGE_PREFIX}*"):
        with contextlib.suppress(OSError):
            if any(abandoned.iterdir()):
                with locked(abandoned, exclusive=True, wait=False):
                    shutil.rmtree(abandoned)
    scratch = parent / f"{_STAGE_PREFIX}{secrets.token_hex(8)}"
    scratch.mkdir(mode=0o700)
    try:
        with locked(scratch, exclusive=True):
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _prepare(new: Path, *earlier: Path) -> None:
    """Readies `new` to succeed the first of these files that exists."""
    if old := next(filter(Path.exists, earlier), None):
        # Some file systems report a full disk only here. It is slow, so it is done when there is something to lose.
        with new.open("rb") as file:
            os.fsync(file.fileno())
        permissions.inherit(new, old)


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns an OSError into a WriteError about `path`."""
    try:
        yield
    except OSError as error:
        state = "it holds a whole model" if os.path.lexists(path / _COMMITTED) else "what was there is unchanged"
        raise WriteError(f"cannot write {path}: {error.strerror or error}; {state}") from None

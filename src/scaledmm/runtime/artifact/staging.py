"""Writes files so that a failure leaves what was there before, and nothing of the user's is ever lost."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from scaledmm.core import documents
from scaledmm.errors import InputError
from scaledmm.runtime.artifact.manifest import FORMAT, MANIFEST, MODULE, WEIGHTS, is_plain_name

_STAGE_PREFIX = ".scaledmm-partial-"


@contextlib.contextmanager
def locked(folder: Path, exclusive: bool, wait: bool = True) -> Iterator[bool]:
    """Keeps readers and writers of a folder apart. Yields whether the lock is held: some file systems have none."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB))
            held = True
        except OSError:
            held = False
        yield held


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` if the block ends well."""
    with _explained(path):
        if path.is_dir():
            raise InputError(f"{path} is a folder; name a file to write")
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            yield path
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with stage(path.parent) as staged:
            yield staged / path.name
            _flush(staged / path.name, path)
            (staged / path.name).replace(path)


@contextlib.contextmanager
def replacing_model(folder: Path, names: Collection[str]) -> Iterator[Path]:
    """Yields a folder in which to write `names`. They replace the model in `folder` if the block ends well."""
    check_destination(folder, names)
    with _explained(folder):
        created = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with stage(folder) as staged:
                yield staged
                for name in names:
                    _flush(staged / name, folder / name)
                with locked(folder, exclusive=True):
                    _move_in(staged, folder, names)
        except BaseException:
            if created:
                with contextlib.suppress(OSError):
                    folder.rmdir()
            raise


def check_destination(folder: Path, names: Collection[str] = (MANIFEST, MODULE, WEIGHTS)) -> None:
    """Raises InputError if writing a model to `folder` would replace anything but an earlier model."""
    with _explained(folder), locked(folder, exclusive=False):
        if os.path.lexists(folder) and not folder.is_dir():
            raise InputError(f"{folder} exists and is not a folder; choose another place for the model")
        ours = _written_by_us(folder)
        for name in names:
            if (folder / name).is_dir() or (os.path.lexists(folder / name) and name not in ours):
                raise InputError(f"{folder / name} is not part of a compiled model, and is kept; choose another folder")


def _written_by_us(folder: Path) -> set[str]:
    """The files of the model in `folder`. Its manifest may be damaged: compiling again is the suggestion for that."""
    try:
        document = documents.read_json(folder / MANIFEST)
    except InputError:
        document = {}
    if document.get("format") == FORMAT and isinstance(document.get("files"), dict):
        return {MANIFEST, MODULE, WEIGHTS, *filter(is_plain_name, document["files"])}
    ours = set()
    if _starts_with(folder / WEIGHTS, b'"scaledmm_compile_id"'):
        ours |= {MODULE, WEIGHTS} if document else {MANIFEST, MODULE, WEIGHTS}
    if _starts_with(folder / MANIFEST, f'"format": "{FORMAT}"'.encode()):
        ours |= {MANIFEST, MODULE, WEIGHTS}
    return ours


def _starts_with(path: Path, mark: bytes) -> bool:
    try:
        with documents.open_file(path) as file:
            return mark in file.read(64)
    except InputError:
        return False


def _move_in(staged: Path, folder: Path, names: Collection[str]) -> None:
    """Only renames, which need no space. Once begun they are finished, even through a Ctrl-C."""
    stale = _written_by_us(folder) - set(names)

    def move() -> None:
        for name in sorted(names, key=lambda name: name == MANIFEST):
            if (staged / name).exists():
                (staged / name).replace(folder / name)

    try:
        move()
    except KeyboardInterrupt:
        move()
        raise
    for name in stale:
        if not (folder / name).is_dir():
            (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def stage(parent: Path) -> Iterator[Path]:
    """A scratch folder, locked while in use. One that is unlocked and has files was left by a killed process."""
    for abandoned in parent.glob(f"{_STAGE_PREFIX}*"):
        with contextlib.suppress(OSError):
            if any(abandoned.iterdir()):
                with locked(abandoned, exclusive=True, wait=False) as held:
                    if held:
                        shutil.rmtree(abandoned)
    scratch = parent / f"{_STAGE_PREFIX}{secrets.token_hex(8)}"
    scratch.mkdir()
    try:
        with locked(scratch, exclusive=True):
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _flush(new: Path, old: Path) -> None:
    """Some file systems report a full disk only here. It is slow, so it is done when there is something to lose."""
    if old.exists():
        with new.open("rb") as file:
            os.fsync(file.fileno())


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}; what was there is unchanged") from None

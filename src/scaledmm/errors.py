"""The exceptions that scaledmm raises, each with the exit status of a command that meets it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Origin:
    """Where an operation comes from, in the user's terms. Either part may be unknown."""

    layer: str = ""
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else ""
        if self.layer and place:
            return f"layer {self.layer!r} ({place})"
        return f"layer {self.layer!r}" if self.layer else place


@dataclass(frozen=True)
class Diagnostic:
    """One fault of one operation."""

    origin: Origin
    message: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.message}" if str(self.origin) else self.message


_FOLDER_OF_ORIGIN = re.compile(r"""^(layer (?:'.*?'|".*?") \()?+.*?[/\\](?=[^/\\]*?:\d+\)?: )""")


def without_folder(message: str) -> str:
    """A diagnostic with only the name of its file, for a message that is stored and may leave this machine."""
    return _FOLDER_OF_ORIGIN.sub(r"\1", message)


class Error(Exception):
    """Base of every error that scaledmm raises."""

    _exit_status = 2


class _ProgramError(Error):
    def __init__(self, *faults: Diagnostic | str) -> None:
        self._diagnostics = tuple(Diagnostic(Origin(), f) if isinstance(f, str) else f for f in faults)
        super().__init__("\n".join(map(str, self._diagnostics)))


class InvalidProgramError(_ProgramError):
    """A call breaks the operator's contract. The message has one line for each fault."""


class UnsupportedProgramError(_ProgramError):
    """The program is valid, but scaledmm does not compile it. The message gives the reason."""

    _exit_status = 3


class InputError(Error):
    """A file is bad, an option is unknown, or a call does not fit the model's signature."""


class DeviceError(Error):
    """The device that a model needs is missing, or is another one."""

    _exit_status = 3


class CompilerError(Error):
    """The compiler failed on a valid program. `reproducer` is a folder that shows the failure again."""

    _exit_status = 4

    def __init__(self, message: str, reproducer: Path | None = None) -> None:
        super().__init__(message)
        self.reproducer = reproducer


@contextlib.contextmanager
def needing(what: str, packages: str) -> Iterator[None]:
    """For a late import of something that an install may lack."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{what} needs {error.name}; install {packages}") from error

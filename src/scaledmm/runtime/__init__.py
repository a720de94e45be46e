"""Opens and calls compiled models. It needs neither torch nor a compiler."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from scaledmm.runtime import folder
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.model import Model

__all__ = ["Model", "load", "open_temporary"]


def load(path: str | os.PathLike[str], threads: int | None = None, *, check_weights: bool = False) -> Model:
    """As `scaledmm.load`, but a compiled checkpoint too comes back as a plain model."""
    executable = Executable(folder.read(folder.as_path(path)), threads)
    if check_weights:
        executable.folder.check_weights()
    executable.open()
    return Model(executable)


def open_temporary(directory: tempfile.TemporaryDirectory[str], threads: int | None) -> Model:
    """A model that keeps `directory` alive. It needs its device only once called, so any machine can save it."""
    return Model(Executable(folder.read(Path(directory.name)), threads), directory)

"""Opens and calls compiled models. It needs neither torch nor a compiler."""

from __future__ import annotations

import os

from scaledmm import targets
from scaledmm.runtime.artifact import folder
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.model import Model

__all__ = ["Model", "open_executable"]


def open_executable(
    path: str | os.PathLike[str], threads: int | None = None, *, check_weights: bool = False, device: object = None
) -> Executable:
    """A folder, loaded on its device, to be called on flat lists of tensors."""
    executable = Executable(folder.read(folder.as_path(path)), threads, device=targets.device_index(device))
    if check_weights:
        executable.folder.check_weights()
    executable.open()
    return executable

"""Opens and calls compiled models. It needs neither torch nor a compiler."""

from __future__ import annotations

import os

from scaledmm import targets
from scaledmm.runtime.artifact import folder
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.model import Model

__all__ = ["Model", "open_executable"]


def open_executable(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    check_weights: bool = False,
    device: object = None,
    load: bool = True,
) -> Executable:
    """A folder, to be called on flat lists of tensors. Without `load`, its device is not opened yet."""
    executable = Executable(folder.read(folder.as_path(path)), threads, device=targets.device_index(device))
    if check_weights:
        executable.folder.check_weights()
    if load:
        executable.open()
    return executable

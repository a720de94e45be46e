"""`scaledmm.load`, which needs neither torch nor a compiler."""

from __future__ import annotations

import os
from typing import Any

from scaledmm import runtime
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.llm import settings
from scaledmm.runtime.llm.language_model import LanguageModel
from scaledmm.runtime.texts import models
from scaledmm.runtime.texts import settings as text_settings
from scaledmm.runtime.translation.model import EncoderDecoder


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    check_weights: bool = False,
    device: int | str | None = None,
) -> Any:
    """Opens a folder that `scaledmm compile` or `save` wrote. The weights are mapped, not read.

    A compiled checkpoint comes back as `from_pretrained` returns it. `threads` is the number of CPU threads, by
    default one a core. `check_weights` reads every weight and compares its hash. `device` is a GPU's index, by
    default 0. Raises InputError for a damaged folder, and DeviceError if this machine cannot run the model.
    """
    return model_of(runtime.open_executable(path, threads, check_weights=check_weights, device=device))


def model_of(executable: Executable) -> runtime.Model | LanguageModel | models.Embedder | models.Classifier:
    """With the methods of the task that the folder was compiled for."""
    if texts := text_settings.of_folder(executable.folder):
        return models.of_executable(executable, texts)
    if not settings.is_language_model(executable.folder):
        return runtime.Model(executable)
    return (EncoderDecoder if settings.of_folder(executable.folder).source else LanguageModel)(executable)

"""The model that is evaluated, in each form that a user may give it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram

from scaledmm import api, checkpoints, runtime
from scaledmm.driver import pipeline
from scaledmm.errors import InputError
from scaledmm.runtime.artifact import folder
from scaledmm.runtime.loading import load
from scaledmm.runtime.texts.models import TextModel
from scaledmm.runtime.translation.model import EncoderDecoder

if TYPE_CHECKING:
    from scaledmm.checkpoints.catalogue import Task


class Subject:
    """It is compiled only when `opened` is read, so that a bad request is found first."""

    def __init__(self, given: Any, options: dict[str, Any], ranked: bool) -> None:
        self._given, self.ranked = given, ranked
        self._options: dict[str, Any] = {
            name: list(value) if isinstance(value, Iterator) else value  # ranking reads them a second time
            for name, value in options.items()
            if value is not None and not (isinstance(value, dict) and not value)
        }
        self._open = _opener(given)
        known = list(inspect.signature(self._open).parameters)[1:]
        if unknown := [name for name in self._options if name not in known]:
            takes = f"this model takes only {', '.join(known)}" if known else "a loaded model takes none"
            raise InputError(f"{unknown[0]} is no option here: {takes}")
        if ranked and not (self._is_checkpoint or isinstance(given, torch.nn.Module)):
            raise InputError(
                "ranking needs each quantised layer by itself, which a compiled model does not hold; in its place, "
                "give the checkpoint with its options, such as --quantize, or in Python the quantised module"
            )

    @functools.cached_property
    def opened(self) -> Any:
        return self._open(self._given, **self._options)

    def quantised_module(self) -> torch.nn.Module:
        """Its layers run in eager, and have the original's names."""
        if not self._is_checkpoint:
            module: torch.nn.Module = self._given
            return module
        source, choices, task = self._checkpoint
        return task.module(source, dataclasses.replace(choices, dtype="float32"))

    @functools.cached_property
    def _checkpoint(self) -> tuple[Path, checkpoints.Choices, Task]:
        from scaledmm.checkpoints import catalogue

        names = inspect.signature(checkpoints.Choices.of).parameters
        choices = checkpoints.Choices.of(**{name: self._options[name] for name in names if name in self._options})
        source = checkpoints.locate(self._given, self._options.get("revision"), choices.quantize, choices.task)
        return source, choices, catalogue.task_of(source, choices)

    @property
    def has_a_task_of_its_own(self) -> bool:
        """Whether it comes from a checkpoint, and is no causal language model."""
        if self._is_checkpoint:
            from scaledmm.checkpoints import catalogue

            return self._checkpoint[2] is not catalogue.TASKS[catalogue.GENERATION]
        return self._open is not api.compile and isinstance(self.opened, (TextModel, EncoderDecoder))

    def check_is_language_model(self) -> None:
        is_program = self._open is api.compile and not _holds_mlir(self._given)  # TOSA may be a checkpoint's
        if is_program or (not self._is_checkpoint and isinstance(self.opened, runtime.Model)):
            raise InputError("this model was not compiled from a language model's checkpoint; give inputs (--input)")

    def revision_of(self, original: object) -> str | None:
        """A checkpoint that is its own original is so at the same revision."""
        return self._options.get("revision") if self._is_checkpoint and original == self._given else None

    @property
    def _is_checkpoint(self) -> bool:
        return self._open is checkpoints.from_pretrained


def _opener(given: Any) -> Callable[..., Any]:
    if isinstance(given, ExportedProgram):
        return api.compile
    if not isinstance(given, (str, os.PathLike)):
        if not (callable(given) or isinstance(given, TextModel)):
            raise InputError(f"the model is a {type(given).__name__}; give a compiled model, a module or a path")
        return lambda loaded: loaded
    if folder.is_model(Path(given)):
        return load
    return api.compile if Path(given).suffix.lower() == ".pt2" or _holds_mlir(given) else checkpoints.from_pretrained


def _holds_mlir(given: object) -> bool:
    return isinstance(given, (str, os.PathLike)) and pipeline.is_mlir(Path(given))

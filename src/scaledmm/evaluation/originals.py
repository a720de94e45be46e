"""The unquantised model, in eager PyTorch."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from scaledmm import checkpoints
from scaledmm.errors import InputError
from scaledmm.importer import files
from scaledmm.importer.exporting import snapshots
from scaledmm.reference.emulation import emulate


class LanguageModel:
    """A checkpoint, or a module of transformers. Its weights are read only when `module` is."""

    def __init__(self, given: Any, revision: str | None) -> None:
        if _is_program(given) or not isinstance(given, (str, os.PathLike, torch.nn.Module)):
            raise InputError("on a text, the original is a checkpoint or a model of transformers; or else give inputs")
        self._given = given if isinstance(given, torch.nn.Module) else folder_of(given, revision)

    @functools.cached_property
    def module(self) -> Any:
        from scaledmm.checkpoints.models import pretrained

        return pretrained.language_model(self._given) if isinstance(self._given, Path) else self._given

    def tokenizer(self) -> Any:
        from scaledmm.checkpoints.files.tokenizer import loaded

        name = self._given if isinstance(self._given, Path) else getattr(self._given, "name_or_path", "")
        if not (
            name and checkpoints.is_checkpoint(name) and ((folder := folder_of(name)) / "tokenizer.json").is_file()
        ):
            raise InputError("the original has no tokenizer.json; save its tokenizer beside it, or give token ids")
        return loaded(folder)


def module(given: Any, with_head: bool) -> torch.nn.Module:
    """`with_head` says whether a checkpoint is to give its task's logits, or its hidden states."""
    if isinstance(given, torch.nn.Module):
        return given
    if _is_program(given):
        return (given if isinstance(given, ExportedProgram) else files.load_program(given)).module()
    if not isinstance(given, (str, os.PathLike)):
        raise InputError(f"the original is a {type(given).__name__}; give a module, a program or a checkpoint")
    from scaledmm.checkpoints.models import pretrained

    return pretrained.any_model(folder_of(given), with_head)


@contextlib.contextmanager
def in_inference(*models: object) -> Iterator[None]:
    """Modules run without dropout in this block, and are as they were after it."""
    with contextlib.ExitStack() as stack, torch.no_grad(), emulate():
        for model in models:
            if isinstance(model, torch.nn.Module):
                stack.enter_context(snapshots.kept(model, buffers=True))
                for part in model.modules():  # a program's module refuses `eval()`
                    part.training = False
        yield


def _is_program(given: object) -> bool:
    is_file = isinstance(given, (str, os.PathLike)) and Path(given).suffix.lower() == ".pt2"
    return is_file or isinstance(given, ExportedProgram)


def folder_of(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    from scaledmm.checkpoints.files import sources

    folder = sources.locate(source, revision, lambda _: None)
    if not checkpoints.is_checkpoint(folder):
        raise InputError(f"{source} is a compiled model; the original is the checkpoint or program that it came from")
    return folder

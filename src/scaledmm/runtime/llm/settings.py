"""What a compiled folder needs to generate, beside its module."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from scaledmm.core import documents, records
from scaledmm.core.fields import Fields
from scaledmm.errors import InputError
from scaledmm.runtime.artifact.folder import Folder

FILE = "generation.json"


@dataclass(frozen=True)
class Settings:
    context: int  # the most tokens in one sequence
    vocabulary: int
    stop_tokens: tuple[int, ...]
    pad_token: int | None
    rows: int = 1  # the sequences that the cache holds at once


def of_checkpoint(folder: Path, context: int, vocabulary: int) -> Settings:
    config = Fields.read(folder / "config.json")
    generation = Fields.read(folder / "generation_config.json", optional=True)
    stop_tokens = generation.items("eos_token_id", int, default=config.items("eos_token_id", int, default=[]))
    pad_token = generation.get("pad_token_id", int, default=config.get("pad_token_id", int, default=None))
    return Settings(context, vocabulary, tuple(stop_tokens), pad_token)


def of_folder(folder: Folder) -> Settings:
    if not is_language_model(folder):
        raise InputError(f"{folder.path} was not compiled from a checkpoint, so it cannot generate; run it instead")
    what = str(folder.path / FILE)
    return records.decode(Settings, documents.parse_json(folder.contents[FILE][:], what), what, ignore_unknown=True)


def is_language_model(folder: Folder) -> bool:
    return FILE in folder.contents

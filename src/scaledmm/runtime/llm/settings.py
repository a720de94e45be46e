"""What a compiled folder needs to generate, beside its module."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scaledmm.core import documents, records
from scaledmm.core.fields import Fields
from scaledmm.errors import InputError
from scaledmm.runtime.artifact.folder import Folder

FILE = "generation.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
# A model that was written as TOSA has these in place of `main`: for a fixed number of tokens, and for one.
PREFILL, DECODE = "prefill", "decode"
ENCODE = "encode"  # an encoder-decoder has this beside `main`


@dataclass(frozen=True)
class Speech:
    """Whisper's tokens, and the choices that its checkpoint makes among them."""

    languages: dict[str, int]  # by code, and by name
    tasks: dict[str, int]
    forced: tuple[int | None, ...]  # after the first token, unless a language or a task is named
    no_timestamps: int | None
    language: str | None
    task: str | None


@dataclass(frozen=True)
class Source:
    """What an encoder-decoder reads."""

    start: int  # the decoder's first token
    longest: int  # the most positions that the encoder gives
    features: tuple[int, int] | None = None  # the shape of a source of floats; None for token ids
    speech: Speech | None = None


@dataclass(frozen=True)
class Settings:
    context: int  # the most tokens in one sequence
    vocabulary: int
    stop_tokens: tuple[int, ...]
    pad_token: int | None
    # The defaults are those of format 1.
    rows: int = 1  # the sequences that the cache holds at once
    chunk: int = 512  # the most tokens in one step
    rewind: int | None = None  # how many of its last tokens a sequence can take back; None for all
    switch: int | None = None  # the length past which all of a text is rotated by other angles
    skipped: dict[str, int] = field(default_factory=dict)  # how many tensors of each kind the compile left out
    defaults: dict[str, Any] = field(default_factory=dict)  # the checkpoint's options for generating
    source: Source | None = None  # of an encoder-decoder
    own_context: int | None = None  # the most tokens that the checkpoint allows


def special_tokens(folder: Path) -> tuple[tuple[int, ...], int | None]:
    """A checkpoint's stop tokens, and its token for padding."""
    config = Fields.read(folder / "config.json")
    generation = Fields.read(folder / "generation_config.json", optional=True)
    stop_tokens: list[int] = []
    pad_token = None
    for fields in (config.child("text_config", optional=True), config, generation):
        stop_tokens = fields.items("eos_token_id", int, default=stop_tokens)
        pad_token = fields.get("pad_token_id", int, default=pad_token)
    return tuple(stop_tokens), pad_token


def of_folder(folder: Folder) -> Settings:
    if not is_language_model(folder):
        raise InputError(f"{folder.path} was not compiled from a checkpoint that generates, so it cannot generate")
    what = str(folder.path / FILE)
    return records.decode(Settings, documents.parse_json(folder.contents[FILE][:], what), what, ignore_unknown=True)


def warn_if_shortened(settings: Settings) -> None:
    """For a context that the user did not choose."""
    if settings.context < (settings.own_context or 0):
        warnings.warn(
            f"the context is {settings.context:,} tokens, to bound the cache's memory, though the model allows "
            f"{settings.own_context:,}; give context (or --context) to choose it yourself",
            stacklevel=1,
        )


def is_language_model(folder: Folder) -> bool:
    return FILE in folder.contents

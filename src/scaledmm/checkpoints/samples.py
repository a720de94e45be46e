"""The texts that a checkpoint is calibrated on, as token ids: the user's, or ones that the model writes itself."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

import torch

from scaledmm.checkpoints.files.tokenizer import loaded
from scaledmm.checkpoints.models.step import Step
from scaledmm.core.progress import Progress
from scaledmm.errors import InputError
from scaledmm.ops.cached import MOST_TOKENS
from scaledmm.runtime.llm.settings import Settings

SAMPLED_TEXTS, SAMPLED_TOKENS = 48, 128
_MOST_GIVEN_TOKENS = 1 << 16  # memory holds their activations
_COMMON_SHARE = 0.1  # of a vocabulary, whose tokens are in the order of their frequency


def sampled(step: Step, settings: Settings, folder: Path, progress: Progress) -> list[list[int]]:
    """Each text starts with a random token, so that they differ, and goes on by the model's own distribution."""
    progress.stage("sampling texts", 0)
    generator, rows = torch.Generator().manual_seed(0), torch.arange(settings.rows)
    opening = loaded(folder)("").input_ids[:1] if (folder / "tokenizer.json").is_file() else []
    common = max(2, int(settings.vocabulary * _COMMON_SHARE))
    columns = [torch.full_like(rows, token) for token in opening]
    columns.append(torch.randint(common, rows.shape, generator=generator))
    for position in range(settings.context - 1):
        positions = torch.full_like(rows, position)
        with torch.no_grad():
            logits = step(columns[position], positions, rows, rows, positions + 1)
        if not logits.amax(1).isfinite().all():
            raise InputError(f"{folder} gives a NaN or an infinity as it samples text; calibrate it on texts instead")
        if position + 1 == len(columns):
            logits[:, [token for token in settings.stop_tokens if 0 <= token < settings.vocabulary]] = -torch.inf
            totals = logits.softmax(1).cumsum(1)
            drawn = torch.rand(len(rows), 1, generator=generator) * totals[:, -1:]
            columns.append(torch.searchsorted(totals, drawn).squeeze(1))
        progress.advance(40 / settings.context)
    texts: list[list[int]] = torch.stack(columns, 1).tolist()
    return texts


def cut(texts: Sequence[str | Sequence[int]], folder: Path, context: int) -> list[list[int]]:
    """Into windows, each with the tokenizer's opening token. Of too many, some are taken evenly from first to last."""
    length, windows = min(MOST_TOKENS, context), list[list[int]]()
    has_text = any(isinstance(text, str) for text in texts)
    if has_text and not (folder / "tokenizer.json").is_file():
        raise InputError(f'{folder} has no tokenizer.json; calibrate on lists of token ids, or on "self"')
    tokenize = functools.partial(loaded(folder), verbose=False) if has_text else None
    for text in texts:
        if not isinstance(text, str) and any(isinstance(part, str) for part in text):
            raise InputError("the calibration holds a pair of texts, which only a classifier takes; give texts alone")
        ids, opening = text, []
        if tokenize and isinstance(text, str):
            ids, opening = tokenize(text, add_special_tokens=False).input_ids, tokenize("").input_ids[:1]
        step = length - len(opening)
        windows += [[*opening, *map(int, ids[start : start + step])] for start in range(0, len(ids), step)]
    if not windows:
        raise InputError('the calibration texts hold no token; give others, or "self"')
    return windows[:: -(-sum(map(len, windows)) // _MOST_GIVEN_TOKENS)]


def check_ids(texts: Sequence[Sequence[int]], vocabulary: int) -> None:
    if outside := [token for text in texts for token in text if not 0 <= token < vocabulary]:
        raise InputError(f"the calibration holds the token {outside[0]}, outside the vocabulary of {vocabulary}")

"""The tokens that tell Whisper its language and its task, as transformers chooses them."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.errors import InputError
from scaledmm.runtime.llm.settings import Speech

UNKNOWN = -1  # in place of a language that the model is to detect


def prompt(speech: Speech, language: object, task: object) -> list[int]:
    """After the decoder's first token."""
    language, task = speech.language if language is None else language, speech.task if task is None else task
    tokens = list(speech.forced) if language is None and task is None else []
    if language is not None:
        tokens = [_token("language", language, speech.languages)]
    elif speech.languages and (not tokens or tokens[0] is None):
        tokens = [UNKNOWN, *tokens[1:]]
    if task is not None or (language is not None and speech.tasks):
        tokens.append(_token("task", "transcribe" if task is None else task, speech.tasks))
    if tokens[-1:] != [speech.no_timestamps]:
        tokens.append(speech.no_timestamps)
    return [token for token in tokens if token is not None]


def _token(option: str, given: object, known: Mapping[str, int]) -> int:
    if not known:
        raise InputError(f"this model has no choice of {option}; leave it out")
    if (name := str(given).lower().strip("<|>")) not in known:
        raise InputError(f"{option} is {given!r}; it must be one of {', '.join(known)}")
    return known[name]

"""Drives the compiled steps of a language model, and knows which tokens its KV cache holds."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.runtime import Model
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.llm import settings

_CHUNK = 512  # tokens in one call, which bounds the memory that a long prompt takes
_NOTHING = np.empty(0, np.int64)


class Decoder:
    """A text is a whole sequence of token ids, checked by the caller. Call with `turn` held."""

    def __init__(self, executable: Executable) -> None:
        self._step, self.settings = Model(executable), settings.of_folder(executable.folder)
        self._executable, self.turn = executable, threading.Lock()
        self._held = _NOTHING

    def logits(self, text: Array) -> Array:
        """The float32 logits [tokens, vocabulary] of every token."""
        self._start_afresh_after_a_fork()
        return np.concatenate([self._feed(text, start, every=True) for start in range(0, len(text), _CHUNK)])

    def next_logits(self, texts: Sequence[Array]) -> Array:
        """The logits [texts, vocabulary] after each of at most `settings.rows` texts.

        Only the tokens that the cache does not hold are computed.
        """
        self._start_afresh_after_a_fork()
        (text,) = texts
        for start in range(_common_length(self._held, text[:-1]), len(text), _CHUNK):
            logits = self._feed(text, start, every=False)
        return logits

    def forget(self) -> None:
        """Empties the cache, so that the next text is computed whole."""
        self._held = _NOTHING

    def save(self, path: str | os.PathLike[str]) -> None:
        self._step.save(path)

    def _start_afresh_after_a_fork(self) -> None:
        if self._executable.state_is_lost:
            self._executable.reset()
            self.forget()

    def _feed(self, text: Array, start: int, every: bool) -> Array:
        tokens, self._held = text[start : start + _CHUNK], self._held[:start]
        logits: Array = self._step(tokens, np.array([start]), np.arange(0 if every else len(tokens) - 1, len(tokens)))
        self._held = text[: start + _CHUNK].copy()
        return logits


def _common_length(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())

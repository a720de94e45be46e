"""What the scheduler works on: a text whose logits somebody waits for."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Literal

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError

FinishReason = Literal["stop", "length", "context", "cancelled", "error"]


class Request(abc.ABC):
    """Its text is token ids that the caller has checked. It may grow, but never changes."""

    wants_only_the_best = False  # of each token's logits
    source: Array | None = None  # what an encoder-decoder's text follows from

    def __init__(self, text: Array, first_wanted: int) -> None:
        self.text, self.first_wanted = text, first_wanted  # the position whose logits come next
        self.finish_reason: FinishReason | None = None
        self.on_news: Callable[[], None] = lambda: None  # is called on the thread that runs the step
        self._error: Exception | None = None

    @property
    def prefix(self) -> int:
        """How many of its first tokens are worth keeping in the cache."""
        return len(self.text)

    @property
    def is_paused(self) -> bool:
        """While it is, it gives up its row."""
        return False

    @property
    def is_decoding(self) -> bool:
        """Whether it waits between two tokens."""
        return False

    def has_ended(self) -> bool:
        return self.finish_reason is not None

    def end(self, reason: FinishReason) -> None:
        self.finish_reason = self.finish_reason or reason

    def fail(self, error: Exception) -> None:
        self._error = error
        self.end("error")
        self.on_news()

    def raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def deliver(self, results: Array, only_the_best: bool) -> None:
        """The thread may be another request's, so a failure is kept for this one's own reader."""
        try:
            self._take(results, only_the_best)
            self.on_news()
        except Exception as error:
            self.fail(error)
        except BaseException:
            self.fail(InputError("another call was interrupted while it chose this one's token; try again"))
            raise

    @abc.abstractmethod
    def _take(self, results: Array, only_the_best: bool) -> None:
        """`results` are the logits [positions, vocabulary] from `first_wanted` on, or else the best token of each."""


class Scoring(Request):
    """Keeps the logits, and adds no token."""

    def __init__(self, text: Array, first_wanted: int, vocabulary: int) -> None:
        super().__init__(np.array(text), first_wanted)
        self.logits = np.empty((len(text) - first_wanted, vocabulary), np.float32)

    def _take(self, results: Array, only_the_best: bool) -> None:
        self.logits[self.first_wanted - len(self.text) :][: len(results)] = results
        self.first_wanted += len(results)
        if self.first_wanted == len(self.text):
            self.end("length")

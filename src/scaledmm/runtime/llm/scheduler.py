"""Decodes all the requests that wait for a language model together, a step at a time."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError
from scaledmm.runtime.llm import sampling
from scaledmm.runtime.llm.requests import Request, Scoring
from scaledmm.runtime.llm.rows import Rows
from scaledmm.runtime.llm.settings import Settings

Inputs = Mapping[str, Array]


class _Piece(NamedTuple):
    """Consecutive tokens of one request, within one step."""

    row: int
    request: Request
    start: int
    stop: int

    @property
    def wanted(self) -> int:
        """How many of its last tokens' logits the request wants."""
        return max(0, self.stop - self.request.first_wanted)


class Scheduler:
    """It has no thread of its own: whoever waits for a request runs the steps, for everybody.

    `prompt_tokens` is the most tokens of prompts in a step for which other requests wait between their tokens. An
    exception leaves the scheduler usable, and fails only a request that raises it alone too.
    """

    def __init__(self, step: Callable[[Inputs], Array], settings: Settings, prompt_tokens: int | None = None) -> None:
        self._logits, self.settings, self._rows = step, settings, Rows(settings)
        self._prompt_tokens = prompt_tokens or settings.chunk
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, int] = {}  # with their rows
        self._suspects: dict[Request, int] = {}  # of a step that failed. Each goes alone, up to this position
        self._stepping: int | None = None  # the thread
        self._stepped = threading.Condition()

    def forget(self) -> None:
        """Empties the cache, so that the next texts are computed whole."""
        self._rows.forget()

    def logits(self, text: Array) -> Array:
        """The float32 logits [tokens, vocabulary] of every token."""
        return self._scored([Scoring(text, 0, self.settings.vocabulary)])

    def next_logits(self, texts: Sequence[Array]) -> Array:
        """The logits [texts, vocabulary] after each text."""
        return self._scored([Scoring(text, len(text) - 1, self.settings.vocabulary) for text in texts])

    def _scored(self, requests: Sequence[Scoring]) -> Array:
        with self.submitted(requests):
            for request in requests:
                self.run_until(request.has_ended)
                request.raise_error()
        return requests[0].logits if len(requests) == 1 else np.concatenate([each.logits for each in requests])

    @contextmanager
    def submitted(self, requests: Sequence[Request]) -> Iterator[None]:
        """Never waits. The requests join at the next step that has rows for them, and leave when the block ends."""
        try:
            self._waiting.extend(requests)
            yield
        finally:
            for request in requests:
                request.end("cancelled")

    @property
    def load(self) -> tuple[int, int]:
        """How many requests have a row, and how many wait for one."""
        running, waiting = (sum(not each.has_ended() for each in list(x)) for x in (self._running, self._waiting))
        return running, waiting

    def run_until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            self.step(unless=ready)

    def step(self, unless: Callable[[], bool] = bool) -> None:
        """Waits for its turn. A lock would not do, since the thread that holds one can take it again for ever."""
        thread = threading.get_ident()
        if self._stepping == thread:
            raise InputError("a logits_processor cannot call the model that it serves; load a second one for that")
        try:
            with self._stepped:
                self._stepped.wait_for(lambda: self._stepping is None or unless())
                if unless():
                    return
                self._stepping = thread
            self._step()
        finally:
            with self._stepped:
                if self._stepping == thread:
                    self._stepping = None
                    self._stepped.notify_all()

    def _step(self) -> None:
        self._release()
        self._admit()
        if not (pieces := self._pieces()):
            return
        greedy = all(piece.request.wants_only_the_best for piece in pieces)
        try:
            results = self._run(pieces, self._best if greedy else self._logits)
        except Exception as error:
            if len(pieces) == 1:
                pieces[0].request.fail(error)
            self._suspects |= {piece.request: piece.stop for piece in pieces}
            self._release()
            return
        for piece, stop in zip(pieces, np.cumsum([piece.wanted for piece in pieces]), strict=True):
            if piece.stop >= self._suspects.get(piece.request, 0):
                self._suspects.pop(piece.request, None)
            if count := piece.wanted:
                piece.request.deliver(results[stop - count : stop], greedy)
        self._release()

    def _best(self, inputs: Inputs) -> Array:
        """The likeliest token after each wanted one, as `sampling.best` gives it."""
        return sampling.best(self._logits(inputs))

    def _release(self) -> None:
        """An interrupt at any point may leave a request in both places, but never in neither."""
        for request, row in list(self._running.items()):
            if request.has_ended() or request.is_paused:
                if not request.has_ended():
                    self._waiting.appendleft(request)
                self._rows.release(row, request.prefix)
                self._suspects.pop(request, None)
                del self._running[request]

    def _admit(self) -> None:
        taken, paused = set(self._running.values()), 0
        while len(taken) < min(self.settings.rows, self.settings.chunk) and paused < len(self._waiting):
            request = self._waiting[paused]
            if not request.has_ended() and request not in self._running:
                if request.is_paused:
                    paused += 1
                    continue
                row = self._running[request] = self._rows.take(request.text, request.first_wanted, taken)
                taken.add(row)
            del self._waiting[paused]

    def _pieces(self) -> list[_Piece]:
        """Each request gets an equal share of the step, and leaves to the longer ones what it does not need."""
        pending = [
            _Piece(row, request, self._rows.start(row, request.text, request.first_wanted), len(request.text))
            for request, row in self._running.items()
        ]
        pending = [piece for piece in pending if piece.request in self._suspects][:1] or pending
        room = self.settings.chunk
        if any(piece.request.is_decoding for piece in pending):
            room = min(room, len(pending) + self._prompt_tokens)
        pieces = []
        for served, piece in enumerate(sorted(pending, key=lambda piece: piece.stop - piece.start)):
            count = min(piece.stop - piece.start, room // (len(pending) - served))
            pieces.append(piece._replace(stop=piece.start + count))
            room -= count
        return sorted(pieces, key=lambda piece: piece.row)

    def _run(self, pieces: Sequence[_Piece], step: Callable[[Inputs], Array]) -> Array:
        counts = [piece.stop - piece.start for piece in pieces]
        ends = zip(np.cumsum(counts), pieces, strict=True)
        wanted = [index for end, piece in ends for index in range(end - piece.wanted, end)]
        for row, request, start, stop in pieces:
            self._rows.begin_writing(row, request.text, start, stop)
        results = step(
            {
                "input_ids": np.concatenate([piece.request.text[piece.start : piece.stop] for piece in pieces]),
                "positions": np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces]),
                "sequences": np.repeat([piece.row for piece in pieces], counts),
                "wanted": np.array(wanted or [0]),  # a step takes at least one
                "lengths": np.repeat([len(piece.request.text) for piece in pieces], counts),
            }
        )
        for row, request, _, stop in pieces:
            self._rows.end_writing(row, request.text[:stop])
        return results

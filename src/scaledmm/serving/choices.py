"""The answers of a request, as text that comes in pieces."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from scaledmm.runtime.llm.continuation import Continuation
from scaledmm.runtime.llm.decoder import Decoder
from scaledmm.runtime.llm.generation import Generation
from scaledmm.runtime.llm.text.detokenizer import Detokenizer
from scaledmm.serving import markers
from scaledmm.serving.metrics import Metrics

# An answer is read once in a tick, and at its end. A write for each token would take a core from a fast model.
_TICK_SECONDS = 0.04
_TOKENS_A_WRITE = 64


class Piece(NamedTuple):
    text: str
    tokens: range  # the new one that it came from, if any
    finish_reason: str | None  # in the protocol's words


@dataclass
class Choice:
    """Unlike transformers', the protocol's stop strings count only in the answer, and are left out of it."""

    index: int
    request: Continuation
    detokenizer: Detokenizer
    stop_strings: Sequence[str]
    finish_reason: str | None = None
    _held: str = ""

    def read(self) -> Piece:
        """The next token's, or the last. Call it once there is news."""
        request, first, text = self.request, self.request.read, ""
        if (token := request.next_token()) is None:
            text = self._until_a_stop_string(self.detokenizer.flush())
            if self.finish_reason is None:
                text += self._held
                self.finish("stop" if request.finish_reason == "stop" else "length")
        elif token not in request.generation.stop_tokens:
            text = self._until_a_stop_string(self.detokenizer.push(token))
        return Piece(text, range(first, request.read), self.finish_reason)

    def finish(self, reason: str) -> None:
        self.finish_reason = reason
        self.request.end("stop")

    def _until_a_stop_string(self, more: str) -> str:
        if self.request.read <= (self.request.generation.processors.min_new_tokens or 0):
            return more
        text, found, self._held = markers.split(self._held + more, self.stop_strings)
        if found:
            self.finish("stop")
        return text


Pieces = AsyncGenerator[tuple[Choice, Iterator[Piece]], None]


def apart_from_stop_strings(generation: Generation) -> tuple[Generation, Sequence[str]]:
    """The first is for the scheduler, and the second for a Choice."""
    return replace(generation, stop_strings=()), generation.stop_strings


class Decoding:
    """Runs the model's scheduler on a thread of its own, for all requests."""

    def __init__(self, decoder: Decoder, metrics: Metrics) -> None:
        self.decoder, self._metrics = decoder, metrics
        self._thread = ThreadPoolExecutor(1, "scaledmm-decoding")
        metrics.gauge("answers_running", "Answers that have a row of the cache.", lambda: decoder.load[0])
        metrics.gauge("answers_waiting", "Answers that wait for a row.", lambda: decoder.load[1])

    async def pieces(self, choices: Sequence[Choice], prompt_tokens: int) -> Pieces:
        """Each time, the new pieces of one choice. Closing it frees the rows."""
        loop, news, start = asyncio.get_running_loop(), asyncio.Queue[int](), time.perf_counter()
        last_ticks: dict[int, float] = {}

        def notify(index: int) -> None:
            tick = time.perf_counter() // _TICK_SECONDS
            if tick != last_ticks.get(index) or choices[index].request.has_ended():
                last_ticks[index] = tick
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(news.put_nowait, index)

        requests, unfinished = [choice.request for choice in choices], len(choices)
        for index, request in enumerate(requests):
            request.on_news = functools.partial(notify, index)
            news.put_nowait(index)  # it may have ended without a step
        self._metrics.prompt_tokens.inc(prompt_tokens)
        with self.decoder.submitted(requests):
            self._thread.submit(self._run, requests)
            while unfinished:
                choice = choices[await news.get()]
                while not choice.finish_reason and choice.request.has_news():
                    yield choice, self._read(choice, start)
                    if choice.finish_reason:
                        unfinished -= 1
                        self._metrics.answers.labels(choice.finish_reason).inc()

    def _read(self, choice: Choice, start: float) -> Iterator[Piece]:
        """It is lazy, since a reply may finish the choice after any piece."""
        stop = choice.request.read + _TOKENS_A_WRITE
        while not choice.finish_reason and choice.request.has_news() and choice.request.read < stop:
            piece = choice.read()
            self._metrics.generated_tokens.inc(len(piece.tokens))
            if 0 in piece.tokens:
                self._metrics.first_token_seconds.observe(time.perf_counter() - start)
            yield piece

    def _run(self, requests: Sequence[Continuation]) -> None:
        for request in requests:
            try:
                self.decoder.run_until(request.has_ended)
            except Exception as error:  # or its client would wait for ever
                request.fail(error)


def usage(choices: Sequence[Choice], prompt_tokens: int) -> dict[str, Any]:
    count = sum(choice.request.read for choice in choices)
    return {"prompt_tokens": prompt_tokens, "completion_tokens": count, "total_tokens": prompt_tokens + count}

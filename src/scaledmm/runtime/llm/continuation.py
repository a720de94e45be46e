"""A request that continues a prompt, token by token, until something ends it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.runtime.llm import sampling
from scaledmm.runtime.llm.generation import Generation
from scaledmm.runtime.llm.requests import Request
from scaledmm.runtime.llm.sampling import Logprobs

if TYPE_CHECKING:
    from scaledmm.runtime.llm.text.grammars import Constraint

Decode = Callable[[list[int]], str]
_SPARE_TOKENS = 4  # before a stop string, so that the decoder sees whole characters and spaces


class Continuation(Request):
    """One thread reads its tokens, while whichever runs the scheduler adds them."""

    def __init__(
        self,
        prompt: Array,
        generation: Generation,
        context: int,
        number: int = 0,
        decode: Decode = str,
        constraint: Constraint | None = None,
    ) -> None:
        """`number` is its place in a batch. Only stop strings need `decode`."""
        self.prompt_length, self.generation = len(prompt), generation
        self._limit = generation.limit(len(prompt), context)
        self._buffer = np.empty(min(len(prompt) + self._limit, context), np.int64)
        self._buffer[: len(prompt)] = prompt
        super().__init__(self._buffer[: len(prompt)], 0 if generation.scores_prompt else len(prompt) - 1)
        self._decode, self._constraint = decode, constraint
        # Each has its own stretch of the seed's numbers, so that its tokens depend on no other's.
        self._random = np.random.Generator(np.random.PCG64(generation.seed).advance(number * self._limit))
        self.wants_only_the_best = generation.is_plainly_greedy and constraint is None
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []  # from its second token on
        self.read = 0  # how many of the new tokens
        self.most_unread: int | None = None
        if not (self._limit or generation.scores_prompt):
            self.end("length")

    @property
    def prompt(self) -> Array:
        return self._buffer[: self.prompt_length]

    @property
    def tokens(self) -> Array:
        return self.text[self.prompt_length :]

    @property
    def prefix(self) -> int:
        return self.prompt_length if self.has_ended() else len(self.text)

    def has_news(self) -> bool:
        return self.has_ended() or self.read < len(self.tokens)

    def next_token(self) -> int | None:
        """Call it once there is news. None is the end."""
        if self.read == len(self.tokens):
            self.raise_error()
            return None
        self.read += 1
        return int(self.tokens[self.read - 1])

    @property
    def is_paused(self) -> bool:
        return self.most_unread is not None and len(self.tokens) - self.read >= self.most_unread

    @property
    def is_decoding(self) -> bool:
        return len(self.text) > self.prompt_length

    def _take(self, results: Array, only_the_best: bool) -> None:
        for result in results:
            self.first_wanted += 1
            if only_the_best:
                self._append(sampling.checked(int(result)))
            elif self.first_wanted < len(self.text):
                self.prompt_logprobs.append(self._logprobs(result, int(self.text[self.first_wanted])))
            elif self._limit:
                self._append(self._chosen(result))
            else:
                self.end("length")

    def _chosen(self, logits: Array) -> int:
        generation = self.generation
        sampling.checked(int(sampling.best(logits)))
        is_last = len(self.tokens) + 1 == self._limit
        scores = generation.processors.applied(logits, self.text, self.prompt_length, generation.stop_tokens, is_last)
        if self._constraint:
            scores = np.where(self._constraint.allowed(generation.stop_tokens), scores, -np.inf)
        token = generation.sampling.choose(scores, self._random)
        if generation.top_logprobs is not None:
            self.logprobs.append(self._logprobs(logits, token))
        return token

    def _logprobs(self, logits: Array, token: int) -> Logprobs:
        return sampling.logprobs(logits, token, self.generation.top_logprobs or 0)

    def _append(self, token: int) -> None:
        self._buffer[len(self.text)] = token
        self.text = self._buffer[: len(self.text) + 1]
        if len(self.tokens) == self._limit and token in self.generation.processors.forced_eos_token_id:
            self.end("length")
        elif (
            token in self.generation.stop_tokens
            or (self._constraint and self._constraint.ends_with(token))
            or self._completes_a_stop_string()
        ):
            self.end("stop")
        elif len(self.text) == len(self._buffer):
            self.end("length" if len(self.tokens) == self._limit else "context")

    def _completes_a_stop_string(self) -> bool:
        """As in transformers, the string may start in the prompt, and the last token may run past its end."""
        if not (strings := self.generation.stop_strings):
            return False
        most_tokens = max(len(string.encode(errors="replace")) for string in strings)
        tail = self.text[-(most_tokens + _SPARE_TOKENS) :].tolist()
        now = self._decode(tail)
        earlier = len(os.path.commonprefix([self._decode(tail[:-1]), now]))  # noqa: RUF071  (these are not paths)
        return any(string in now[max(0, earlier - len(string) + 1) :] for string in strings)

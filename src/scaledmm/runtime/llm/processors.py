"""What changes a token's logits before one is chosen: penalties, tokens that are forbidden or forced, and hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError

Hook = Callable[[Array, Array], Array]  # from a text's tokens and the logits after it, to other logits


@dataclass(frozen=True)
class Processors:
    """The first three are OpenAI's. The rest are transformers', and apply in its order."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    min_length: int = 0
    min_new_tokens: int | None = None  # in place of `min_length`
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Sequence[int] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    logits_processor: Sequence[Hook] = ()

    def check(self, vocabulary: int) -> None:
        """A token that does not exist may be forbidden, but not favoured."""
        favoured = {"logit_bias": self.logit_bias, "forced_eos_token_id": self.forced_eos_token_id}
        for name, tokens in (favoured | {"forced_bos_token_id": [self.forced_bos_token_id or 0]}).items():
            if outside := [token for token in tokens if not 0 <= token < vocabulary]:
                raise InputError(f"{name} holds {outside[0]}, outside the vocabulary of {vocabulary} tokens")

    def applied(self, logits: Array, text: Array, prompt: int, stop_tokens: Sequence[int], is_last: bool) -> Array:
        """The scores of the token after `text`, whose first `prompt` tokens were given."""
        scores = logits.copy()
        if self.logit_bias:
            scores[list(self.logit_bias)] += list(self.logit_bias.values())
        if self.repetition_penalty != 1:
            seen = scores[text]
            scores[text] = np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
        if self.presence_penalty or self.frequency_penalty:
            tokens, counts = np.unique(text[prompt:], return_counts=True)
            scores[tokens] -= self.presence_penalty + self.frequency_penalty * counts
        _forbid(scores, [*self._repeats(text), *self._bad_words(text, stop_tokens)])
        if len(text) < (self.min_length if self.min_new_tokens is None else prompt + self.min_new_tokens):
            _forbid(scores, stop_tokens)
        forces_first = self.forced_bos_token_id is not None and prompt == 1
        if forces_first and len(text) == 1:
            _force(scores, self.forced_bos_token_id)
        if self.forced_eos_token_id and is_last:
            _force(scores, list(self.forced_eos_token_id))
        _forbid(scores, self.suppress_tokens)
        if len(text) == prompt + forces_first:
            _forbid(scores, self.begin_suppress_tokens)
        for hook in self.logits_processor:
            scores = hook(text, scores)
        return scores

    def _repeats(self, text: Array) -> list[int]:
        if not 0 < (size := self.no_repeat_ngram_size) <= len(text):
            return []
        grams = np.lib.stride_tricks.sliding_window_view(text, size)
        repeats: list[int] = grams[(grams[:, :-1] == text[len(text) - size + 1 :]).all(1), -1].tolist()
        return repeats

    def _bad_words(self, text: Array, stop_tokens: Sequence[int]) -> Iterator[int]:
        for *start, last in self.bad_words_ids:
            if text[-len(start) :].tolist() == start if start else last not in stop_tokens:
                yield last


def _forbid(scores: Array, tokens: Sequence[int]) -> None:
    scores[[token for token in tokens if 0 <= token < len(scores)]] = -np.inf


def _force(scores: Array, tokens: int | list[int] | None) -> None:
    scores[:] = -np.inf
    scores[tokens] = 0

"""Choosing the next token from its logits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError

NOT_FINITE = -1  # in place of a token


@dataclass(frozen=True)
class Sampling:
    """Greedy at temperature 0. The steps are in transformers' order: temperature, top-k, top-p, min-p."""

    temperature: float = 0.0
    top_k: int = 0  # below 1 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0

    def choose(self, scores: Array, random: np.random.Generator) -> int:
        if (token := int(best(scores))) == NOT_FINITE:
            raise InputError("the options leave no token to choose; loosen those that forbid tokens or change logits")
        if self.temperature == 0:
            return token
        tokens, weights = self._candidates(scores.astype(np.float64) - scores[token])
        return int(random.choice(tokens, p=weights / weights.sum()))

    def _candidates(self, logits: Array) -> tuple[Array, Array]:
        """The best logit is 0, so a token's weight is its probability over the best one's."""
        tokens = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])  # ties stay
        with np.errstate(over="ignore"):
            weights = np.exp(logits[tokens] / self.temperature)
        if self.top_p < 1:
            total = weights.sum()
            # The other tokens together fall short of what top_p leaves out, so they need no sorting.
            likely = np.flatnonzero(weights >= (1 - self.top_p) * total / len(weights))
            order = likely[np.argsort(-weights[likely])]
            kept = order[: np.searchsorted(np.cumsum(weights[order]), self.top_p * total) + 1]
            tokens, weights = tokens[kept], weights[kept]
        return tokens, np.where(weights < self.min_p, 0, weights)


def best(logits: Array) -> Array:
    """The likeliest token along the last axis, or NOT_FINITE if there is a NaN or that token's logit is infinite."""
    tokens = logits.argmax(-1, keepdims=True)
    return np.where(np.isfinite(np.take_along_axis(logits, tokens, -1)), tokens, NOT_FINITE)[..., 0]


def checked(token: int) -> int:
    if token == NOT_FINITE:
        raise InputError("the model's logits are not finite; if it overflows in float16, use float32 or bfloat16")
    return token


class Logprobs(NamedTuple):
    chosen: float
    top: dict[int, float]  # by token, the likeliest first


def logprobs(logits: Array, token: int, count: int) -> Logprobs:
    shifted = logits.astype(np.float64) - logits[checked(int(best(logits)))]
    shifted -= np.log(np.exp(shifted).sum())
    top = np.argpartition(-logits, min(count, len(logits)) - 1)[:count].tolist() if count else []
    top.sort(key=lambda each: (-shifted[each], each))
    return Logprobs(float(shifted[token]), {each: float(shifted[each]) for each in top})

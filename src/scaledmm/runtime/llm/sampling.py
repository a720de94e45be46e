"""Choosing the next token from its logits."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """Greedy at temperature 0. The steps are in transformers' order: penalty, temperature, top-k, top-p, min-p."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name, holds, allowed in (
            ("temperature", lambda value: 0 <= value < np.inf, "a number from 0 up"),
            ("top_p", lambda value: 0 < value <= 1, "above 0 and at most 1"),
            ("min_p", lambda value: 0 <= value <= 1, "from 0 to 1"),
            ("repetition_penalty", lambda value: 0 < value < np.inf, "a number above 0"),
        ):
            if not (isinstance(value := getattr(self, name), numbers.Real) and holds(value)):
                raise InputError(f"{name} is {value!r}; it must be {allowed}")
        check_count("top_k", self.top_k)

    @classmethod
    def of(cls, do_sample: bool | None = None, repetition_penalty: float | None = None, **filters: Any) -> Sampling:
        """Unless `do_sample` says otherwise, giving a temperature or any filter asks for sampling."""
        given = {name: value for name, value in filters.items() if value is not None}
        chosen = {"temperature": 1.0, **given} if (bool(given) if do_sample is None else do_sample) else {}
        return cls(**chosen, repetition_penalty=1.0 if repetition_penalty is None else repetition_penalty)

    def choose(self, logits: Array, text: Array, random: np.random.Generator) -> int:
        """The token that follows `text`."""
        if self.repetition_penalty != 1:
            seen, logits = logits[text], logits.copy()
            logits[text] = np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise InputError("the model's logits are not finite; if it overflows in float16, use float32 or bfloat16")
        if self.temperature == 0:
            return best
        tokens, weights = self._candidates(logits.astype(np.float64) - logits[best])
        return int(random.choice(tokens, p=weights / weights.sum()))

    def _candidates(self, logits: Array) -> tuple[Array, Array]:
        """The best logit is 0, so a token's weight is its probability over the best one's."""
        tokens = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.argpartition(-logits, self.top_k - 1)[: self.top_k]
        weights = np.exp(logits[tokens] / self.temperature)
        if self.top_p < 1:
            order = np.argsort(-weights)
            kept = order[: np.searchsorted(np.cumsum(weights[order]), self.top_p * weights.sum()) + 1]
            tokens, weights = tokens[kept], weights[kept]
        return tokens, np.where(weights < self.min_p, 0, weights)


def log_probability(logits: Array, token: int) -> float:
    shifted = logits.astype(np.float64) - logits.max()
    return float(shifted[token] - np.log(np.exp(shifted).sum()))


def check_count(name: str, value: object) -> None:
    if not isinstance(value, (int, np.integer)) or value < 0:
        raise InputError(f"{name} is {value!r}; it must be an integer from 0 up")

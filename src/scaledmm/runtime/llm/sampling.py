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
    """Greedy at temperature 0. Otherwise the filters apply in transformers' order: temperature, top-k, top-p."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, numbers.Real) and 0 <= self.temperature < np.inf):
            raise InputError(f"temperature is {self.temperature!r}; it must be a number from 0 up")
        if not (isinstance(self.top_p, numbers.Real) and 0 < self.top_p <= 1):
            raise InputError(f"top_p is {self.top_p!r}; it must be above 0 and at most 1")
        check_count("top_k", self.top_k)

    @classmethod
    def of(cls, sample: bool | None, temperature: float | None, top_k: int | None, top_p: float | None) -> Sampling:
        """Unless `sample` says otherwise, giving any of the rest asks for sampling."""
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        return cls(**{"temperature": 1.0, **chosen}) if (bool(chosen) if sample is None else sample) else cls()

    def choose(self, logits: Array, random: np.random.Generator) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise InputError("the model's logits are not finite; if it overflows in float16, use float32 or bfloat16")
        if self.temperature == 0:
            return best
        tokens, weights = self._candidates(logits.astype(np.float64) - logits[best])
        return int(random.choice(tokens, p=weights / weights.sum()))

    def _candidates(self, logits: Array) -> tuple[Array, Array]:
        tokens = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.argpartition(-logits, self.top_k - 1)[: self.top_k]
        weights = np.exp(logits[tokens] / self.temperature)
        if self.top_p == 1:
            return tokens, weights
        order = np.argsort(-weights)
        kept = order[: np.searchsorted(np.cumsum(weights[order]), self.top_p * weights.sum()) + 1]
        return tokens[kept], weights[kept]


def check_count(name: str, value: object) -> None:
    if not isinstance(value, (int, np.integer)) or value < 0:
        raise InputError(f"{name} is {value!r}; it must be an integer from 0 up")


def generator(seed: int | None) -> np.random.Generator:
    if seed is not None:
        check_count("seed", seed)
    return np.random.default_rng(seed)

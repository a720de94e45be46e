"""The options of `generate`, and the loop that continues a group of prompts under them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError
from scaledmm.runtime.llm.sampling import Sampling, check_count

Decode = Callable[[list[int]], str]
_SPARE_TOKENS = 4  # before a stop string, so that the decoder sees whole characters and spaces


class GenerationOptions(TypedDict, total=False):
    """What `generate`, `stream` and `chat` all take. None is as good as leaving one out."""

    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    eos_token_id: int | Sequence[int] | None
    stop_strings: str | Sequence[str] | None


OPTIONS = tuple(GenerationOptions.__annotations__)


class Choice(NamedTuple):
    row: int
    token: int
    logits: Array


@dataclass(frozen=True)
class Generation:
    max_new_tokens: int
    sampling: Sampling
    seed: int | None
    stop_tokens: Sequence[int]
    stop_strings: Sequence[str]

    @classmethod
    def of(cls, max_new_tokens: int, stop_tokens: Sequence[int], **options: Unpack[GenerationOptions]) -> Generation:
        """`stop_tokens` are the model's, which `eos_token_id` replaces."""
        given: dict[str, Any] = dict(options)
        if unknown := [name for name in given if name not in OPTIONS]:
            raise InputError(f"there is no option {unknown[0]}; those for generating are {', '.join(OPTIONS)}")
        check_count("max_new_tokens", max_new_tokens)
        seed, tokens, strings = (given.pop(name, None) for name in ("seed", "eos_token_id", "stop_strings"))
        if seed is not None:
            check_count("seed", seed)
        stop_tokens = stop_tokens if tokens is None else np.ravel(np.array(tokens, object)).tolist()
        if not all(isinstance(token, (int, np.integer)) for token in stop_tokens):
            raise InputError(f"eos_token_id is {tokens!r}; it must be an integer or a list of them")
        stop_strings = [] if strings is None else list(strings) if isinstance(strings, (list, tuple)) else [strings]
        if not all(isinstance(string, str) and string for string in stop_strings):
            raise InputError(f"stop_strings is {strings!r}; it must be a string or a list of them, and none empty")
        return cls(int(max_new_tokens), Sampling.of(**given), seed, stop_tokens, stop_strings)

    def choices(
        self, prompts: Mapping[int, Array], next_logits: Callable[[list[Array]], Array], context: int, decode: Decode
    ) -> Iterator[Choice]:
        """Continues the prompts together, a token of each in turn. They are given by their rows in the batch."""
        ends = {row: min(len(prompt) + self.max_new_tokens, context) for row, prompt in prompts.items()}
        texts = {row: prompt for row, prompt in prompts.items() if len(prompt) < ends[row]}
        randoms = {row: self._random(row) for row in texts}
        while texts:
            for row, logits in zip(list(texts), next_logits(list(texts.values())), strict=True):
                token = self.sampling.choose(logits, texts[row], randoms[row])
                texts[row] = text = np.append(texts[row], token)
                if len(text) == ends[row] or token in self.stop_tokens or self._completes_a_stop_string(text, decode):
                    del texts[row]
                yield Choice(row, token, logits)

    def _random(self, row: int) -> np.random.Generator:
        """Each row has its own stretch of the seed's numbers, so that no row's tokens depend on another's."""
        return np.random.Generator(np.random.PCG64(self.seed).advance(row * self.max_new_tokens))

    def _completes_a_stop_string(self, text: Array, decode: Decode) -> bool:
        """As in transformers, the string may start in the prompt, and the last token may run past its end."""
        if not self.stop_strings:
            return False
        most_tokens = max(len(string.encode(errors="replace")) for string in self.stop_strings)
        tail = text[-(most_tokens + _SPARE_TOKENS) :].tolist()
        now = decode(tail)
        earlier = len(os.path.commonprefix([decode(tail[:-1]), now]))  # noqa: RUF071  (these are not paths)
        return any(string in now[max(0, earlier - len(string) + 1) :] for string in self.stop_strings)

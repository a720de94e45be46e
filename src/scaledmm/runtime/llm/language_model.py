"""A compiled checkpoint: its logits, and generation over a KV cache that stays in the runtime."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Generator, Sequence
from typing import Any

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError
from scaledmm.runtime import host
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.llm import sampling
from scaledmm.runtime.llm.decoder import Decoder
from scaledmm.runtime.llm.sampling import Sampling


class LanguageModel:
    """What `from_pretrained` returns. Calls from several threads take turns, because they share the KV cache."""

    def __init__(self, executable: Executable) -> None:
        self._decoder = Decoder(executable)
        self._settings = self._decoder.settings

    def __call__(self, input_ids: Any) -> Any:
        """The float32 logits [batch, tokens, vocabulary] of `input_ids` [batch, tokens]."""
        rows = self._checked(input_ids)
        with self._decoder.turn:
            return _like(input_ids, np.stack([self._decoder.logits(row) for row in rows]))

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int = 32,
        *,
        attention_mask: Any = None,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> Any:
        """Each row of `input_ids` [batch, tokens], and then its continuation. Rows that stop early are padded.

        Args:
            max_new_tokens: Generation also ends after a stop token, and when the context is full.
            attention_mask: Zero for the padding of shorter prompts, which is then left out.
            do_sample: By default, tokens are sampled if `temperature`, `top_k` or `top_p` is given, else greedy.
            seed: Makes sampling repeatable.
            eos_token_id: The stop tokens, in place of the checkpoint's. An empty list never stops.
        """
        rows = self._checked(input_ids)
        stops = self._stop_tokens(eos_token_id)
        chooser, random = Sampling.of(do_sample, temperature, top_k, top_p), sampling.generator(seed)
        prompts = rows if attention_mask is None else _unpadded(rows, attention_mask)
        continuations = [list(self._continue(prompt, max_new_tokens, chooser, random, stops)) for prompt in prompts]
        longest = max(map(len, continuations))
        pad = next(iter(stops), 0) if self._settings.pad_token is None else self._settings.pad_token
        padded = np.array([tokens + [pad] * (longest - len(tokens)) for tokens in continuations], np.int64)
        return _like(input_ids, np.concatenate([rows, padded], 1))

    def stream(
        self,
        input_ids: Any,
        max_new_tokens: int = 32,
        *,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> Generator[int, None, None]:
        """The tokens after one prompt [1, tokens], as they come. The options are those of `generate`.

        The model is busy until the tokens end, or the generator is closed.
        """
        rows = self._checked(input_ids)
        if len(rows) != 1:
            raise InputError(f"stream takes one prompt, not {len(rows)}; use generate for a batch")
        chooser, random = Sampling.of(do_sample, temperature, top_k, top_p), sampling.generator(seed)
        return self._continue(rows[0], max_new_tokens, chooser, random, self._stop_tokens(eos_token_id))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder, tokenizer included, for `scaledmm.load` and `scaledmm generate`."""
        self._decoder.save(path)

    def __repr__(self) -> str:
        return f"<scaledmm language model: vocabulary {self._settings.vocabulary}, context {self._settings.context}>"

    def _stop_tokens(self, given: int | Sequence[int] | None) -> Sequence[int]:
        return self._settings.stop_tokens if given is None else np.ravel(given).tolist()

    def _continue(
        self, prompt: Array, limit: int, chooser: Sampling, random: np.random.Generator, stops: Collection[int]
    ) -> Generator[int, None, None]:
        sampling.check_count("max_new_tokens", limit)
        context = self._settings.context
        if limit and len(prompt) == context:
            raise InputError(f"the prompt fills the model's context of {context} tokens; shorten it")
        text = prompt
        with self._decoder.turn:
            for _ in range(min(limit, context - len(prompt))):
                token = chooser.choose(self._decoder.next_logits([text])[0], random)
                yield token
                if token in stops:
                    return
                text = np.append(text, token)

    def _checked(self, input_ids: Any) -> Array:
        rows = _array("input_ids", input_ids)
        if rows.ndim != 2 or not rows.size or rows.dtype.kind not in "iu":
            found = f"{rows.dtype} {list(rows.shape)}"
            raise InputError(f"input_ids must be integers of shape [batch, tokens], and not empty; it is {found}")
        context, vocabulary = self._settings.context, self._settings.vocabulary
        if rows.shape[1] > context:
            raise InputError(
                f"the prompt has {rows.shape[1]} tokens, past the model's context of {context}; shorten it"
            )
        if (outside := rows[(rows < 0) | (rows >= vocabulary)]).size:
            raise InputError(f"input_ids holds {outside[0]}, outside the vocabulary of {vocabulary} tokens")
        return rows.astype(np.int64)


def _array(name: str, given: Any) -> Array:
    try:
        return np.asarray(given.cpu() if host.is_torch(given) else given)
    except (ValueError, TypeError, RuntimeError):
        raise InputError(f"{name} must be integers of shape [batch, tokens], with rows of one length") from None


def _unpadded(rows: Array, attention_mask: Any) -> list[Array]:
    mask = _array("attention_mask", attention_mask) != 0
    if mask.shape != rows.shape or not mask.any(1).all():
        raise InputError("attention_mask must have the shape of input_ids, and keep a token in each row")
    return [row[kept] for row, kept in zip(rows, mask, strict=True)]


def _like(given: Any, result: Array) -> Any:
    return sys.modules["torch"].from_numpy(result).to(given.device) if host.is_torch(given) else result

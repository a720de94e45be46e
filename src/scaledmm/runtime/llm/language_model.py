"""A compiled checkpoint: its logits, and generation over a KV cache that stays in the runtime."""

from __future__ import annotations

import functools
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.llm import batches, sampling
from scaledmm.runtime.llm.decoder import Decoder
from scaledmm.runtime.llm.generation import OPTIONS, Choice, Decode, Generation, GenerationOptions

if TYPE_CHECKING:
    from scaledmm.runtime.llm.text import Tokenizer


class LanguageModel:
    """What `from_pretrained` returns. Calls from several threads take turns, because they share the KV cache."""

    def __init__(self, executable: Executable) -> None:
        self._decoder, self._files = Decoder(executable), executable.folder.contents
        self._settings = self._decoder.settings

    def __call__(self, input_ids: Any) -> Any:
        """The float32 logits [batch, tokens, vocabulary] of `input_ids` [batch, tokens]."""
        rows = self._checked(input_ids)
        with self._decoder.turn:
            return batches.like(input_ids, np.stack([self._decoder.logits(row) for row in rows]))

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int = 32,
        *,
        attention_mask: Any = None,
        pad_token_id: int | None = None,
        streamer: Any = None,
        tokenizer: Any = None,
        return_logprobs: bool = False,
        **options: Unpack[GenerationOptions],
    ) -> Any:
        """Each row of `input_ids` [batch, tokens], and then its continuation. Rows that stop early are padded.

        Args:
            max_new_tokens: Generation also ends at a stop token or string, and when the context is full.
            attention_mask: Zero for the padding of shorter prompts, which is then left out.
            pad_token_id: What fills the rows that stop early, in place of the checkpoint's.
            streamer: For one prompt. As in transformers, `put` gets the prompt and then each token, and `end` follows.
            tokenizer: One of transformers', to find `stop_strings` with, in place of the checkpoint's.
            return_logprobs: Also returns each new token's log-probability [batch, new tokens]; 0 for padding. It is the
                model's own, before any penalty, temperature or filter.
            options: As in transformers: `temperature`, `top_k`, `top_p` and `min_p`, any of which samples unless
                `do_sample` is False; `repetition_penalty`; `stop_strings`; and `eos_token_id`, which replaces the
                checkpoint's stop tokens. `seed` makes sampling repeatable.
        """
        rows = self._checked(input_ids)
        generation = Generation.of(max_new_tokens, self._settings.stop_tokens, **options)
        prompts = list(rows) if attention_mask is None else batches.unpadded(rows, attention_mask)
        self._check_room(prompts, generation)
        pad = self._pad_token(pad_token_id, generation)
        choices = self._batch(prompts, generation, self._decode(generation, tokenizer))
        tokens: list[list[int]] = [[] for _ in prompts]
        logprobs: list[list[float]] = [[] for _ in prompts]
        with self._decoder.turn, batches.streaming(streamer, input_ids, rows) as send:
            for row, token, logits in choices:
                send(token)
                tokens[row].append(token)
                if return_logprobs:
                    logprobs[row].append(sampling.log_probability(logits, token))
        texts = batches.like(input_ids, np.concatenate([rows, batches.padded(tokens, pad, np.int64)], 1))
        return (texts, batches.like(input_ids, batches.padded(logprobs, 0, np.float32))) if return_logprobs else texts

    def stream(
        self, input_ids: Any, max_new_tokens: int = 32, **options: Unpack[GenerationOptions]
    ) -> Generator[int, None, None]:
        """The tokens after one prompt [1, tokens], as they come. The options are those of `generate`.

        The model is free between tokens, so a stream may be left at any point.
        """
        return self._stream(input_ids, Generation.of(max_new_tokens, self._settings.stop_tokens, **options))

    def chat(
        self, messages: Sequence[Mapping[str, Any]], max_new_tokens: int | None = None, **options: Any
    ) -> Iterator[str]:
        """The pieces of the assistant's next answer, as they come, with any special tokens but the one that ends it.

        Args:
            messages: The whole conversation, as for transformers' `apply_chat_template`.
            max_new_tokens: By default, the answer may fill the context.
            options: Those of `stream`, and the chat template's own, such as `tools` and `enable_thinking`.
        """
        own = {name: options.pop(name) for name in OPTIONS if name in options}
        limit = self._settings.context if max_new_tokens is None else max_new_tokens
        generation = Generation.of(limit, [*self._settings.stop_tokens, *self._tokenizer.stop_tokens], **own)
        prompt = self._tokenizer.encode_chat(messages, options)
        tokens = self._stream([prompt], generation)
        return self._tokenizer.stream(prompt, (token for token in tokens if token not in generation.stop_tokens))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder, tokenizer included, for `scaledmm.load` and `scaledmm generate`."""
        self._decoder.save(path)

    def __repr__(self) -> str:
        return f"<scaledmm language model: vocabulary {self._settings.vocabulary}, context {self._settings.context}>"

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        try:
            from scaledmm.runtime.llm.text import Tokenizer
        except ModuleNotFoundError as error:
            raise InputError(f"text needs {error.name}; install tokenizers and jinja2") from error
        return Tokenizer(self._files)

    def _decode(self, generation: Generation, tokenizer: Any = None) -> Decode:
        """Only stop strings need a tokenizer."""
        return (self._tokenizer if tokenizer is None else tokenizer).decode if generation.stop_strings else str

    def _batch(self, prompts: list[Array], generation: Generation, decode: Decode) -> Iterator[Choice]:
        """As many prompts at a time as the cache has rows."""
        for start in range(0, len(prompts), self._settings.rows):
            group = dict(enumerate(prompts[start : start + self._settings.rows], start))
            yield from generation.choices(group, self._decoder.next_logits, self._settings.context, decode)

    def _stream(self, input_ids: Any, generation: Generation) -> Generator[int, None, None]:
        def next_logits(texts: list[Array]) -> Array:
            with self._decoder.turn:
                return self._decoder.next_logits(texts)

        prompts = list(self._checked(input_ids))
        if len(prompts) != 1:
            raise InputError(f"stream takes one prompt, not {len(prompts)}; use generate for a batch")
        self._check_room(prompts, generation)
        choices = generation.choices({0: prompts[0]}, next_logits, self._settings.context, self._decode(generation))
        return (choice.token for choice in choices)

    def _check_room(self, prompts: list[Array], generation: Generation) -> None:
        if generation.max_new_tokens and max(map(len, prompts)) == self._settings.context:
            raise InputError(f"the prompt fills the model's context of {self._settings.context} tokens; shorten it")

    def _pad_token(self, given: int | None, generation: Generation) -> int:
        if given is not None and not isinstance(given, (int, np.integer)):
            raise InputError(f"pad_token_id is {given!r}; it must be an integer")
        candidates = given, self._settings.pad_token, *generation.stop_tokens, 0
        return next(token for token in candidates if token is not None)

    def _checked(self, input_ids: Any) -> Array:
        rows = batches.array("input_ids", input_ids)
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

"""A compiled checkpoint: its logits, and generation over a KV cache that stays in the runtime."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.llm import batches, results
from scaledmm.runtime.llm.continuation import Continuation
from scaledmm.runtime.llm.decoder import Decoder
from scaledmm.runtime.llm.generation import Generation
from scaledmm.runtime.llm.options import NOT_IMPLEMENTED, OPTIONS, GenerationOptions
from scaledmm.runtime.llm.results import Generated, Stream

_NEW_TOKENS = 32


class LanguageModel:
    """What `from_pretrained` returns. The calls and streams of all threads are decoded together."""

    def __init__(self, executable: Executable) -> None:
        self._decoder = Decoder(executable)
        self._settings = self._decoder.settings

    def __call__(self, input_ids: Any) -> Any:
        """The float32 logits [batch, tokens, vocabulary] of `input_ids` [batch, tokens]."""
        rows = batches.token_ids(input_ids)
        for row in rows:
            self._decoder.check(row)
        return batches.like(input_ids, np.stack([self._decoder.logits(row) for row in rows]))

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int | None = None,
        *,
        attention_mask: Any = None,
        pad_token_id: int | None = None,
        streamer: Any = None,
        tokenizer: Any = None,
        return_logprobs: bool = False,
        return_dict_in_generate: bool = False,
        **options: Unpack[GenerationOptions],
    ) -> Any:
        """Each row of `input_ids` [batch, tokens], and then its continuation. Rows that stop early are padded.

        Args:
            max_new_tokens: By default the checkpoint's, or else 32. Generation also ends at a stop token or string,
                and when the context is full.
            attention_mask: Zero for the padding of shorter prompts, which is then left out. By default, as in
                transformers, it marks the pad token unless that is a stop token too.
            pad_token_id: That token, in place of the checkpoint's. It also fills the rows that stop early.
            streamer: For one prompt. As in transformers, `put` gets the prompt and then each token, and `end` follows.
            tokenizer: One of transformers', to find `stop_strings` with, in place of the checkpoint's.
            return_logprobs: Also returns each new token's log-probability [batch, new tokens]; 0 for padding. It is the
                model's own, before any penalty, temperature or filter.
            return_dict_in_generate: Returns a record of `sequences`, `finish_reasons`, `logprobs` and `top_logprobs`.
            options: Those of `GenerationOptions`, which mean what they do in transformers. The checkpoint's
                generation_config.json gives their defaults.
        """
        generation = self._generation(input_ids, max_new_tokens, options)
        if generation.top_logprobs and not return_dict_in_generate:
            raise InputError("top_logprobs come back in the record of return_dict_in_generate=True; pass that too")
        if return_logprobs or return_dict_in_generate:
            generation = dataclasses.replace(generation, top_logprobs=generation.top_logprobs or 0)
        pad = batches.pad_token(pad_token_id, self._settings.pad_token, generation.stop_tokens)
        decode = None if tokenizer is None else tokenizer.decode
        rows, requests = self._requests(input_ids, attention_mask, pad, generation, decode, options)
        with self._decoder.submitted(requests), batches.streaming(streamer, input_ids, rows) as send:
            for request in requests:
                for token in results.read(self._decoder, request):
                    send(token)
        generated = self._generated(input_ids, rows, requests, pad or 0, return_dict_in_generate)
        if return_dict_in_generate:
            return generated
        if "context" in generated.finish_reasons:
            warnings.warn(f"the model's context of {self._settings.context} tokens cut a text short", stacklevel=2)
        return (generated.sequences, generated.logprobs) if return_logprobs else generated.sequences

    def stream(
        self, input_ids: Any, max_new_tokens: int | None = None, **options: Unpack[GenerationOptions]
    ) -> Stream[int]:
        """The tokens after one prompt [1, tokens], as they come. The options are those of `generate`.

        A stream may be left at any point. At its end, `finish_reason` is "stop", "length" or "context".
        """
        rows = batches.token_ids(input_ids)
        if len(rows) != 1:
            raise InputError(f"stream takes one prompt, not {len(rows)}; use generate for a batch")
        request = self._decoder.continuation(rows[0], self._generation(input_ids, max_new_tokens, options))
        return Stream(request, results.tokens(self._decoder, request))

    def chat(
        self, messages: Sequence[Mapping[str, Any]], max_new_tokens: int | None = None, **options: Any
    ) -> Stream[str]:
        """The pieces of the assistant's next answer, as they come, with any special tokens but the one that ends it.

        Args:
            messages: The whole conversation, as for transformers' `apply_chat_template`.
            max_new_tokens: By default the checkpoint's, or else the answer may fill the context.
            options: Those of `stream`, `continue_final_message`, and the chat template's own, such as `tools` and
                `enable_thinking`.
        """
        own = {name: options.pop(name) for name in (*OPTIONS, *NOT_IMPLEMENTED) if name in options}
        generation = self._decoder.generation({**own, "max_new_tokens": max_new_tokens}, None, for_text=True)
        prompt = self._decoder.tokenizer.encode_chat(messages, options)
        request = self._decoder.continuation(np.array(prompt, np.int64), batches.with_hooks_like(None, generation))
        detokenizer = self._decoder.detokenizer(prompt if options.get("continue_final_message") else ())
        return Stream(request, results.text(request, results.tokens(self._decoder, request), detokenizer))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder, tokenizer included, for `scaledmm.load` and `scaledmm generate`."""
        self._decoder.save(path)

    def __repr__(self) -> str:
        return f"<scaledmm language model: vocabulary {self._settings.vocabulary}, context {self._settings.context}>"

    def _generation(self, input_ids: Any, max_new_tokens: int | None, options: Mapping[str, Any]) -> Generation:
        generation = self._decoder.generation({**options, "max_new_tokens": max_new_tokens}, _NEW_TOKENS)
        return batches.with_hooks_like(input_ids, generation)

    def _requests(
        self, given: Any, mask: Any, pad: int | None, generation: Generation, decode: Any, options: Any
    ) -> tuple[Array, list[Continuation]]:
        """The tokens with which each row of the result begins, and the request that continues it."""
        rows = batches.token_ids(given)
        prompts = batches.unpadded(rows, mask, pad, [*generation.stop_tokens, *self._settings.stop_tokens])
        return rows, [self._decoder.continuation(prompt, generation, row, decode) for row, prompt in enumerate(prompts)]

    def _generated(
        self, given: Any, rows: Array, requests: Sequence[Continuation], pad: int, as_record: bool
    ) -> Generated:
        tokens = batches.padded([request.tokens.tolist() for request in requests], pad, np.int64)
        logprobs = batches.padded([[each.chosen for each in request.logprobs] for request in requests], 0, np.float32)
        return Generated(
            batches.like(given, np.concatenate([rows, tokens], 1)),
            [request.finish_reason for request in requests],
            batches.like(given, logprobs),
            [[each.top for each in request.logprobs] for request in requests],
        )

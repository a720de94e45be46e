"""A compiled encoder-decoder, called as transformers' is."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError
from scaledmm.runtime import host
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.llm import batches, results
from scaledmm.runtime.llm.continuation import Continuation
from scaledmm.runtime.llm.generation import Generation
from scaledmm.runtime.llm.language_model import LanguageModel
from scaledmm.runtime.llm.results import Stream
from scaledmm.runtime.translation import speech
from scaledmm.runtime.translation.translator import Translator


class EncoderDecoder(LanguageModel):
    """Its input is a source: token ids [batch, tokens], or Whisper's `input_features` [batch, bins, frames].

    `generate` and `stream` also take `decoder_input_ids`, with which the answers begin, and Whisper's `language` and
    `task`. A language is a code or a name, or a list with one for each source. By default, it is detected.
    """

    _decoder: Translator

    def __init__(self, executable: Executable) -> None:
        self._decoder = Translator(executable)
        self._settings, self._source = self._decoder.settings, self._decoder.source

    def __call__(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        decoder_input_ids: Any = None,
        *,
        input_features: Any = None,
    ) -> Any:
        """The float32 logits [batch, tokens, vocabulary] of `decoder_input_ids`."""
        given = _either(input_ids, input_features)
        sources = self._sources(given, attention_mask, self._settings.pad_token)
        texts = _decoder_ids(decoder_input_ids, len(sources))
        return batches.like(given, np.stack(list(map(self._decoder.logits_from, sources, texts))))

    def generate(
        self, input_ids: Any = None, max_new_tokens: int | None = None, *, input_features: Any = None, **options: Any
    ) -> Any:
        """As a causal model's, but each row begins with the decoder's first tokens, and not with the source.

        As in transformers, Whisper's rows hold neither those nor the stop token, unless `return_dict_in_generate`.
        """
        return super().generate(_either(input_ids, input_features), max_new_tokens, **options)

    def stream(
        self, input_ids: Any = None, max_new_tokens: int | None = None, *, input_features: Any = None, **options: Any
    ) -> Stream[int]:
        """The new tokens of the answer to one source, as they come."""
        given, own, mask = (
            _either(input_ids, input_features),
            _own_options(options),
            options.pop("attention_mask", None),
        )
        generation = self._generation(given, max_new_tokens, options)
        if len(sources := self._sources(given, mask, None)) != 1:
            raise InputError(f"stream takes one source, not {len(sources)}; use generate for a batch")
        request = self._decoder.continuation(sources[0], generation, start=self._starts(1, **own)[0])
        return Stream(request, results.tokens(self._decoder, request))

    def __repr__(self) -> str:
        return super().__repr__().replace("language model", "encoder-decoder")

    def _generation(self, input_ids: Any, max_new_tokens: int | None, options: Any) -> Generation:
        _own_options(shared := dict(options))
        return super()._generation(input_ids, max_new_tokens, shared)

    def _requests(
        self, given: Any, mask: Any, pad: int | None, generation: Generation, decode: Any, options: Any
    ) -> tuple[Array, list[Continuation]]:
        sources = self._sources(given, mask, pad)
        starts = self._starts(len(sources), **_own_options(dict(options)))
        requests = [
            self._decoder.continuation(source, generation, row, decode, start=start)
            for row, (source, start) in enumerate(zip(sources, starts, strict=True))
        ]
        return np.stack([request.prompt for request in requests]), requests

    def _generated(
        self, given: Any, rows: Array, requests: Sequence[Continuation], pad: int, as_record: bool
    ) -> results.Generated:
        rows = np.stack([request.prompt for request in requests])  # with the languages that were detected
        generated = super()._generated(given, rows, requests, pad, as_record)
        if as_record or not self._source.speech:
            return generated
        answers = [[x for x in each.tokens.tolist() if x not in each.generation.stop_tokens] for each in requests]
        sequences = batches.like(given, batches.padded(answers, pad, np.int64))
        return dataclasses.replace(generated, sequences=sequences, logprobs=generated.logprobs[:, : sequences.shape[1]])

    def _sources(self, given: Any, mask: Any, pad: int | None) -> list[Array]:
        """Without a mask, transformers reads padding as text."""
        if not self._source.features:
            rows = batches.token_ids(given)
            if mask is None and any(np.ptp((ends != pad).argmax(1)) for ends in (rows, rows[:, ::-1])):
                raise InputError(f"the sources look padded with the token {pad}; pass attention_mask")
            return batches.unpadded(rows, np.ones_like(rows) if mask is None else mask, pad, ())
        is_float = host.is_torch(given) and given.is_floating_point()
        features = batches.array("input_features", given.detach().float() if is_float else given)
        if features.ndim != 3 or not len(features):
            raise InputError(f"input_features must have the shape [batch, bins, frames]; it has {list(features.shape)}")
        return list(features)

    def _starts(self, count: int, decoder_input_ids: Any, language: Any, task: Any) -> list[list[int]]:
        """What each answer has after the decoder's first token, which transformers adds where it is missing."""
        if (decoder_input_ids is not None or not self._source.speech) and (language, task) != (None, None):
            raise InputError("language and task are for Whisper, in place of decoder_input_ids; leave them out")
        if decoder_input_ids is not None:
            rows = _decoder_ids(decoder_input_ids, count)
            if rows.min() < 0:
                raise InputError(f"decoder_input_ids holds {rows.min()}, which is no token")
            starts: list[list[int]] = rows[:, int((rows[:, 0] == self._source.start).all()) :].tolist()
            return starts
        if not self._source.speech:
            return [[]] * count
        languages = list(language) if isinstance(language, (list, tuple)) else [language] * count
        if len(languages) != count or (language is not None and None in languages):
            raise InputError(f"language is {language!r:.80}; give one, or one for each of the {count} sources")
        return [speech.prompt(self._source.speech, each, task) for each in languages]


def _either(input_ids: Any, input_features: Any) -> Any:
    if (input_ids is None) == (input_features is None):
        raise InputError("give the source once, as input_ids or as input_features")
    return input_features if input_ids is None else input_ids


def _own_options(options: dict[str, Any]) -> dict[str, Any]:
    """Takes them out."""
    if options.pop("return_timestamps", None):
        raise InputError("scaledmm does not implement return_timestamps; leave it out")
    return {name: options.pop(name, None) for name in ("decoder_input_ids", "language", "task")}


def _decoder_ids(given: Any, count: int) -> Array:
    rows = batches.array("decoder_input_ids", given)
    if rows.ndim != 2 or len(rows) != count or not rows.size or rows.dtype.kind not in "iu":
        raise InputError(f"decoder_input_ids must be integers of shape [{count}, tokens], and not empty")
    return rows.astype(np.int64)

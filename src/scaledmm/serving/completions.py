"""`/v1/completions`: continuing plain text, and scoring it."""

from __future__ import annotations

import dataclasses

import numpy as np

from scaledmm.runtime.llm.decoder import Decoder
from scaledmm.runtime.llm.sampling import Logprobs
from scaledmm.serving import limits, protocol, tokens
from scaledmm.serving.choices import Choice, Piece, apart_from_stop_strings
from scaledmm.serving.failures import Refusal
from scaledmm.serving.replies import Document, Reply

_NEW_TOKENS = 16  # the protocol's default
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class Completion(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, decoder: Decoder, body: protocol.Completing) -> None:
        given = protocol.listed(body.prompt)
        if len(given) * body.n > limits.CHOICES:
            raise Refusal(f"a request may ask for at most {limits.CHOICES} answers; send fewer", param="prompt")
        if body.echo and decoder.settings.source:
            raise Refusal("an encoder-decoder's answer does not continue its prompt; leave echo out", param="echo")
        generation = decoder.generation(body.options() | {"top_logprobs": body.logprobs}, _NEW_TOKENS, for_text=True)
        generation, stop_strings = apart_from_stop_strings(generation)
        generation = dataclasses.replace(generation, scores_prompt=body.echo and body.logprobs is not None)
        self._decoder, self._has_logprobs = decoder, body.logprobs is not None
        self._echoes: dict[int, str] = {}  # that are still to be sent
        choices: list[Choice] = []
        prompt_tokens = 0
        for text in given:
            if isinstance(text, str):
                tokens.refuse_long_text(decoder, text)
            prompt = decoder.tokenizer.encode(text) if isinstance(text, str) else text
            tokens.refuse_long_prompt(decoder, prompt, generation.max_new_tokens)
            prompt_tokens += len(prompt)
            for number in range(body.n):
                request = decoder.continuation(np.array(prompt, np.int64), generation, number)
                if body.echo:
                    self._echoes[len(choices)] = text if isinstance(text, str) else decoder.tokenizer.decode(prompt)
                choices.append(Choice(len(choices), request, decoder.detokenizer(prompt), stop_strings))
        self._offsets = [0] * len(choices)
        super().__init__(body, choices, prompt_tokens)

    def chunks(self, choice: Choice, piece: Piece) -> list[Document]:
        request, echo = choice.request, self._echoes.pop(choice.index, None)
        chunk: Document = {"index": choice.index, "text": (echo or "") + piece.text, "logprobs": None}
        if self._has_logprobs:
            rows = []
            if echo is not None:
                scored = zip(request.prompt.tolist(), [None, *request.prompt_logprobs], strict=True)
                rows = [self._row(choice, *each, echo) for each in scored]
                self._offsets[choice.index] = len(echo)
            rows += [self._row(choice, int(request.tokens[i]), request.logprobs[i]) for i in piece.tokens]
            chunk["logprobs"] = {name: [row[column] for row in rows] for column, name in enumerate(_COLUMNS)}
        elif not (chunk["text"] or piece.finish_reason):
            return []
        return [chunk | {"finish_reason": piece.finish_reason}]

    def joined(self, chunks: list[Document]) -> Document:
        whole = chunks[-1] | {"text": "".join(chunk["text"] for chunk in chunks)}
        if self._has_logprobs:
            whole["logprobs"] = {name: [x for chunk in chunks for x in chunk["logprobs"][name]] for name in _COLUMNS}
        return whole

    def _row(
        self, choice: Choice, token: int, logprobs: Logprobs | None, echo: str | None = None
    ) -> tuple[object, ...]:
        """A prompt's first token has no log-probability."""
        (text, raw), offset = tokens.spelling(self._decoder, token), self._offsets[choice.index]
        # An echo lacks what the tokenizer adds to it, and so does an encoder-decoder's answer.
        if bool(self._decoder.settings.source) if echo is None else not echo.startswith(text, offset):
            raw = b"" if token in self._decoder.tokenizer.special_ids else raw if offset else raw.lstrip()
        self._offsets[choice.index] += sum(byte & 0xC0 != 0x80 for byte in raw)  # the characters that start in it
        if logprobs is None:
            return text, None, None, offset
        top: dict[str, float] = {}
        for other, logprob in (logprobs.top | {token: logprobs.chosen}).items():
            top.setdefault(tokens.spelling(self._decoder, other)[0], tokens.finite(logprob))
        return text, tokens.finite(logprobs.chosen), top, offset

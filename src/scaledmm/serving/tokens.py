"""Tokens as the protocol counts and spells them."""

from __future__ import annotations

from scaledmm.runtime.llm.decoder import Decoder
from scaledmm.serving.failures import Refusal

_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_CHARACTERS_A_TOKEN = 8  # more than in most text


def refuse_long_text(decoder: Decoder, text: str) -> None:
    """Tokenises only as much as it takes to know that a text is far too long."""
    length = _longest(decoder) * _CHARACTERS_A_TOKEN
    while length < len(text):
        if len(decoder.tokenizer.encode(text[:length])) > 2 * _longest(decoder):
            raise _too_long(decoder, "far more")
        length *= 2


def refuse_long_prompt(decoder: Decoder, prompt: list[int], max_new_tokens: int | None) -> None:
    shares_the_context = max_new_tokens != 0 and not decoder.settings.source
    if len(prompt) + shares_the_context > _longest(decoder):
        raise _too_long(decoder, str(len(prompt)))


def _longest(decoder: Decoder) -> int:
    return decoder.settings.source.longest if decoder.settings.source else decoder.settings.context


def _too_long(decoder: Decoder, count: str) -> Refusal:
    message = f"this model's maximum context length is {_longest(decoder)} tokens, and the prompt has {count}"
    room = "" if decoder.settings.source else ", which leaves no room for an answer"
    return Refusal(f"{message}{room}; shorten it", code="context_length_exceeded")


def spelling(decoder: Decoder, token: int) -> tuple[str, bytes]:
    """With its space, as it is after another token. A part of a character is written as OpenAI writes it."""
    decode = decoder.tokenizer.decode
    if "\ufffd" not in (alone := decode([token])):
        text = decode([token, token])[len(alone) :]
        return text, text.encode()
    raw = decoder.vocabulary.bytes_of(token)
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), raw


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)

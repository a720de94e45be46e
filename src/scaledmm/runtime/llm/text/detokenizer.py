"""A text in pieces as its tokens come, which add up to exactly the decoding of all of them."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_REPLACEMENT = "\ufffd"


class Detokenizer:
    """Special tokens are kept by default: they part a model's reasoning and its tool calls from its answer.

    The library's own DecodeStream cannot be flushed, and fails where a stray byte changes earlier text.
    """

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, continued: Sequence[int] = (), skipped: Container[int] = ()
    ) -> None:
        """A text that `continued` others keeps the space before its first word."""
        self._tokenizer, self._skipped = tokenizer, skipped
        self._pending: list[int] = []
        self._settle(next(([token] for token in reversed(continued) if self._is_whole(token)), []))

    def push(self, token: int) -> str:
        """The text that no later token can change."""
        if (name := self._tokenizer.id_to_token(token)) is None:  # a model may have more logits than there are tokens
            return ""
        if token in self._skipped:
            return ""
        self._pending.append(token)
        if _BYTE_TOKEN.fullmatch(name):  # one stray byte spoils its whole run
            return ""
        text = self._decode(self._context + self._pending)
        piece = text.rstrip(_REPLACEMENT)[self._given :]
        self._given += len(piece)
        if not text.endswith(_REPLACEMENT):
            self._settle(self._pending)
        return piece

    def flush(self) -> str:
        """What was held back, once the text has ended."""
        piece = self._decode(self._context + self._pending)[self._given :]
        self._given += len(piece)
        return piece

    def _settle(self, context: list[int]) -> None:
        """The tokens just before decide about the space between, so they are decoded too."""
        self._context, self._pending, self._given = context, [], len(self._decode(context))

    def _is_whole(self, token: int) -> bool:
        name = self._tokenizer.id_to_token(token)
        return name is not None and not _BYTE_TOKEN.fullmatch(name) and _REPLACEMENT not in self._decode([token])

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return text

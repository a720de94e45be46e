"""The text that a language model is evaluated on, and its windows."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scaledmm.core import documents
from scaledmm.errors import InputError


@dataclass(frozen=True)
class Text:
    tokens: list[int]
    opening: list[int]  # what the tokenizer puts before every text; without it, some models are lost
    source: str | None = None  # None if the tokens were given

    @classmethod
    def of(cls, given: Any, load_tokenizer: Callable[[], Any]) -> Text:
        if given is None or isinstance(given, (str, os.PathLike)):
            source, tokenizer = string(given), load_tokenizer()
            opening = [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]
            text = cls(tokenizer(source, add_special_tokens=False, verbose=False).input_ids, opening, source)
        else:
            try:
                if isinstance(given, bytes):
                    raise TypeError("its bytes would pass for token ids")
                text = cls([operator.index(token) for token in given], [])
            except TypeError:
                raise InputError(f"text is {given!r:.80}; it must be a string, a Path or a list of token ids") from None
        if len(text.tokens) < 2:
            raise InputError("the text has fewer than two tokens, so there is nothing to predict; give a longer one")
        return text

    def windows(self, length: int, count: int) -> Tensor:
        """At most `count` rows of `length` tokens, evenly spread and apart. A shorter text is one row."""
        own = min(length - len(self.opening), len(self.tokens))
        rows = torch.tensor(self.tokens).unfold(0, own, max(own, len(self.tokens) // count))[:count]
        return torch.cat([rows.new_tensor(self.opening).expand(len(rows), -1), rows], 1)


def sentences(count: int) -> list[str]:
    """Of the default text, taken evenly."""
    found = [each for each in re.split(r"(?<=\.) ", string(None)) if 30 < len(each) < 300]
    return found[:: len(found) // count][:count]


def string(given: str | os.PathLike[str] | None) -> str:
    if given is None:
        from pydoc_data.topics import topics

        return " ".join(word for name in sorted(topics) for word in topics[name].split())
    if isinstance(given, str) and os.path.isfile(given):  # noqa: PTH113 (a Path raises for a long text)
        raise InputError(f"text is {given!r}, which names a file; to read it, give Path({given!r})")
    text = given if isinstance(given, str) else documents.read_text(Path(given))
    name = "the text" if isinstance(given, str) else given
    if "\0" in text or text.encode(errors="replace").decode() != text:  # UTF-16 without its mark has NULs
        raise InputError(f"{name} is not UTF-8 text; save it again in that encoding")
    if not text.strip():
        raise InputError(f"{name} is empty; give some text, or none for the default")
    return text.strip()

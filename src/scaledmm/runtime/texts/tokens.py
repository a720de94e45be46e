"""From texts, pairs and token ids, as a user gives them, to the tokens of each."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

from scaledmm.core import versions
from scaledmm.errors import InputError
from scaledmm.runtime.artifact.safetensors import Contents
from scaledmm.runtime.texts.settings import Settings

if TYPE_CHECKING:
    import tokenizers

Input = str | Sequence[str] | Sequence[int]  # a text, a pair of texts, or token ids


class BadInput(InputError):
    """Its arguments are the input's index and its fault, so that a command can name the line instead."""

    def __str__(self) -> str:
        return "input {} {}".format(*self.args)


class TooLong(BadInput):
    pass


class Tokens(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int] = ()  # which text of a pair each belongs to; none means the first
    unpooled: int = 0  # how many of the first are a prompt's


class Reader:
    """It never changes a tokenizer's settings, so threads can share it."""

    def __init__(self, files: Mapping[str, Contents], settings: Settings) -> None:
        self._files, self._settings = files, settings

    def read(self, inputs: Iterable[Input], prompt: str, cut: bool) -> list[Tokens]:
        """`cut` shortens the texts that are too long. Token ids are taken as they are, with no prompt."""
        items = [self._checked(index, item, prompt) for index, item in enumerate(_listed(inputs))]
        if not (texts := [item for item in items if not isinstance(item, Tokens)]):
            return items
        unpooled = self._prompt_length(prompt) if prompt else 0
        encoded = iter(self._encoded(texts, cut))
        return [x if isinstance(x, Tokens) else Tokens((e := next(encoded)).ids, e.type_ids, unpooled) for x in items]

    def _encoded(self, texts: Sequence[Any], cut: bool) -> list[Any]:
        if not cut:
            return list(self._whole.encode_batch_fast(texts))
        is_long = [isinstance(text, tuple) and min(map(len, text)) > self._settings.longest for text in texts]
        others = iter(self._cutting.encode_batch_fast([x for x, long in zip(texts, is_long, strict=True) if not long]))
        return [self._long_pair(text) if long else next(others) for text, long in zip(texts, is_long, strict=True)]

    def _long_pair(self, pair: tuple[str, str]) -> Any:
        """The library pairs each part that it cuts off one text with each of the other's, which takes gigabytes.

        Its own cut drops the parts of an earlier one. So each is first cut to just too long, and the longer stays so.
        """
        first, second = self._whole.encode_batch_fast(list(pair), add_special_tokens=False)
        for spare, text in enumerate(sorted((first, second), key=len), 1):
            text.truncate(self._settings.longest + spare, direction=self._settings.truncation_side)
        return self._cutting.post_process(first, second)

    def _checked(self, index: int, item: Any, prompt: str) -> Any:
        parts: list[Any] = [item] if isinstance(item, str) else list(item) if _is_list(item) else []
        if len(parts) in (1, 2) and all(isinstance(part, str) for part in parts):
            parts[0] = prompt + parts[0]
            if any(part.encode(errors="replace").decode() != part for part in parts):
                raise BadInput(index, "is not valid Unicode; decode it as UTF-8")
            return parts[0] if len(parts) == 1 else tuple(parts)
        try:
            ids = list(map(operator.index, parts))
        except TypeError:
            ids = []
        if not ids:
            raise BadInput(index, f"is {item!r:.80}; it must be a text, a pair of texts or token ids")
        return Tokens(ids)

    def _prompt_length(self, prompt: str) -> int:
        """As sentence-transformers counts it: with the tokens that open a text, and without one that closes it."""
        ids = self._cutting.encode(prompt).ids
        return len(ids) - (bool(ids) and ids[-1] in self._special)

    @functools.cached_property
    def _special(self) -> set[int]:
        return {index for index, token in self._cutting.get_added_tokens_decoder().items() if token.special}

    @functools.cached_property
    def _whole(self) -> tokenizers.Tokenizer:
        return self._parsed()

    @functools.cached_property
    def _cutting(self) -> tokenizers.Tokenizer:
        tokenizer = self._parsed()
        tokenizer.enable_truncation(self._settings.longest, direction=self._settings.truncation_side)
        return tokenizer

    def _parsed(self) -> tokenizers.Tokenizer:
        versions.require_tokenizers()
        import tokenizers

        if "tokenizer.json" not in self._files:
            raise InputError("the model has no tokenizer; save one in the checkpoint, or give token ids")
        tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_buffer(self._files["tokenizer.json"][:])
        return tokenizer


def _is_list(given: Any) -> bool:
    """Bytes would pass for token ids, and a dict or a set has no order that its results could follow."""
    is_other = isinstance(given, (str, bytes, bytearray, Mapping, Set)) or getattr(given, "ndim", 1) == 0
    return isinstance(given, Iterable) and not is_other


def _listed(inputs: Any) -> list[Any]:
    if not _is_list(inputs):
        raise InputError(f'the inputs are {inputs!r:.80}; they must be a list, as in ["a text"]')
    return list(inputs)

"""A conversation's tokens, of which only the chat template's own are control tokens.

A message that holds the text `<|im_end|>` must not end its turn. So in all that a client wrote, each character with
which a control token starts gives way to a stand-in while the template is rendered, however it cuts and joins the text.
"""

from __future__ import annotations

import copy
import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import tokenizers

from scaledmm.errors import InputError
from scaledmm.runtime.llm.text.tokenizer import Tokenizer

_PRIVATE_USE = range(0xF0000, 0xFFFFE)
_STAND_IN = re.compile(r"[\U000f0000-\U000ffffd]|\\U000f[0-9a-f]{4}|\\udb[0-9a-f]{2}\\ud[0-9a-f]{3}")  # in any spelling


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        """Some tokenizers mark none of their roles as special, and others add runs of spaces as tokens."""
        self._tokenizer, templates = tokenizer, "".join(tokenizer.templates.values())
        self._controls = {
            number: token
            for number, token in tokenizer.core.get_added_tokens_decoder().items()
            if token.special or (re.match(r"[^\w\s].*\S", token.content) and token.content in templates)
        }
        texts = {token.content for token in self._controls.values()}
        # A template compares words, such as roles, so a letter gives way only where its whole token follows.
        starts = {f"{text[0]}(?={re.escape(text[1:])})" if text[0].isalnum() else re.escape(text[0]) for text in texts}
        self._first_characters, self._start = {text[0] for text in texts}, re.compile("|".join(starts) or "(?!)")

    def prompt(self, messages: Any, options: Mapping[str, Any], check: Callable[[str], None]) -> tuple[str, list[int]]:
        """The text, and its tokens. `check` sees it before it is tokenised."""
        used = set(_STAND_IN.findall(json.dumps([messages, options], ensure_ascii=False).replace("\\\\", "\\")))
        unused = (character for character in map(chr, _PRIVATE_USE) if used.isdisjoint(_spellings(character)))
        stand_ins = dict(zip(self._first_characters, unused, strict=False))
        if len(stand_ins) < len(self._first_characters):
            raise InputError("the conversation uses every character of Unicode's private plane; leave some out")
        originals = {spelling: first for first, stand_in in stand_ins.items() for spelling in _spellings(stand_in)}

        def restored(text: str) -> str:
            return _STAND_IN.sub(lambda found: originals.get(found[0], found[0]), text)

        masked = self._tokenizer.render_chat(*_masked([messages, options], self._start, stand_ins))
        check(text := restored(masked))
        tokens, own = self._tokenizer.encode(text, add_special_tokens=False), self._spans(masked)
        if [token for token in tokens if token in self._controls] == [token for token, _, _ in own]:
            return text, tokens
        plain, aliases = self._without_controls
        parts, done = [], 0
        for token, start, stop in own:
            parts += [restored(masked[done:start]), aliases[token]]
            done = stop
        found = plain.encode("".join([*parts, restored(masked[done:])]), add_special_tokens=False).ids
        if forged := (set(found) & self._controls.keys()) - {self._tokenizer.unknown_token}:
            content = self._controls[min(forged)].content
            raise InputError(
                f"a message holds {content}, which this tokenizer cannot spell as plain text; leave it out"
            )
        by_alias = {plain.token_to_id(aliases[token]): token for token, _, _ in own}
        return text, [by_alias.get(token, token) for token in found]

    def _spans(self, text: str) -> list[tuple[int, int, int]]:
        """Each control token that is spelled out in the text, with its start and its stop."""
        encoding = self._tokenizer.core.encode(text, add_special_tokens=False)
        spans = []
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if (
                token in self._controls
                and (at := text.find(content := self._controls[token].content, start, stop)) >= 0
            ):
                spans.append((token, at, at + len(content)))
        return spans

    @functools.cached_property
    def _without_controls(self) -> tuple[tokenizers.Tokenizer, dict[int, str]]:
        """A tokenizer that finds each control token only under a name that no client can know."""
        plain, aliases = copy.deepcopy(self._tokenizer.core), {}
        plain.add_special_tokens([token.content for token in self._controls.values()])
        plain.encode_special_tokens = True
        added = []
        for number, token in self._controls.items():
            aliases[number] = f"<{secrets.token_hex(16)}>"
            spaces = {"lstrip": token.lstrip, "rstrip": token.rstrip}
            added.append(tokenizers.AddedToken(aliases[number], **spaces, normalized=token.normalized))
        plain.add_tokens(added)
        return plain, aliases


def _spellings(character: str) -> tuple[str, ...]:
    """A template may write a tool as Python or as JSON would."""
    return character, repr(character)[1:-1], json.dumps(character)[1:-1]


def _masked(value: Any, start: re.Pattern[str], stand_ins: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return start.sub(lambda found: stand_ins[found[0]], value)
    if isinstance(value, dict):
        return {_masked(key, start, stand_ins): _masked(item, start, stand_ins) for key, item in value.items()}
    return [_masked(item, start, stand_ins) for item in value] if isinstance(value, list) else value

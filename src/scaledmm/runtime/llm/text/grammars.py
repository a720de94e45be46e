"""Holds a text to a JSON schema, or to another of llguidance's grammars."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
import numpy as np
import tokenizers

from scaledmm.core.weights import Array
from scaledmm.errors import InputError

# With free white space, a small model can go on writing it for ever.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def as_rule(schema: Mapping[str, Any]) -> str:
    """For a grammar in llguidance's Lark."""
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


class Vocabulary:
    """The bytes of each token. It takes about a second to make."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, size: int, stop_tokens: Sequence[int]) -> None:
        """llguidance needs a stop token. For a model that has none, it is one past the tokenizer's last."""
        known = tokenizer.get_vocab_size()
        self._size, stop_token = size, next((token for token in stop_tokens if 0 <= token < known), known)
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer.to_str(), max(size, known + 1), stop_token)
        except ValueError as error:
            raise InputError(
                f"a schema needs a tokenizer that can spell any bytes, and this model's cannot ({error!s:.60}); "
                "leave the schema out, or use another model"
            ) from None

    def of_schema(self, schema: Mapping[str, Any]) -> Constraint:
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(dict(schema), defaults=_SPACING)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"the schema is not JSON, or is nested too deeply: {error}") from None
        return self.of_grammar(grammar)

    def of_grammar(self, grammar: str) -> Constraint:
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        return Constraint(matcher, self._size, self._tokenizer)

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])


class Constraint:
    """Follows one text through its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, size: int, tokenizer: llguidance.LLTokenizer) -> None:
        self._matcher, self._size, self._tokenizer = matcher, size, tokenizer
        self._check()

    def allowed(self, stop_tokens: Sequence[int]) -> Array:
        """Which tokens may come next. A stop token may only where the text is whole."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
        allowed[self._tokenizer.eos_token :][:1] = False
        allowed[[token for token in stop_tokens if 0 <= token < self._size]] = self._matcher.is_accepting()
        return allowed

    def ends_with(self, token: int) -> bool:
        """Takes the token, and tells whether nothing may follow it."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def accepts(self, text: str) -> bool:
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(self._tokenizer.greedy_tokenize(text)) and matcher.is_accepting()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise InputError(f"the text cannot be held to this schema: {reason}; correct or simplify the schema")

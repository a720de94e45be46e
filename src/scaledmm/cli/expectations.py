"""MLIR's `expected-error` comments, which `scaledmm-opt --verify-diagnostics` holds a file's errors to."""

from __future__ import annotations

import re
from dataclasses import dataclass

from scaledmm.errors import Diagnostic, InputError, Origin

_COMMENT = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)?\s*"
    r"(?:@(?P<place>[+-]\d+|above|below|unknown))?\s*\{\{(?P<text>.*)\}\}"
)


@dataclass(frozen=True)
class _Expectation:
    written_at: int
    line: int  # 0 for an error that has no line
    severity: str
    text: str
    pattern: re.Pattern[str]

    def matches(self, error: Diagnostic) -> bool:
        return self.severity == "error" and error.origin.line == self.line and bool(self.pattern.search(error.message))


def mismatches(text: str, filename: str, errors: list[Diagnostic]) -> list[Diagnostic]:
    """The errors that no comment expects, then the comments that no error meets. A comment meets one error."""
    waiting, found = _expectations(text.split("\n"), filename), []
    for error in errors:
        met = next((expectation for expectation in waiting if expectation.matches(error)), None)
        if met is None:
            found.append(Diagnostic(error.origin, f"unexpected error: {error.message}"))
        else:
            waiting.remove(met)
    return found + [
        Diagnostic(Origin("", filename, unmet.written_at), f'expected {unmet.severity} "{unmet.text}" was not produced')
        for unmet in waiting
    ]


def _expectations(lines: list[str], filename: str) -> list[_Expectation]:
    comments = {number: match for number, line in enumerate(lines, 1) if (match := _COMMENT.search(line))}
    found = []
    for number, match in comments.items():
        try:
            pattern = _pattern(match["text"], bool(match["regex"]))
        except re.error as error:
            raise InputError(f"{filename}:{number}: bad regular expression: {error}") from error
        line = _line_meant(number, match["place"], set(comments))
        found.append(_Expectation(number, line, match["severity"], match["text"], pattern))
    return found


def _line_meant(number: int, place: str | None, comment_lines: set[int]) -> int:
    if place == "unknown":
        return 0
    if place not in ("above", "below"):
        return number + int(place or 0)
    while number in comment_lines:
        number += 1 if place == "below" else -1
    return number


def _pattern(text: str, has_regexes: bool) -> re.Pattern[str]:
    """Under `-re`, what stands in further double braces is a regular expression."""
    pieces = re.split(r"\{\{(.*?)\}\}", text) if has_regexes else [text]
    return re.compile("".join(f"(?:{piece})" if index % 2 else re.escape(piece) for index, piece in enumerate(pieces)))

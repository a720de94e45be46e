"""Finding strings in a text that comes in pieces."""

from __future__ import annotations

from collections.abc import Collection


def split(text: str, markers: Collection[str]) -> tuple[str, str | None, str]:
    """The text before the first marker, that marker, and the rest.

    If there is none, the rest is the end of the text that more text could turn into one.
    """
    if found := [(text.find(marker), marker) for marker in markers if marker in text]:
        before, marker, rest = text.partition(min(found)[1])
        return before, marker, rest
    longest = max(map(len, markers), default=0)
    ends = range(max(len(text) - longest + 1, 0), len(text))
    start = next((at for at in ends if any(marker.startswith(text[at:]) for marker in markers)), len(text))
    return text[:start], None, text[start:]

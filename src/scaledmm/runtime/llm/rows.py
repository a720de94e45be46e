"""Which tokens each row of a language model's cache holds, and which row a new text should take."""

from __future__ import annotations

import itertools
from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.runtime.llm.settings import Settings

_FEW_TOKENS = 16  # not worth keeping, or losing a text for. A chat template rewrites fewer at the end of a prompt


@dataclass
class _Row:
    text: Array = field(default_factory=lambda: np.empty(0, np.int64))  # nobody writes to it, so it is not copied
    earliest: int = 0  # windows and recurrent state let it continue only from here on, or from 0
    long: bool = False  # whether its keys were rotated as those of a text past the switch
    prefix: int = 0  # how many of its first tokens may be asked for again
    released: int = 0  # when


class Rows:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._clock = settings, itertools.count(1)
        self.forget()

    def forget(self) -> None:
        self._rows = [_Row() for _ in range(self._settings.rows)]

    def empty(self, number: int) -> None:
        self._rows[number] = _Row()

    def take(self, text: Array, first_wanted: int, taken: Container[int]) -> int:
        """The row that holds most of `text`, of those that lose no prefix by it. Otherwise, of any."""

        def merit(number: int) -> tuple[bool, int, int]:
            row = self._rows[number]
            common = _common(row.text, text)
            held = self._usable(row, text, min(common, first_wanted))
            spare = _FEW_TOKENS if held >= _FEW_TOKENS else 0
            keeps_prefix = not len(row.text) or (held > 0 and common + spare >= min(row.prefix, len(row.text)))
            return keeps_prefix, held if keeps_prefix or spare else 0, -row.released

        number = max((number for number in range(len(self._rows)) if number not in taken), key=merit)
        self._rows[number].text = text[: _common(self._rows[number].text, text)]
        return number

    def release(self, number: int, prefix: int) -> None:
        self._rows[number].prefix, self._rows[number].released = prefix, next(self._clock)

    def start(self, number: int, text: Array, first_wanted: int) -> int:
        """The position from which the text that took this row must be computed."""
        return self._usable(self._rows[number], text, min(len(self._rows[number].text), first_wanted))

    def begin_writing(self, number: int, text: Array, start: int, stop: int) -> None:
        """Records what stays true however far the step gets."""
        rewind = self._settings.context if self._settings.rewind is None else self._settings.rewind
        earliest = max(self._rows[number].earliest if start else 0, stop - rewind)
        self._rows[number] = _Row(text[:start], earliest, self._is_long(text))

    def end_writing(self, number: int, written: Array) -> None:
        self._rows[number].text = written

    def _usable(self, row: _Row, text: Array, held: int) -> int:
        return held if held >= row.earliest and row.long == self._is_long(text) else 0

    def _is_long(self, text: Array) -> bool:
        return len(text) > (self._settings.switch or self._settings.context)


def _common(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length

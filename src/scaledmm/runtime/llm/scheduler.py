"""Turns whole texts into steps of a language model, and knows which tokens each row of its cache holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.runtime.llm.settings import Settings

_FEW_TOKENS = 16  # a shorter common prefix is not worth the rest of a row's text


@dataclass
class _Row:
    text: Array = field(default_factory=lambda: np.empty(0, np.int64))
    earliest: int = 0  # windows and recurrent state let it continue only from here on, or from 0
    long: bool = False  # whether its keys were rotated as those of a text past the switch


@dataclass(frozen=True)
class _Piece:
    """Consecutive tokens of one text, within one step."""

    row: int
    text: Array
    start: int
    stop: int


class Scheduler:
    """A text is a whole sequence of token ids, which the caller has checked. An exception leaves it usable."""

    def __init__(self, step: Callable[[Mapping[str, Array]], Array], settings: Settings) -> None:
        self._step, self.settings = step, settings
        self.forget()

    def forget(self) -> None:
        """Empties the cache, so that the next texts are computed whole."""
        self._rows = [_Row() for _ in range(self.settings.rows)]

    def logits(self, text: Array) -> Array:
        """The float32 logits [tokens, vocabulary] of every token."""
        ((_, row, _),) = self._assigned([text])
        logits = np.empty((len(text), self.settings.vocabulary), np.float32)
        for (piece,) in self._steps([_Piece(row, text, 0, len(text))]):
            logits[piece.start : piece.stop] = self._run([piece], range(piece.stop - piece.start))
        return logits

    def next_logits(self, texts: Sequence[Array]) -> Array:
        """The logits [texts, vocabulary] after each of at most `settings.rows` texts.

        Only the tokens that the cache does not hold are computed, those of all the texts together.
        """
        assigned = self._assigned(texts)
        pending = [_Piece(row, texts[index], start, len(texts[index])) for index, row, start in assigned]
        found: list[Array] = []
        for pieces in self._steps(pending):
            ends = np.cumsum([piece.stop - piece.start for piece in pieces]) - 1
            finished = len(pieces) - (pieces[-1].stop < len(pieces[-1].text))
            found.extend(self._run(pieces, ends[: max(finished, 1)])[:finished])
        return np.stack([found[place] for place in np.argsort([index for index, _, _ in assigned])])

    def _assigned(self, texts: Sequence[Array]) -> list[tuple[int, int, int]]:
        """The index of each text, its row, and how many of its tokens that row holds; by row."""
        assert len(texts) <= len(self._rows)
        offers = []
        for number, row in enumerate(self._rows):
            for index, text in enumerate(texts):
                held = self._held(row, text)
                worth = held if held == len(row.text) or held >= _FEW_TOKENS else 0
                offers.append((-worth, len(row.text), number, index, held))
        chosen: dict[int, tuple[int, int, int]] = {}
        taken = set()
        for _, _, number, index, held in sorted(offers):
            if number not in chosen and index not in taken:
                chosen[number] = index, number, held
                taken.add(index)
        return [chosen[number] for number in sorted(chosen)]

    def _held(self, row: _Row, text: Array) -> int:
        """The last token does not count, since its logits are wanted."""
        length = min(len(row.text), len(text) - 1)
        if not length or row.long != self._is_long(text):
            return 0
        differs = row.text[:length] != text[:length]
        common = first if differs[first := int(differs.argmax())] else length
        return common if common >= row.earliest else 0

    def _is_long(self, text: Array) -> bool:
        return len(text) > (self.settings.switch or self.settings.context)

    def _steps(self, pending: Sequence[_Piece]) -> list[list[_Piece]]:
        steps: list[list[_Piece]] = []
        room = 0
        for whole in pending:
            start = whole.start
            while start < whole.stop:
                if not room:
                    steps.append([])
                    room = self.settings.chunk
                stop = min(whole.stop, start + room)
                steps[-1].append(_Piece(whole.row, whole.text, start, stop))
                start, room = stop, room - (stop - start)
        return steps

    def _run(self, pieces: Sequence[_Piece], wanted: Sequence[int] | Array) -> Array:
        rewind = self.settings.context if self.settings.rewind is None else self.settings.rewind
        for piece in pieces:  # what stays true however far the step gets
            earliest = max(self._rows[piece.row].earliest if piece.start else 0, piece.stop - rewind)
            self._rows[piece.row] = _Row(piece.text[: piece.start].copy(), earliest, self._is_long(piece.text))
        counts = [piece.stop - piece.start for piece in pieces]
        logits = self._step(
            {
                "input_ids": np.concatenate([piece.text[piece.start : piece.stop] for piece in pieces]),
                "positions": np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces]),
                "sequences": np.repeat([piece.row for piece in pieces], counts),
                "wanted": np.array(wanted),
                "lengths": np.repeat([len(piece.text) for piece in pieces], counts),
            }
        )
        for piece in pieces:
            self._rows[piece.row].text = piece.text[: piece.stop].copy()
        return logits

"""The checks of one run, as data that a bundle can keep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from scaledmm.core.tuning import Tuned
from scaledmm.errors import InputError

Build = Callable[[Path], None]
PART_SECONDS = {"correctness": 110, "speed": 350, "recipes": 520, "tiles": 520}
USUAL_PARTS = ("correctness", "speed")


@dataclass(frozen=True)
class Check:
    part: str
    table: str
    title: str
    folder: str  # of its model, which other checks may share
    rows: Callable[..., Iterable[Sequence[object]]]  # takes what was built there
    tuned: Tuned | None = None  # the tile that it times


def chosen(checks: Iterable[Check], parts: Sequence[str], texts: Sequence[str] | None) -> list[Check]:
    """Those of these parts whose titles hold one of the texts, if any are given."""
    of_parts = [check for check in checks if check.part in parts]
    for part in parts if not texts else ():
        if not any(check.part == part for check in of_parts):
            raise InputError(f"there is no check of the part {part} for this target, or in this bundle; leave it out")
    for text in texts or ():
        if not any(text in check.title for check in of_parts):
            raise InputError(f"no check of {' or '.join(parts)} has {text!r} in its title; see a report's first column")
    return [check for check in of_parts if not texts or any(text in check.title for text in texts)]

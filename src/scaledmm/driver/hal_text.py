"""The text of a module in IREE's HAL dialect, where allocations and commands first exist. Only IREE can parse it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable

FUNCTION = re.compile(r"^  util\.(?:func \w+ @(?P<name>[^(]+)\(|initializer).*\{\n(?:.*\n)*?  \}.*\n", re.MULTILINE)
GRID = re.compile(r"(?<=workgroups\(\[)(%[^,]+), (%[^,]+), (%[^\]]+)")
_CONSTANT = re.compile(r"%c(\d+)(?:_\d+)?")  # IREE names each after its value
_AT_LEAST = re.compile(r"(%\S+) = arith\.max[su]i %\S+, %c[1-9]\d*(?:_\d+)? : index")


def in_each_function(hal: str, edit: Callable[[str, str], str]) -> str:
    """`edit` gets the name and the text of each function or initializer."""
    return FUNCTION.sub(lambda found: edit((found["name"] or "").strip('"'), found[0]), hal)


def constant(value: str) -> int | None:
    return int(found[1]) if (found := _CONSTANT.fullmatch(value)) else None


class Writer:
    """New operations for one function. `take` gives those that were written since it was last called."""

    def __init__(self, function: str) -> None:
        self._positive = set(_AT_LEAST.findall(function))
        self._numbers = itertools.count(function.count("%scaledmm_"))
        self._lines: list[str] = []

    def value(self, operation: str) -> str:
        name = f"%scaledmm_{next(self._numbers)}"
        self.write(f"{name} = {operation}")
        return name

    def index(self, number: int) -> str:
        return self.value(f"arith.constant {number} : index")

    def write(self, operation: str) -> None:
        self._lines.append(f"    {operation}\n")

    def take(self) -> str:
        text, self._lines = "".join(self._lines), []
        return text

    def none_is_zero(self, sizes: Iterable[str]) -> str | None:
        """A condition, or None where that is certain."""
        doubtful = [size for size in sizes if not constant(size) and size not in self._positive]
        if not doubtful:
            return None
        least, *others = doubtful
        for size in others:
            least = self.value(f"arith.minui {least}, {size} : index")
        return self.value(f"arith.cmpi ne, {least}, {self.index(0)} : index")

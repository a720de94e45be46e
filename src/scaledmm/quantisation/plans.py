"""Which layer of a model gets which recipe."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from scaledmm.errors import InputError
from scaledmm.quantisation.conversions import CONVERSIONS, Conversion


@dataclass(frozen=True)
class Plan:
    """A pattern is a shell's. It stands for each module whose whole name it matches, and for all that is in it."""

    recipe: str | None = None
    skip: tuple[str, ...] = ()
    layers: tuple[tuple[str, str], ...] = ()  # a pattern and its recipe; the last that matches counts

    @classmethod
    def of(cls, recipe: object, skip: object = None, layers: object = None) -> Plan:
        """From values as a user gives them."""
        patterns = [skip] if isinstance(skip, str) else list(skip) if isinstance(skip, Iterable) else skip or []
        if not isinstance(patterns, list) or not all(isinstance(each, str) for each in patterns):
            raise InputError(f"skip is {skip!r:.80}; it must be a list of layers' names or patterns")
        if not isinstance(given := layers or {}, Mapping) or not all(isinstance(each, str) for each in given):
            raise InputError(f"layers is {layers!r:.80}; it must be a dict from layers' names or patterns to recipes")
        named = tuple((pattern, _recipe(f"the recipe of {pattern}", each)) for pattern, each in given.items())
        if recipe is None and (patterns or named):
            raise InputError("skip and layers are exceptions to a recipe; give quantize too")
        return cls(None if recipe is None else _recipe("quantize", recipe), tuple(patterns), named)

    def conversion_of(self, name: str, otherwise: Conversion | None, is_spared: bool = False) -> Conversion | None:
        """`otherwise` is for a layer that is not named. One that recipes spare needs a pattern of its own."""
        if any(_matches(name, pattern) for pattern in self.skip):
            return None
        named = [recipe for pattern, recipe in self.layers if _matches(name, pattern, is_spared)]
        return CONVERSIONS[named[-1]] if named else otherwise

    @property
    def usual(self) -> Conversion | None:
        return None if self.recipe is None else CONVERSIONS[self.recipe]

    def check_patterns(self, names: Collection[str], spared: Collection[str] = ()) -> None:
        """`names` are those of the layers that can be quantised."""
        for pattern in (*self.skip, *dict(self.layers)):
            if not any(_matches(name, pattern, name in spared and pattern not in self.skip) for name in names):
                anywhere = [f"*.{pattern}"] if any(_matches(name, f"*.{pattern}") for name in names) else []
                meant = anywhere or difflib.get_close_matches(pattern, names, 1, 0)
                raise InputError(f"{pattern!r} names no layer that can be quantised; did you mean {meant[0]!r}?")


def _recipe(what: str, given: object) -> str:
    if not (isinstance(given, str) and given.lower() in CONVERSIONS):
        raise InputError(f"{what} is {given!r}; it must be one of {', '.join(CONVERSIONS)}")
    return given.lower()


def _matches(name: str, pattern: str, by_own_name: bool = False) -> bool:
    if by_own_name:
        return fnmatchcase(name, pattern) and not pattern.endswith("*")
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")

"""A checkpoint's JSON files, whose errors and refusals name the field."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaledmm.core import documents, records
from scaledmm.errors import InputError, UnsupportedProgramError

_REQUIRED: Any = object()


@dataclass(frozen=True)
class Fields:
    """A JSON object that knows where it is, so that a message can name the field. Null counts as absent."""

    values: dict[str, Any]
    place: str

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> Fields:
        return cls({} if optional and not path.exists() else documents.read_json(path), f"{path}: ")

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        value = self.values.get(key)
        if value is not None:
            records.decode(kind, value, f"{self.place}{key}")
        elif default is _REQUIRED:
            raise self.invalid(key, "is missing")
        return default if value is None else value

    def child(self, key: str, optional: bool = False) -> Fields:
        return Fields(self.get(key, dict, default={} if optional else _REQUIRED), f"{self.place}{key}.")

    def items(self, key: str, kind: Any, default: Any = _REQUIRED) -> list[Any]:
        """A list of values of one type. A lone value counts as a list of one."""
        found = self.get(key, kind | tuple[kind, ...], default=default)
        return list(found) if isinstance(found, list | tuple) else [found]

    def choice(self, key: str, supported: Collection[str], otherwise: str) -> str:
        """One of these words, in any case, and by default the first. `otherwise` names the feature of any other."""
        word: str = self.get(key, str, default=next(iter(supported))).lower()
        if word not in supported:
            raise self.unsupported(key, otherwise)
        return word

    def invalid(self, key: str, fault: str) -> InputError:
        return InputError(f"{self.place}{key} {fault}")

    def unsupported(self, key: str, what: str, suggestion: str = "") -> UnsupportedProgramError:
        message = f"{self.place}{key} is {self.values.get(key)!r:.80}: scaledmm does not run {what}"
        return UnsupportedProgramError(f"{message}; {suggestion}" if suggestion else message)

    def refuse(self, features: dict[str, str]) -> None:
        """Raises if any of these keys, each given with the name of its feature, is set."""
        for key, what in features.items():
            if self.values.get(key):
                raise self.unsupported(key, what)

"""JSON documents and texts, read as people save them."""

from __future__ import annotations

import io
import json
import os
import stat
from pathlib import Path
from typing import Any, BinaryIO

from scaledmm.errors import InputError

MAX_BYTES = 100 * 2**20  # also safetensors' own limit for a header


def open_file(path: Path) -> BinaryIO:
    """Opens a regular file for reading. A pipe or a device, which could block for ever, is refused."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a regular file")
        return path.open("rb")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_text(path: Path) -> str:
    with io.TextIOWrapper(open_file(path), "utf-8-sig") as file:
        try:
            return file.read()
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text; save it again in that encoding") from None


def read_json(path: Path, kind: type = dict) -> Any:
    """The object, or the list, in a JSON file. A byte order mark, UTF-16 and Windows line ends are all accepted."""
    with open_file(path) as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit for a JSON file, {MAX_BYTES >> 20} MiB")
        return parse_json(file.read(), str(path), kind)


def parse_json(text: bytes, what: str, kind: type = dict) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) != value and found[key] is not value:
                raise ValueError(f"the key {key!r} has two values")
        return found

    try:
        document = json.loads(text, object_pairs_hook=unique)
    except ValueError as error:
        raise InputError(f"{what} is not valid JSON: {error}") from None
    except RecursionError:
        raise InputError(f"{what} is nested too deeply") from None
    if not isinstance(document, kind):
        raise InputError(
            f"{what} must hold a JSON {'object' if kind is dict else 'list'}, not {type(document).__name__}"
        )
    return document

"""JSON documents: reading them as people save them, and turning them into dataclasses and back."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import stat
import types
import typing
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeVar

from scaledmm.dtypes import BY_NAME, DType
from scaledmm.errors import InputError

MAX_BYTES = 100 * 2**20  # also safetensors' own limit for a header
_Record = TypeVar("_Record")


def open_file(path: Path) -> BinaryIO:
    """Opens a regular file for reading. A pipe or a device, which could block for ever, is refused."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a regular file")
        return path.open("rb")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file. A byte order mark, UTF-16 and Windows line ends are all accepted."""
    with open_file(path) as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit for a JSON file, {MAX_BYTES >> 20} MiB")
        return parse_json(file.read(), str(path))


def parse_json(text: bytes, what: str) -> dict[str, Any]:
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
    if not isinstance(document, dict):
        raise InputError(f"{what} must hold a JSON object, not {type(document).__name__}")
    return document


def encode(value: Any) -> Any:
    """Dataclasses, tuples and dicts as JSON data."""
    if isinstance(value, DType):
        return value.name
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    return [encode(item) for item in value] if isinstance(value, tuple | list) else value


def decode(kind: type[_Record], data: Any, what: str) -> _Record:
    """The inverse of `encode`, checked against the annotations of `kind`. Unknown keys are ignored."""
    try:
        return typing.cast("_Record", _decode(kind, data, ""))
    except ValueError as error:
        raise InputError(f"{what}: {error}") from None
    except RecursionError:
        raise InputError(f"{what} is nested too deeply") from None


_annotations = functools.cache(typing.get_type_hints)


def _decode(kind: Any, data: Any, place: str) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or type(data) is kind or (origin is Literal and data in parts):
        return data
    if origin in (types.UnionType, typing.Union) and type(data) in parts:
        return data
    if kind is DType:
        if isinstance(data, str) and data in BY_NAME:
            return BY_NAME[data]
    elif origin is tuple and isinstance(data, list):
        return tuple(_decode(parts[0], item, f"{place}[{index}]") for index, item in enumerate(data))
    elif origin is dict and isinstance(data, dict):
        return {key: _decode(parts[1], item, f"{place}[{key!r}]") for key, item in data.items()}
    elif dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _decode_record(kind, data, place)
    raise ValueError(f"{place.lstrip('.') or 'the value'} cannot be {json.dumps(data)[:60]}")


def _decode_record(kind: Any, data: dict[str, Any], place: str) -> Any:
    values = {}
    for field in dataclasses.fields(kind):
        if field.name in data:
            values[field.name] = _decode(_annotations(kind)[field.name], data[field.name], f"{place}.{field.name}")
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{place}.{field.name} is missing".lstrip("."))
    return kind(**values)

"""Dataclasses as plain data and back, checked against their annotations. Manifests and the IR both store them so."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from scaledmm.errors import InputError
from scaledmm.formats.dtypes import BY_NAME, DType
from scaledmm.formats.layouts import LAYOUTS, Layout

_Record = TypeVar("_Record")
_TABLES: dict[type, Mapping[str, Any]] = {DType: BY_NAME, Layout: LAYOUTS}  # whose rows go by name
_annotations = functools.cache(typing.get_type_hints)


def encode(value: Any, terse: bool = False) -> Any:
    """`terse` leaves out the fields that are None, or False by default."""
    if type(value) in _TABLES:
        return value.name
    if dataclasses.is_dataclass(value):
        items = ((field, getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare)
        return {
            field.name: encode(item, terse)
            for field, item in items
            if not (terse and (item is None or item is field.default is False))
        }
    if isinstance(value, dict):
        return {key: encode(item, terse) for key, item in value.items()}
    if isinstance(value, tuple | list | frozenset):
        return [encode(item, terse) for item in (sorted(value) if isinstance(value, frozenset) else value)]
    return value


def decode(kind: type[_Record], data: Any, what: str, *, ignore_unknown: bool = False) -> _Record:
    """The inverse of `encode`. `ignore_unknown` is for files to which a later release may add keys."""
    try:
        return typing.cast("_Record", _decode(kind, data, "", ignore_unknown))
    except ValueError as error:
        raise InputError(f"{what}: {error}") from None
    except RecursionError:
        raise InputError(f"{what} is nested too deeply") from None


def _decode(kind: Any, data: Any, place: str, ignore_unknown: bool) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or type(data) is kind or (origin is Literal and data in parts):
        return data
    if origin in (types.UnionType, typing.Union):
        if type(data) in parts:
            return data
        if parts[1:] == (types.NoneType,):
            return _decode(parts[0], data, place, ignore_unknown)
    elif kind in _TABLES:
        if isinstance(data, str) and data in _TABLES[kind]:
            return _TABLES[kind][data]
    elif origin is tuple and isinstance(data, list):
        return tuple(_decode(parts[0], item, f"{place}[{index}]", ignore_unknown) for index, item in enumerate(data))
    elif origin is dict and isinstance(data, dict):
        return {key: _decode(parts[1], item, f"{place}[{key!r}]", ignore_unknown) for key, item in data.items()}
    elif dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _decode_record(kind, data, place, ignore_unknown)
    raise ValueError(f"{place.lstrip('.') or 'the value'} cannot be {data!r:.60}")


def _decode_record(kind: Any, data: dict[str, Any], place: str, ignore_unknown: bool) -> Any:
    annotations, values = _annotations(kind), {}
    if not ignore_unknown and (unknown := sorted(data.keys() - annotations.keys())):
        raise ValueError(f"{place}.{unknown[0]} is unknown; the keys there are {', '.join(annotations)}".lstrip("."))
    for field in dataclasses.fields(kind):
        annotation = annotations[field.name]
        if field.name in data:
            values[field.name] = _decode(annotation, data[field.name], f"{place}.{field.name}", ignore_unknown)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            if not (isinstance(annotation, types.UnionType) and isinstance(None, annotation)):
                raise ValueError(f"{place}.{field.name} is missing".lstrip("."))
            values[field.name] = None
    return kind(**values)

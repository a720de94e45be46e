"""Dataclasses as plain data and back, checked against their annotations. Manifests and the IR both store them so."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeVar, cast, get_type_hints

import dacite

from scaledmm.errors import InputError
from scaledmm.formats.dtypes import BY_NAME, DType
from scaledmm.formats.layouts import LAYOUTS, Layout

_Record = TypeVar("_Record")
_TABLES: dict[type, Mapping[str, Any]] = {DType: BY_NAME, Layout: LAYOUTS}  # whose rows go by name
# What a hook leaves as text is then refused for its type. To Python, True is a number.
_HOOKS: dict[type, Any] = {
    **{kind: lambda name, rows=rows: rows.get(str(name), str(name)) for kind, rows in _TABLES.items()},
    **dict.fromkeys((int, float), lambda number: str(number) if isinstance(number, bool) else number),
}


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
    config = dacite.Config(type_hooks=_HOOKS, strict=not ignore_unknown)
    try:
        return cast(
            "_Record", dacite.from_dict(_holder(cast("Any", kind)), {"value": _with_tuples(data)}, config).value
        )
    except dacite.UnexpectedDataError as error:
        fault = f"{min(error.keys)} is unknown"
        if error.keys <= data.keys():
            fault += f"; the keys there are {', '.join(get_type_hints(kind))}"
    except dacite.MissingValueError as error:
        fault = f"{_place(error)} is missing"
    except dacite.WrongTypeError as error:
        wanted = error.field_type.__name__ if isinstance(error.field_type, type) else error.field_type
        fault = f"{_place(error)} cannot be {error.value!r:.60}; it must be {wanted}"
    except (TypeError, ValueError, RecursionError) as error:
        fault = str(error)
    raise InputError(f"{what}: {fault}")


def _place(error: dacite.DaciteFieldError) -> str:
    return str(error.field_path).partition(".")[2] or "the value"


@functools.cache
def _holder(kind: Any) -> Any:
    """dacite reads only dataclasses."""
    return dataclasses.make_dataclass("Holder", [("value", kind)])


def _with_tuples(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _with_tuples(item) for key, item in data.items()}
    return tuple(map(_with_tuples, data)) if isinstance(data, list) else data

"""Between the original's nested arguments and results, and the module's flat lists of tensors."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from scaledmm.core import expressions
from scaledmm.core.signature import RETURN_TYPES, Signature, Tree
from scaledmm.errors import InputError


class Record(dict[Any, Any]):
    """Stands for a named tuple or dataclass whose class this process has not imported."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int):
            return list(self.values())[key]
        raise KeyError(key)


def flatten(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors of a call, in the module's order."""
    names = list(map(str, signature.arguments.keys))
    given = dict(zip(names[: signature.positional], args, strict=False))
    faults = [f"{len(args)} positional arguments were given"] if len(args) > signature.positional else []
    faults += [f"{name!r} was given twice" for name in kwargs if name in given]
    faults += [f"{name!r} is unknown" for name in kwargs if name not in names]
    given.update(kwargs)
    faults += [f"{name!r} is missing" for name in names if name not in given]
    if faults:
        keywords = ["*", *names[signature.positional :]] if signature.positional < len(names) else []
        raise InputError(f"the model takes ({', '.join(names[: signature.positional] + keywords)}), but {faults[0]}")
    trees = zip(names, signature.arguments.children, strict=True)
    return [tensor for name, tree in trees for tensor in _tensors(tree, given[name], name)]


def _tensors(tree: Tree, value: Any, place: str) -> Iterator[Any]:
    if tree.kind == "tensor":
        yield value
    elif tree.kind == "constant":
        if type(value) is not type(tree.value) or repr(value) != repr(tree.value):
            raise InputError(
                f"{place} is {value!r:.80}, but export fixed it at {tree.value!r}; export again to change it"
            )
    else:
        keys = tree.keys or range(len(tree.children))
        for key, child, item in zip(keys, tree.children, _items(tree, value, place), strict=True):
            yield from _tensors(child, item, f"{place}[{key!r}]")


def _items(tree: Tree, value: Any, place: str) -> list[Any]:
    if tree.kind in ("tuple", "list"):
        if isinstance(value, tuple | list) and len(value) == len(tree.children):
            return list(value)
        raise InputError(f"{place} must be a {tree.kind} of {len(tree.children)} items, as in the exported call")
    if isinstance(value, Mapping):
        fields = dict(value)
    elif dataclasses.is_dataclass(value):
        fields = {f.name: item for f in dataclasses.fields(value) if (item := getattr(value, f.name)) is not None}
    elif isinstance(value, tuple):
        fields = dict(zip(getattr(value, "__match_args__", ()), value, strict=False))
    else:
        fields = {None: None}
    if fields.keys() != set(tree.keys):
        raise InputError(f"{place} must have exactly the items {list(tree.keys)}, as in the exported call")
    return [fields[key] for key in tree.keys]


def unflatten(tree: Tree, tensors: Iterator[Any], symbols: Mapping[str, int]) -> Any:
    if tree.kind == "tensor":
        return next(tensors)
    if tree.kind == "constant":
        return tree.value
    if tree.kind == "size":
        try:
            return expressions.evaluate(str(tree.value), symbols)
        except ValueError as error:
            raise InputError(f"inputs of these shapes give no result: {error}") from None
    items = [unflatten(child, tensors, symbols) for child in tree.children]
    if tree.kind in ("tuple", "list"):
        return tuple(items) if tree.kind == "tuple" else items
    fields = dict(zip(tree.keys, items, strict=True))
    return fields if tree.kind == "dict" else _record(str(tree.value), fields)


def _record(name: str, fields: dict[Any, Any]) -> Any:
    """Loading a model imports nothing, so the original's class is used only if it is already there."""
    module, _, path = name.partition(":")
    kind: Any = functools.reduce(
        lambda scope, part: getattr(scope, part, None), path.split("."), sys.modules.get(module)
    )
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        absent = {field.name: None for field in dataclasses.fields(kind) if field.init}
        if fields.keys() <= absent.keys():
            return kind(**{**absent, **fields})
    elif isinstance(kind, type) and issubclass(kind, tuple) and getattr(kind, "_fields", None) == tuple(fields):
        return kind(*fields.values())
    elif module == RETURN_TYPES:
        is_there = getattr(kind, "__match_args__", None) == tuple(fields)
        return kind(tuple(fields.values())) if is_there else _named_tuple(path, tuple(fields))(*fields.values())
    return Record(fields)


@functools.cache
def _named_tuple(name: str, fields: tuple[Any, ...]) -> Any:
    """A `Record` would unpack as its keys, and its `values` would be the dict's method."""
    return collections.namedtuple(name if name.isidentifier() else "result", fields, rename=True)

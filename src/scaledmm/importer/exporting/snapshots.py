"""All that a module holds in Python, so that a call's changes to it can be named and undone.

That is its attributes, what they contain, and the class attributes, globals and closures of the user's own code.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import random
import re
import sys
import sysconfig
import threading
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

LOCK = threading.RLock()  # torch traces by patching globals, and calls a module by swapping its tensors
PLAIN = bool, int, float, complex, str, bytes, types.NoneType, np.generic, torch.dtype, torch.device, torch.Size
_OPAQUE = Iterator, random.Random, np.random.Generator, np.random.RandomState
_RECORDS = torch.nn.Module, types.SimpleNamespace, UserDict, UserList
_FIELDLESS = type, types.ModuleType, Tensor, np.ndarray
_MEMBERS = "_modules", "_parameters", "_buffers"  # the dicts in which a module keeps these attributes
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]|^<(frozen|eval_with_key)")
_HOOK_NUMBER = re.compile(r"(_hooks\w*)\[\d+\]")  # from a counter of PyTorch's
_NOT_THE_USERS = sysconfig.get_path("stdlib"), str(Path(__file__).parents[2])
_MAX_ARRAY_BYTES = 1 << 26  # a larger NumPy array is a data set, perhaps a mapped one


@dataclass(frozen=True)
class _Holder:
    """Anything with slots that can be set."""

    spelling: str  # of a slot's path, with {} for its key. It follows its owner's if it starts with . or [
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], object] | None
    holds_buffers: bool = False

    def path(self, key: Any, before: str) -> str:
        return (before if self.spelling[0] in ".[" else "") + self.spelling.format(key)


class Snapshot:
    """Without `values` it touches no tensor, and so can be taken while export traces.

    Parameters are never copied, and buffers only on request, since either may be the weights.
    """

    def __init__(self, module: torch.nn.Module, values: bool = True, buffers: bool = False) -> None:
        self.opaque: list[str] = []  # the paths of what changes unseen, such as an iterator
        self._arrays: dict[str, Any] = {}  # tensors and NumPy arrays
        self._contents: list[tuple[str, _Holder, dict[Any, Any]]] = []
        seen: dict[int, object] = {}
        pending: deque[tuple[str, Any]] = deque([("self", module)])
        while pending:
            path, value = pending.popleft()
            if seen.setdefault(id(value), marker := (value,)) is not marker:
                continue
            if isinstance(value, Tensor | np.ndarray):
                self._arrays[path] = value
            elif isinstance(value, _OPAQUE):
                self.opaque.append(path)
            for holder in _holders(value):
                self._contents.append((path, holder, content := holder.read()))
                inner = ((key, item) for key, item in content.items() if not isinstance(item, PLAIN))
                pending.extend((holder.path(key, path), item) for key, item in inner)
        weights = set(map(id, [*module.parameters(), *(() if buffers else module.buffers())] if values else []))
        dense = {path: array for path, array in self._arrays.items() if values and _is_dense(array)}
        self._copies = {path: _Copy(array, values=id(array) not in weights) for path, array in dense.items()}

    def written(self) -> list[str]:
        """The paths of the tensors and arrays that have other values since."""
        return [path for path, copy in self._copies.items() if copy.differs(self._arrays[path])]

    def changed(self) -> list[str]:
        """The paths that were set or written to since. Export follows an assignment only to the root's buffers."""
        paths = self.written()
        for path, holder, old in self._contents:
            keys, followed = _changed_keys(old, holder.read()), holder.holds_buffers and path == "self"
            paths += [holder.path(key, path) for key in keys if not (followed and old.get(key) is not None)]
        return paths

    def restore(self) -> None:
        for _, holder, old in self._contents:
            if holder.write and _changed_keys(old, holder.read()):
                holder.write(old)
        for path, copy in self._copies.items():
            copy.restore(self._arrays[path])

    def differences(self, other: Snapshot) -> list[str]:
        """The paths at which the two hold other values, whichever objects hold them."""
        mine, others = self._outline(), other._outline()
        paths = [path for path in {**mine, **others} if mine.get(path) != others.get(path)]
        both = [path for path in self._copies if path in other._copies]
        return paths + [path for path in both if not self._copies[path].equals(other._copies[path])]

    def _outline(self) -> dict[str, object]:
        return {
            _HOOK_NUMBER.sub(r"\1", holder.path(key, path)): repr(item) if isinstance(item, PLAIN) else type(item)
            for path, holder, content in self._contents
            for key, item in content.items()
        }


@contextlib.contextmanager
def kept(module: torch.nn.Module, buffers: bool = False) -> Iterator[Snapshot]:
    """The module is as it was after this block, which must not write to its weights in place."""
    with LOCK:
        snapshot = Snapshot(module, buffers=buffers)
        try:
            yield snapshot
        finally:
            snapshot.restore()


class _Copy:
    """Of a tensor or an array: its memory, which `.data =` replaces, and its values."""

    def __init__(self, array: Any, values: bool) -> None:
        self._memory = array.data if isinstance(array, Tensor) else array
        self._values = bytes_of(array).clone() if values else None

    def equals(self, other: _Copy) -> bool:
        if self._memory.shape != other._memory.shape:
            return False
        if self._values is None or other._values is None:
            return self._memory.is_set_to(other._memory) or torch.equal(bytes_of(self._memory), bytes_of(other._memory))
        return torch.equal(self._values, other._values)

    def differs(self, array: Any) -> bool:
        return self._was_replaced(array) or self._was_written()

    def restore(self, array: Any) -> None:
        if self._was_replaced(array):
            array.data = self._memory
        if self._values is not None and self._was_written():
            if isinstance(array, Tensor):
                self._memory.copy_(self._values.view(array.dtype).reshape(array.shape))
            else:
                array[...] = self._values.numpy().view(array.dtype).reshape(array.shape)

    def _was_replaced(self, array: Any) -> bool:
        return isinstance(array, Tensor) and (array.device != self._memory.device or not array.is_set_to(self._memory))

    def _was_written(self) -> bool:
        return self._values is not None and not torch.equal(self._values, bytes_of(self._memory))


def _is_dense(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable and not array.dtype.hasobject and 0 < array.nbytes <= _MAX_ARRAY_BYTES
    dense = type(array) in (Tensor, torch.nn.Parameter) and array.layout == torch.strided
    return dense and not (array.is_meta or array.is_quantized or array.is_conj()) and array.numel() > 0


def bytes_of(array: Any) -> Tensor:
    """Of a tensor or a NumPy array, in row-major order."""
    if isinstance(array, np.ndarray):
        return torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    tensor = array.detach()
    flat = (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).contiguous().flatten()  # FP4 has no such copy
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a single element may have any stride


def _changed_keys(old: dict[Any, Any], new: dict[Any, Any]) -> list[Any]:
    def is_same(first: Any, second: Any) -> bool:
        return first is second or (isinstance(first, PLAIN) and type(first) is type(second) and first == second)

    return [key for key in {**old, **new} if not (key in old and key in new and is_same(old[key], new[key]))]


def _holders(value: Any) -> Iterator[_Holder]:
    if isinstance(value, dict):
        yield _Holder("[{!r}]", lambda: dict(dict.items(value)), functools.partial(_refill, value))
    elif isinstance(value, list | deque | bytearray):
        yield _Holder("[{}]", lambda: dict(enumerate(value)), lambda old: (value.clear(), value.extend(old.values())))
    elif isinstance(value, set):
        yield _Holder(
            "[{!r}]", lambda: dict.fromkeys(value), lambda old: value.symmetric_difference_update(value ^ set(old))
        )
    elif isinstance(value, tuple):
        yield _Holder("[{}]", lambda: dict(enumerate(value)), None)
    elif isinstance(value, types.MethodType | functools.partial | staticmethod | classmethod | property):
        parts = "__self__", "__func__", "func", "args", "keywords", "fget"
        yield _Holder(".{}", functools.partial(_attributes, value, parts), None)
    elif isinstance(value, types.FunctionType) and _is_users_file(value.__code__.co_filename):
        yield from _variables(value)
    elif isinstance(value, type) and _is_users(value):
        yield _named(value, f"{value.__name__}.{{}}", lambda: [name for name in vars(value) if name[:2] != "__"])
        yield _Holder(".{}", lambda: {"__call__": vars(value).get("__call__")}, None)
    if isinstance(value, _RECORDS) or not (isinstance(value, _FIELDLESS) or _is_internal(type(value))):
        yield from _fields(value)


def _fields(value: Any) -> Iterator[_Holder]:
    if isinstance(fields := getattr(value, "__dict__", None), dict):
        members = [
            name for name in _MEMBERS if isinstance(value, torch.nn.Module) and isinstance(fields.get(name), dict)
        ]

        def read() -> dict[str, Any]:
            return {name: item for name, item in fields.items() if name not in members}

        yield _Holder(".{}", read, lambda old: _refill(fields, old | {name: fields[name] for name in members}))
        for name in members:
            held = fields[name]
            yield _Holder(".{}", held.copy, functools.partial(_refill, held), holds_buffers=name == "_buffers")
    classes = type(value).__mro__
    if slots := [n for kind in classes for n, slot in vars(kind).items() if type(slot) is types.MemberDescriptorType]:
        yield _named(value, ".{}", lambda: slots)
    yield _Holder(".{}", lambda: {kind.__name__: kind for kind in classes if _is_users(kind)}, None)


def _variables(function: types.FunctionType) -> Iterator[_Holder]:
    """Those that outlive a call: its globals, what it names in the user's Python modules, its closure and defaults."""
    of_globals, of_attributes = _names(function.__code__)
    yield (own := _scope(function.__globals__, of_globals, "{}"))
    pending, seen = list(own.read().values()), set()
    while pending:
        if isinstance(each := pending.pop(), types.ModuleType) and each not in seen and _is_users_module(each):
            seen.add(each)
            yield (imported := _scope(vars(each), of_attributes, f"{each.__name__}.{{}}"))
            pending += imported.read().values()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield _named(cell, name, lambda: ["cell_contents"])
    yield _Holder(".{}", functools.partial(_attributes, function, ["__defaults__", "__kwdefaults__"]), None)


def _scope(variables: dict[str, Any], names: frozenset[str], spelling: str) -> _Holder:
    def write(old: dict[str, Any]) -> None:
        for name in names - old.keys():
            if not isinstance(variables.get(name), types.ModuleType):  # an import binds it only once
                variables.pop(name, None)
        variables.update(old)

    return _Holder(spelling, lambda: {name: variables[name] for name in sorted(names) if name in variables}, write)


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Of the globals that the code uses, and of the attributes. `torch.log` is no use of a global `log`."""
    steps = list(_instructions(code))
    of_globals = frozenset(step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    return of_globals, frozenset(step.argval for step in steps if step.opname.endswith(("_ATTR", "LOAD_METHOD")))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _named(owner: Any, spelling: str, names: Callable[[], Iterable[str]]) -> _Holder:
    """For attributes that are in no dict which can be written."""

    def read() -> dict[str, Any]:
        return {name: vars(owner)[name] for name in names()} if isinstance(owner, type) else _attributes(owner, names())

    def write(old: dict[str, Any]) -> None:
        for name in _changed_keys(old, read()):
            setattr(owner, name, old[name]) if name in old else delattr(owner, name)

    return _Holder(spelling, read, write)


def _attributes(owner: Any, names: Iterable[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):  # the latter from an empty cell
            found[name] = getattr(owner, name)
    return found


def _refill(mapping: MutableMapping[Any, Any], old: dict[Any, Any]) -> None:
    for key in _changed_keys(old, dict(mapping)):
        if key in old:
            mapping[key] = old[key]
        else:
            del mapping[key]


def _is_internal(kind: type) -> bool:
    """Loggers, locks and the like change in ways that are not the module's."""
    package = str(kind.__module__).partition(".")[0]
    return package in ("torch", "sympy") or (package in sys.stdlib_module_names and package != "argparse")


@functools.lru_cache(maxsize=1024)
def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not _is_internal(kind) and (not file or _is_users_file(file))


def _is_users_module(module: types.ModuleType) -> bool:
    return isinstance(file := vars(module).get("__file__"), str) and _is_users_file(file)


def _is_users_file(file: str) -> bool:
    return not (_INSTALLED.search(file) or file.startswith(_NOT_THE_USERS))

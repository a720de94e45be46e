"""Marks the TOSA of an op that keeps a cache, so that it is read back as that op only while nothing in it is edited.

The mark is on the operation that gives the result. It has the description, and for each argument the path of operand
numbers that leads to it. Its checksum is of the expression, so it holds whether or not equal parts are shared.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from scaledmm.core import records
from scaledmm.errors import InputError
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, producer
from scaledmm.ir.values import Value, attribute
from scaledmm.ops import registry
from scaledmm.ops.description import Description

MARK = "scaledmm.cached"  # the name that emitted files hold
_DEEPEST = 200  # far more operations than lie between any result and its arguments


@dataclass(frozen=True)
class Marked:
    description: Description
    arguments: dict[str, Value]  # the op's own, and each cache as it was read
    updated: dict[str, Value]  # each cache as it is written
    layer: str


@dataclass(frozen=True)
class _Mark:
    op: str
    arguments: dict[str, tuple[int, ...]]
    updated: dict[str, tuple[int, ...]]
    layer: str
    checksum: str


def add_mark(result: Value, marked: Marked) -> None:
    root, paths = producer(result), _paths(result, marked.arguments)
    assert root is not None
    op = registry.of_description(marked.description).name
    arguments, updated = ({role: paths[x.raw] for role, x in xs.items()} for xs in (marked.arguments, marked.updated))
    tag = dialect.tag(marked.description)[dialect.DESCRIPTION]
    mark = _Mark(op, arguments, updated, marked.layer, _checksum(result, marked, tag))
    root.attributes[MARK] = attribute(records.encode(mark) | {"description": tag})


def read_mark(root: mlir.Operation) -> Marked | None:
    """None unless the operation has a mark, and that is whole."""
    try:
        found, result = dialect.plain(root.attributes[MARK]), Value(root.result)
        mark = records.decode(_Mark, found, MARK, ignore_unknown=True)
        description = records.decode(registry.BY_IR_NAME[f"scaledmm.{mark.op}"].description, found["description"], MARK)
        arguments, updated = ({r: _follow(result, p) for r, p in x.items()} for x in (mark.arguments, mark.updated))
        marked = Marked(description, arguments, updated, mark.layer)
        return marked if _checksum(result, marked, root.attributes[MARK]["description"]) == mark.checksum else None
    except (LookupError, ValueError, TypeError, InputError):  # no mark, or one that was edited out of shape
        return None


def inside(result: Value, marked: Marked) -> set[mlir.Value]:
    """The result, and the values between it and the arguments."""
    return _paths(result, marked.arguments).keys() - {value.raw for value in marked.arguments.values()}


def _paths(result: Value, arguments: Mapping[str, Value]) -> dict[mlir.Value, tuple[int, ...]]:
    """The shortest to each value."""
    ends = {value.raw for value in arguments.values()}
    paths: dict[mlir.Value, tuple[int, ...]] = {result.raw: ()}
    pending = [result]
    for value in pending:
        operation = None if value.raw in ends else producer(value)
        for number, operand in enumerate(operands(operation) if operation else ()):
            if operand.raw not in paths:
                paths[operand.raw] = (*paths[value.raw], number)
                pending.append(operand)
    return paths


def _follow(value: Value, path: tuple[int, ...]) -> Value:
    for number in path:
        if (operation := producer(value)) is None:
            raise LookupError
        value = operands(operation)[number]
    return value


def _checksum(result: Value, marked: Marked, description: mlir.Attribute) -> str:
    digests = {value.raw: f"{role}:{value.raw.type}" for role, value in sorted(marked.arguments.items())}

    def digest(value: Value, depth: int) -> str:
        if value.raw not in digests:
            if (operation := producer(value)) is None or depth > _DEEPEST:
                raise LookupError
            names = sorted(name for name in operation.attributes if not name.startswith("scaledmm."))
            settings = [f"{name}={operation.attributes[name]}" for name in names]
            given = [digest(operand, depth + 1) for operand in operands(operation)]
            digests[value.raw] = _digest(f"{operation.name}{given}{settings}:{value.raw.type}")
        return digests[value.raw]

    ends = sorted({"result": result, **marked.arguments}.items()) + sorted(marked.updated.items())
    return _digest(f"{description}{[(role, digest(value, 0)) for role, value in ends]}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

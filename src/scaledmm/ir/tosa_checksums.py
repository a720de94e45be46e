"""Marks the TOSA of a matmul that leaves the compiler, so that it can be read back as one matmul.

The mark is on the operation that gives the result. Its checksum covers the description and every operation between
the arguments and the result, so edited TOSA is never taken for what it was.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from scaledmm.errors import InputError
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, producer
from scaledmm.ir.values import Value, attribute
from scaledmm.ops.matmul import Matmul, Role

CHECKSUM = "scaledmm.seal"  # the name that emitted files hold
_MOST_VALUES = 600  # far more than any matmul has, with its quantiser


@dataclass(frozen=True)
class Checksummed:
    matmul: Matmul
    arguments: dict[Role, Value]
    layer: str


def add_checksum(result: Value, contents: Checksummed) -> None:
    root = producer(result)
    assert root is not None
    root.attributes[dialect.DESCRIPTION] = dialect.tag(contents.matmul)[dialect.DESCRIPTION]
    given = {value.raw for value in contents.arguments.values()}
    values, lines = _walk(result, lambda number, value: value.raw in given)
    numbers = {value.raw: number for number, value in enumerate(values)}
    places = attribute({str(role): numbers[value.raw] for role, value in contents.arguments.items()})
    checksum = _checksum(root, places, lines)
    root.attributes[CHECKSUM] = attribute({"arguments": places, "checksum": checksum, "layer": contents.layer})


def read_checksummed(root: mlir.Operation) -> Checksummed | None:
    """None unless the operation has a checksum, and that is whole."""
    try:
        mark = root.attributes[CHECKSUM]
        places = {Role(item.name): item.attr.value for item in mark["arguments"]}
        values, lines = _walk(Value(root.result), lambda number, value: number in places.values())
        if mark["checksum"].value != _checksum(root, mark["arguments"], lines):
            return None
        return Checksummed(
            dialect.description_of(root), {role: values[at] for role, at in places.items()}, mark["layer"].value
        )
    except (
        KeyError,
        ValueError,
        TypeError,
        AttributeError,
        InputError,
    ):  # no checksum, or one that was edited out of shape
        return None


def _walk(result: Value, is_argument: Callable[[int, Value], bool]) -> tuple[list[Value], list[str]]:
    """The values that lead to `result`, in the order first met, and a line of text for each."""
    values: list[Value] = []
    numbers: dict[mlir.Value, int] = {}
    lines: list[str] = []

    def visit(value: Value) -> int:
        if value.raw not in numbers:
            number = numbers[value.raw] = len(values)
            values.append(value)
            operation, made = producer(value), ""
            if operation is not None and number < _MOST_VALUES and not is_argument(number, value):
                names = sorted(name for name in operation.attributes if not name.startswith("scaledmm."))
                settings = [f"{name}={operation.attributes[name]}" for name in names]
                made = f"{operation.name}#{value.raw.result_number}{list(map(visit, operands(operation)))}{settings}"
            lines.append(f"{number}={made}:{value.raw.type}")
        return numbers[value.raw]

    visit(result)
    return values, lines


def _checksum(root: mlir.Operation, places: mlir.Attribute, lines: list[str]) -> str:
    text = "\n".join([str(root.attributes[dialect.DESCRIPTION]), str(places), *lines])
    return hashlib.sha256(text.encode()).hexdigest()[:16]

"""Marks the TOSA that was built for a matmul, so that edited TOSA is never taken for what it was.

A TOSA function's checksum covers all its text. Emitted TOSA has no calls, so the operation that gives a matmul's result
has a mark too, which covers the description and every operation between the arguments and the result.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from scaledmm.errors import InputError
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, operands, producer
from scaledmm.ir.values import Value, attribute
from scaledmm.ops.matmul import Matmul, Role

CHECKSUM = "scaledmm.seal"  # the name that emitted files hold
_MOST_VALUES = 600  # far more than any matmul has, with its quantiser


@dataclass(frozen=True)
class Checksummed:
    matmul: Matmul
    arguments: dict[Role, Value]
    layer: str


def seal_function(function: mlir.Operation) -> None:
    function.attributes[CHECKSUM] = attribute("")
    function.attributes[CHECKSUM] = attribute(_digest(_text(function)))


def is_intact(function: mlir.Operation) -> bool:
    found = function.attributes.get(CHECKSUM)
    return isinstance(found, mlir.StringAttr) and found.value == _digest(_text(function).replace(found.value, ""))


def sealed_functions(program: Program) -> list[mlir.Operation]:
    return [function for function in program.at_top("func.func") if CHECKSUM in function.attributes]


def disown_edited_functions(program: Program) -> None:
    """They lose their descriptions, and so mean only what they say."""
    for function in program.at_top("func.func"):
        if dialect.DESCRIPTION in function.attributes and not is_intact(function):
            del function.attributes[dialect.DESCRIPTION]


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


def name_layer(root: mlir.Operation, layer: str) -> None:
    """The checksum does not cover it."""
    root.attributes[CHECKSUM] = attribute(
        {item.name: item.attr for item in root.attributes[CHECKSUM]} | {"layer": layer}
    )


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
    return _digest("\n".join([str(root.attributes[dialect.DESCRIPTION]), str(places), *lines]))


def _text(function: mlir.Operation) -> str:
    return str(function.get_asm(print_generic_op_form=True, use_local_scope=True))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

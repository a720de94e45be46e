"""The operations that scaledmm adds between its stages. They take Torch tensors or builtin ones.

`scaledmm.weight {name}` is a constant of `Program.weights`.
`scaledmm.matmul {description}` is a verified call, and each other op of the registry has its like. The operands are
the description's `arguments`, in order, except that a matmul's scales and bias may have any shape.
`scaledmm.to_tosa {op, description}` takes such an op's operands, and gives the arguments of its TOSA function.
`scaledmm.from_tosa {dtype}` makes the op's result from that function's.
`scaledmm.state {name, type}`, at module level, declares a tensor that lasts between calls, and that all functions
share. `scaledmm.state.load {name}` and `scaledmm.state.store {name}` read and write it, and it starts as the weight of
that name. A cache has no such weight: only the described ops that list it in their `caches` use it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from scaledmm.core import records
from scaledmm.errors import Diagnostic, InputError
from scaledmm.formats.dtypes import DType
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, operands, origin, producer
from scaledmm.ir.values import AnyType, Value, attribute, emit
from scaledmm.ops import registry
from scaledmm.ops.description import Description

WEIGHT = "scaledmm.weight"
MATMUL = registry.MATMUL.ir_name
TO_TOSA, FROM_TOSA = "scaledmm.to_tosa", "scaledmm.from_tosa"
STATE = "scaledmm.state"
STATE_LOAD = "scaledmm.state.load"
STATE_STORE = "scaledmm.state.store"
DESCRIPTION = "scaledmm.description"
# The operators that scaledmm registers with PyTorch. They arrive as a `torch.operator` of this name.
QUANTISE, WEIGHT_ONLY, PATCHES = "scaledmm.quantise", "scaledmm.linear", "scaledmm.patches"

_DECODED: dict[tuple[type, str], Description] = {}  # by their text, since passes read each one many times


def weight(name: str, type: AnyType) -> Value:
    return emit(WEIGHT, [], type, name=name)


def weight_name(value: Value) -> str | None:
    """None if `value` is not a weight."""
    operation = producer(value, WEIGHT)
    return None if operation is None else str(operation.attributes["name"].value)


def declared_state(program: Program) -> dict[str, mlir.Type]:
    return {each.attributes["name"].value: each.attributes["type"].value for each in program.at_top(STATE)}


def caches_of(operation: mlir.Operation) -> tuple[str, ...]:
    """The names of the state that a described op keeps, in the order of its kernel's."""
    found = plain(operation.attributes["caches"]) if "caches" in operation.attributes else None
    return records.decode(tuple[str, ...], found, str(Diagnostic(origin(operation), "its caches are wrong")))


def described(description: Description, arguments: Mapping[Any, Value], result: AnyType, **attributes: Any) -> Value:
    name = registry.of_description(description).ir_name
    return emit(name, [arguments[role] for role in description.arguments], result, **tag(description), **attributes)


def described_operations(program: Program) -> list[mlir.Operation]:
    return program.operations(*registry.BY_IR_NAME)


def arguments_of(operation: mlir.Operation) -> dict[Any, Value]:
    roles, given = description_of(operation).arguments, operands(operation)
    if len(roles) != len(given) or (len(operation.results) != 1 and operation.name != TO_TOSA):
        fault = f"{operation.name} must have one result, and by its description the operands {', '.join(roles)}"
        raise InputError(str(Diagnostic(origin(operation), fault)))
    return dict(zip(roles, given, strict=True))


def op_of(operation: mlir.Operation) -> registry.Op:
    """Of any operation that has a description."""
    name = f"scaledmm.{plain(operation.attributes.get('op'))}" if operation.name == TO_TOSA else operation.name
    return registry.BY_IR_NAME.get(name, registry.MATMUL)


def dtype_left(from_tosa: mlir.Operation) -> DType:
    fault = Diagnostic(origin(from_tosa), "its dtype is wrong")
    return records.decode(DType, plain(from_tosa.attributes.get("dtype")), str(fault))


def tag(description: Description) -> dict[str, mlir.Attribute]:
    """The attribute that marks an operation or a function as this op."""
    return {DESCRIPTION: attribute(records.encode(description, terse=True))}


def description_of(operation: mlir.Operation) -> Any:
    """Of a described op, of a `to_tosa`, or of the TOSA operation that gives a matmul's result."""
    kind, found = op_of(operation).description, operation.attributes.get(DESCRIPTION)
    if (key := (kind, str(found))) not in _DECODED:
        fault = Diagnostic(origin(operation), f"its {DESCRIPTION} is wrong")
        _DECODED[key] = records.decode(kind, plain(found), str(fault))
    return _DECODED[key]


def plain(found: mlir.Attribute) -> Any:
    """As JSON data."""
    if isinstance(found, mlir.DictAttr):
        return {item.name: plain(item.attr) for item in found}
    if isinstance(found, mlir.ArrayAttr):
        return list(map(plain, found))
    return None if isinstance(found, mlir.UnitAttr) else getattr(found, "value", found)

"""TOSA's variables."""

from __future__ import annotations

from scaledmm.ir import control
from scaledmm.ir.bindings import mlir
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value, create, emit, scalar_attribute

DECLARE, READ, WRITE = "tosa.variable", "tosa.variable_read", "tosa.variable_write"


def declare(name: str, first: mlir.Attribute) -> None:
    """After the earlier ones, since Arm's tools number them in order. `first` is a literal of its type."""
    type, body = Type.of(first.type), control.enclosing_module().regions[0].blocks[0]
    sizes = f"dense<{list(type.shape) or ''}> : tensor<{len(type.shape)}xindex>"
    with mlir.InsertionPoint(next(each for each in body.operations if each.operation.name == "func.func")):
        create(DECLARE, sym_name=name, type=type.element, var_shape=mlir.Attribute.parse(sizes), initial_value=first)


def type_of(declaration: mlir.Operation) -> Type:
    """The bindings read a dynamic size as a very large one."""
    shape = tuple(size if 0 <= size < 2**62 else None for size in declaration.attributes["var_shape"])
    return tensor(shape, Type.of(declaration.attributes["type"].value))


def zeros(type: Type) -> mlir.Attribute:
    return mlir.DenseElementsAttr.get_splat(type.build(), scalar_attribute(0, type))


def read(name: str, type: Type) -> Value:
    return emit(READ, [], type, name=name)


def write(name: str, value: Value) -> None:
    create(WRITE, [value], name=name)


def name_of(access: mlir.Operation) -> str:
    return str(access.attributes["sym_name" if access.name == DECLARE else "name"].value)

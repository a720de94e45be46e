"""Functions, calls, loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from scaledmm.errors import without_folder
from scaledmm.ir.bindings import mlir
from scaledmm.ir.types import INDEX
from scaledmm.ir.values import AnyType, Value, as_value, attribute, build_type, create

Body = Callable[..., Sequence[Value] | None]


def fill_region(region: mlir.Region, arguments: Sequence[AnyType], body: Body, terminator: str) -> list[Value]:
    """Gives `region` one block, built by `body` from the block's arguments. Returns what the block yields."""
    types = [build_type(type) for type in arguments]
    block = mlir.Block.create_at_start(region, types, [mlir.Location.current] * len(types))
    with mlir.InsertionPoint(block):
        yielded = list(body(*map(Value, block.arguments)) or ())
        create(terminator, yielded)
    return yielded


def terminator(block: mlir.Block) -> mlir.Operation:
    return block.operations[len(block.operations) - 1].operation


def move_here(block: mlir.Block, arguments: Sequence[Value]) -> list[Value]:
    """Moves a body into the block that is being built, with these for its arguments. Returns what it yields."""
    for old, new in zip(block.arguments, arguments, strict=True):
        old.replace_all_uses_with(new.raw)
    for operation in list(block.operations)[:-1]:
        mlir.InsertionPoint.current.block.append(operation)
    return [Value(operand) for operand in terminator(block).operands]


def _enclosing(*names: str) -> mlir.Operation:
    operation = mlir.InsertionPoint.current.block.owner.operation
    while operation.name not in names:
        operation = operation.parent
    return operation


def enclosing_module() -> mlir.Operation:
    return _enclosing("builtin.module")


def enclosing_function() -> mlir.Operation:
    return _enclosing("func.func", "util.initializer")


def is_defined(symbol: str) -> bool:
    return symbol in mlir.SymbolTable(enclosing_module())


def at_module_level() -> mlir.InsertionPoint:
    """An insertion point at the start of the module that is being built into."""
    return mlir.InsertionPoint.at_block_begin(enclosing_module().regions[0].blocks[0])


def function(
    name: str, arguments: Sequence[AnyType], body: Body, public: bool = False, **attributes: Any
) -> mlir.Operation:
    """Defines a function in the enclosing module. Its result types are those of the values that `body` returns."""
    visibility = {} if public else {"sym_visibility": "private"}
    with at_module_level():
        operation = create("func.func", regions=1, sym_name=name, **visibility, **attributes)
    results = fill_region(operation.regions[0], arguments, body, "func.return")
    set_types(operation, [build_type(type) for type in arguments], [value.raw.type for value in results])
    return operation


def symbol_of(function: mlir.Operation) -> str:
    return str(function.attributes["sym_name"].value)


def type_of(function: mlir.Operation) -> mlir.FunctionType:
    return function.attributes["function_type"].value


def set_types(
    function: mlir.Operation, inputs: Sequence[mlir.Type] | None = None, results: Sequence[mlir.Type] | None = None
) -> None:
    """Declares what a function takes or returns, once its block does. None keeps that side."""
    inputs = type_of(function).inputs if inputs is None else inputs
    results = type_of(function).results if results is None else results
    function.attributes["function_type"] = attribute(mlir.FunctionType.get(list(inputs), list(results)))


def call(callee: mlir.Operation, arguments: Sequence[Value]) -> list[Value]:
    results = type_of(callee).results
    symbol = mlir.FlatSymbolRefAttr.get(symbol_of(callee))
    return [Value(result) for result in create("func.call", arguments, results, callee=symbol).results]


def loop(
    start: Value | int, stop: Value | int, step: Value | int, body: Body, carried: Sequence[Value] = ()
) -> list[Value]:
    """`for i in range(start, stop, step): carried = body(i, *carried)`. Returns the last carried values."""
    types = [value.raw.type for value in carried]
    operation = create("scf.for", [as_value(start), as_value(stop), as_value(step), *carried], types, regions=1)
    fill_region(operation.regions[0], [INDEX, *types], body, "scf.yield")
    return [Value(result) for result in operation.results]


def when(condition: Value, then: Body, otherwise: Body = lambda: None, results: Sequence[AnyType] = ()) -> list[Value]:
    """`then() if condition else otherwise()`, where each returns values of the types `results`."""
    operation = create("scf.if", [condition], results, regions=2)
    for region, body in zip(operation.regions, (then, otherwise), strict=True):
        fill_region(region, [], body, "scf.yield")
    return [Value(result) for result in operation.results]


def require(condition: Value, message: str) -> None:
    """A check on each call of the model. The runtime reports its failure as bad input."""
    create("cf.assert", [condition], msg=without_folder(message))

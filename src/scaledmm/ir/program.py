"""The program that flows down the pipeline, and the ways to look through and edit its module."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from scaledmm.core.signature import Function, TensorSpec
from scaledmm.core.weights import Weight
from scaledmm.errors import Diagnostic, Origin
from scaledmm.ir.bindings import mlir, within
from scaledmm.ir.values import Value

_PURE = ("torch.", "torch_c.", "scaledmm.", "tensor.", "flow.tensor.reshape")


@dataclass
class Program:
    """A module of named functions over declared state, and what it refers to by name. Passes change it in place."""

    module: mlir.Module
    weights: dict[str, Weight] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)  # the public ones; a file's are read from their types
    calls: list[dict[str, Any]] = field(default_factory=list)  # a row for each op that has kernels
    state: tuple[TensorSpec, ...] = ()  # what the module declared, once the declarations are lowered
    refusals: list[Diagnostic] = field(default_factory=list)  # of ops that have no row; only a compile raises them

    def editing(self) -> contextlib.AbstractContextManager[None]:
        """Passes expect to run inside this."""
        return within(self.module.context)

    def operations(self, *names: str, in_kernels: bool = False) -> list[mlir.Operation]:
        """The operations of these names, or all, in program order. Tuned kernels hold most, and no pass edits those."""
        found = []

        def visit(operation: mlir.Operation) -> mlir.WalkResult:
            if not names or operation.name in names:
                found.append(operation)
            return mlir.WalkResult.ADVANCE

        for operation in (each.operation for each in self.module.body.operations):
            if in_kernels or operation.name != "stream.executable":
                operation.walk(visit)
            else:
                visit(operation)
        visit(self.module.operation)
        return found

    def at_top(self, name: str) -> list[mlir.Operation]:
        """The module's own operations of this name, without a walk through them."""
        return [each.operation for each in self.module.body.operations if each.operation.name == name]

    def definitions(self, public: bool = False) -> dict[str, mlir.Operation]:
        """The module's functions by name: all, or only those that a user or the runtime can call."""
        found = self.at_top("func.func")
        return {each.attributes["sym_name"].value: each for each in found if not public or is_public(each)}

    def text(self, generic: bool = False, locations: bool = False) -> str:
        """Only the generic form means the same to every build of MLIR."""
        return str(self.module.operation.get_asm(print_generic_op_form=generic, enable_debug_info=locations))


def is_public(function: mlir.Operation) -> bool:
    return "sym_visibility" not in function.attributes or function.attributes["sym_visibility"].value == "public"


def function_of(operation: mlir.Operation) -> str:
    """The name of the function that an operation is in. Empty if it is in none."""
    while operation is not None and operation.name != "func.func":
        operation = operation.parent
    return "" if operation is None else str(operation.attributes["sym_name"].value)


def operands(operation: mlir.Operation) -> list[Value]:
    return [Value(operand) for operand in operation.operands]


def results(operation: mlir.Operation) -> list[Value]:
    return [Value(result) for result in operation.results]


def producer(value: Value, *names: str) -> mlir.Operation | None:
    """The operation that defines `value`, if it has one of these names or none are given."""
    owner = value.raw.owner
    if isinstance(owner, mlir.Block) or (names and owner.operation.name not in names):
        return None
    return owner.operation


@contextlib.contextmanager
def before(operation: mlir.Operation) -> Iterator[None]:
    """Builds just before `operation`, with its location."""
    with mlir.InsertionPoint(operation), operation.location:
        yield


def replace(operation: mlir.Operation, values: Sequence[Value]) -> None:
    for result, value in zip(operation.results, values, strict=True):
        result.replace_all_uses_with(value.raw)
    operation.erase()


def wrap_result(operation: mlir.Operation, wrap: Callable[[Value], Value], index: int = 0) -> None:
    """The result's users get `wrap` of it instead."""
    result = Value(operation.results[index])
    uses = [(use.owner, use.operand_number) for use in result.raw.uses]
    with mlir.InsertionPoint.after(operation), operation.location:
        wrapped = wrap(result)
    for user, position in uses:
        user.operands[position] = wrapped.raw


def location(origin: Origin) -> mlir.Location:
    place = mlir.Location.file(origin.file, origin.line, 0) if origin.file else mlir.Location.unknown()
    return mlir.Location.name(origin.layer, place) if origin.layer else place


def origin(operation: mlir.Operation) -> Origin:
    """The inverse of `location`; in parsed IR, the operation's line."""
    place, layer = operation.location, ""
    if isinstance(place, mlir.NameLoc):
        place, layer = place.child_loc, place.name_str
    if isinstance(place, mlir.FileLineColLoc):
        return Origin(layer, place.filename, place.start_line)
    return Origin(layer)


def is_used(value: mlir.Value) -> bool:
    return any(True for _ in value.uses)


def erase_dead(program: Program) -> None:
    """Erases unused pure operations. Upstream passes would run their verifier, and keep unregistered ones."""
    for operation in reversed(program.operations()):
        if len(operation.results) and not any(map(is_used, operation.results)) and _is_pure(operation):
            operation.erase()


def _is_pure(operation: mlir.Operation) -> bool:
    if len(operation.regions) or not operation.name.startswith(_PURE):
        return False
    mutates_list = operation.name.startswith(("torch.aten.append", "torch.aten._set_item", "torch.aten.insert"))
    return not mutates_list and not any(str(value.type).startswith("!torch.tensor") for value in operation.operands)

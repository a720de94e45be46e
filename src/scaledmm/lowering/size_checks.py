"""Moves the checks of the inputs' sizes to the start of a call. Where they stand, each would end a command buffer."""

from __future__ import annotations

from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, operands, producer
from scaledmm.ir.views import is_view

_ON_SIZES = (
    *("arith.", "tensor.dim", "torch.constant.", "torch.aten.size.int", "torch.prim.ListConstruct"),
    *("torch_c.to_i64", "torch_c.from_i64"),
)


def hoist_size_checks(program: Program) -> None:
    for function in program.definitions(public=True).values():
        _hoist(function.regions[0].blocks[0])


def _hoist(block: mlir.Block) -> None:
    """With all that they need, in their order."""
    operations, from_inputs, needed = [each.operation for each in block.operations], set(), set()
    for operation in operations:
        is_free = operation.name.startswith((*_ON_SIZES, "cf.assert")) or is_view(operation)
        if is_free and all(source is None or source in from_inputs for source in map(producer, operands(operation))):
            from_inputs.add(operation)
    for operation in reversed(operations):
        if operation in needed or (operation in from_inputs and operation.name == "cf.assert"):
            needed |= {operation, *map(producer, operands(operation))}
    first = next(operation for operation in operations if operation not in needed)
    for operation in operations[operations.index(first) :]:
        if operation in needed:
            operation.move_before(first)

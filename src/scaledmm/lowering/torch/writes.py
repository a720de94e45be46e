"""Gives each write a target that nothing else refers to.

IREE updates a target in place, and misses that a slice of it, or the value that is written, still reads the old
elements. A target is used as it is only if it is state, or an earlier write's result, and no other reference is left.
"""

from __future__ import annotations

from scaledmm.ir import dialect, tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, producer, wrap_result
from scaledmm.ir.torch_ops import family
from scaledmm.ir.torch_types import from_builtin, to_builtin
from scaledmm.ir.values import Value
from scaledmm.ir.views import is_view

# By family, the operand that holds the new values.
_WRITES = {
    "slice_scatter": 1,
    "index_put": 2,
    **dict.fromkeys(("index_copy", "index_add", "scatter", "scatter_add", "scatter_reduce"), 3),
}


def own_targets(program: Program) -> None:
    for operation in program.operations():
        if family(operation) in _WRITES:
            _own_target(operation)
        elif operation.name == dialect.STATE_STORE and _other_readers(operation, stored=True) is None:
            _copy_operand(operation, 0)  # the next call may write to it


def _own_target(write: mlir.Operation) -> None:
    readers = _other_readers(write)
    if readers is None or not all(_is_earlier_part(reader, write) for reader in readers):
        _copy_operand(write, 0)
        return
    # Copying the parts that were read keeps a loop that fills a tensor, or a cache of many layers, linear.
    for reader in readers:
        wrap_result(reader, _copy)
    if readers:
        _copy_operand(write, _WRITES[family(write)])  # or IREE would copy a part straight to its new place


def _other_readers(user: mlir.Operation, stored: bool = False) -> list[mlir.Operation] | None:
    """Of the memory of the first operand. None unless that is state or a write's result, and is no other state."""
    value, readers = operands(user)[0], list[mlir.Operation]()
    block = user.block
    while (source := producer(value)) is not None:
        others = [
            use.owner.operation for use in value.raw.uses if (use.owner.operation, use.operand_number) != (user, 0)
        ]
        readers += [other for other in others if family(other) not in ("size", "sym_size")]
        if not is_view(source):
            is_owned = family(source) in _WRITES or (source.name == dialect.STATE_LOAD and not stored)
            is_owned &= source.block == block  # a loop would write to it again
            return readers if is_owned and not any(each.name == dialect.STATE_STORE for each in readers) else None
        value, user = operands(source)[0], source
    return None


def _is_earlier_part(reader: mlir.Operation, write: mlir.Operation) -> bool:
    return family(reader) in ("slice", "select") and reader.block == write.block and reader.is_before_in_block(write)


def _copy_operand(operation: mlir.Operation, position: int) -> None:
    with before(operation):
        operation.operands[position] = _copy(operands(operation)[position]).raw


def _copy(tensor: Value) -> Value:
    return from_builtin(tensors.materialised(tensors.copied(to_builtin(tensor))), tensor.raw.type)

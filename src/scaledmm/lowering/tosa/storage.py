"""Gives every tensor of low-precision elements the type of its bytes."""

from __future__ import annotations

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.ir import control, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, operands, origin, replace
from scaledmm.ir.types import Type

# What means the same on bytes. FP4 is packed, so nothing that indexes may touch it.
_PASSES_BYTES_ON = ("func.", "scf.", "builtin.", "tosa.identity", "tosa.cond_if", "tosa.while_loop", "tosa.yield")
_MOVES_BYTES = (
    *("tosa.concat", "tosa.gather", "tosa.pad", "tosa.reshape", "tosa.reverse", "tosa.scatter", "tosa.select"),
    *("tosa.slice", "tosa.tile", "tosa.transpose"),
)


def use_stored_types(program: Program) -> None:
    found = [each for each in program.operations() if each.name.startswith(("tosa.", "func.", "scf.", "builtin."))]
    for operation in found:
        _check(operation)
    for operation in found:
        _retype(operation)
    for operation in program.operations(tosa.RETYPE):
        if [value.type for value in operation.operands] == [value.type for value in operation.results]:
            replace(operation, operands(operation))


def _check(operation: mlir.Operation) -> None:
    for value in (*operation.operands, *operation.results):
        if _stored(value.type) == value.type or operation.name.startswith(_PASSES_BYTES_ON):
            continue
        dtype = tosa.dtype_of(type := Type.of(value.type))
        if operation.name not in _MOVES_BYTES or (dtype is not None and dtype.per_byte > 1):
            reason = f"{operation.name} on {type.element} elements has no lowering; cast them to f32 first"
            raise UnsupportedProgramError(Diagnostic(origin(operation), reason))


def _retype(operation: mlir.Operation) -> None:
    arguments = [value for region in operation.regions for block in region.blocks for value in block.arguments]
    for value in (*arguments, *operation.results):
        value.set_type(_stored(value.type))
    if operation.name == "func.func":
        found = control.type_of(operation)
        control.set_types(operation, list(map(_stored, found.inputs)), list(map(_stored, found.results)))


def _stored(type: mlir.Type) -> mlir.Type:
    if not isinstance(type, mlir.RankedTensorType):
        return type
    stored = tosa.stored_type(found := Type.of(type))
    return type if stored == found else stored.build()

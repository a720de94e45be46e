"""Low-precision floats become bytes, once nothing computes on them any more."""

from __future__ import annotations

import re
from collections.abc import Collection

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.formats.dtypes import F64, TORCH_DTYPES, U8
from scaledmm.ir import control
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, operands, origin, results
from scaledmm.ir.torch_ops import OPAQUE, dtype_of, items, name_of
from scaledmm.ir.values import Value
from scaledmm.lowering.torch.moves import only_moves

_LOW_PRECISION = {dtype.mlir: dtype for dtype in TORCH_DTYPES if dtype.low_precision}
_LOW_PRECISION_TENSOR = re.compile(rf"(vtensor<(?:\*|\[[^\]]*\]),\s*)({'|'.join(_LOW_PRECISION)})>")


def refuse_what_is_left(program: Program, without_rows: Collection[mlir.Operation]) -> None:
    faults = [Diagnostic(origin(op), why) for op in program.operations() if (why := _refusal(op, op in without_rows))]
    if faults:
        raise UnsupportedProgramError(*dict.fromkeys(faults))


def refuse_float64(program: Program) -> None:
    """For a target that has none. There IREE takes Python's floats as float32, and would do so with tensors too."""
    for operation in program.operations():
        if any(dtype_of(value) == F64 for value in (*operands(operation), *results(operation))):
            cause = "this target has no float64; use float32 tensors"
            raise UnsupportedProgramError(Diagnostic(origin(operation), cause))


def _refusal(operation: mlir.Operation, lacks_a_row: bool) -> str | None:
    name = name_of(operation)
    if operation.name == OPAQUE:
        return f"{name} is not an op that scaledmm compiles; write it with other ops, or keep it out of the model"
    if not name.startswith(("aten.", "prims.")) or (only_moves(operation) and not lacks_a_row):
        return None
    for value in (*results(operation), *(item for operand in operands(operation) for item in items(operand))):
        if match := _LOW_PRECISION_TENSOR.search(str(value.raw.type)):
            dtype = _LOW_PRECISION[match[2]]
            return f"{name} cannot compute on {dtype} here; view the tensor as uint8 and work on its bits"
    return (
        f"{name} has no row in the table of ops for these arguments; write it with other ops" if lacks_a_row else None
    )


def store_as_bytes(program: Program) -> None:
    for operation in program.operations():
        arguments = [Value(value) for region in operation.regions for block in region for value in block.arguments]
        for value in (*results(operation), *arguments):
            value.raw.set_type(_as_bytes(value.raw.type))
        if operation.name == "func.func":
            found = control.type_of(operation)
            control.set_types(operation, list(map(_as_bytes, found.inputs)), list(map(_as_bytes, found.results)))


def _as_bytes(type: mlir.Type) -> mlir.Type:
    text, count = _LOW_PRECISION_TENSOR.subn(rf"\1{U8.mlir}>", str(type))
    return mlir.Type.parse(text) if count else type

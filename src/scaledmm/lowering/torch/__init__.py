"""Torch legalisation: each op around the matmuls is lowered as its row of the table says, to give eager's results."""

from __future__ import annotations

from scaledmm.core.options import Options
from scaledmm.errors import UnsupportedProgramError
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, replace
from scaledmm.ir.torch_calls import TorchCall
from scaledmm.ir.torch_ops import name_of, shape_of
from scaledmm.ir.torch_types import from_builtin, to_builtin
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value
from scaledmm.lowering.torch.patches import lower_patches
from scaledmm.lowering.torch.quantisers import lower_quantisers
from scaledmm.lowering.torch.rows import Lowering
from scaledmm.lowering.torch.storage import refuse_float64, refuse_what_is_left, store_as_bytes
from scaledmm.lowering.torch.subnormals import mark_quantisation
from scaledmm.lowering.torch.table import row_of
from scaledmm.lowering.torch.widening import widen


def legalise(program: Program, options: Options) -> None:
    """Afterwards no Torch tensor holds a low-precision float, and no operation is opaque."""
    if program.refusals:
        raise UnsupportedProgramError(*program.refusals)
    if options.target.backend == "vulkan":
        refuse_float64(program)
    lower_quantisers(program)
    lower_patches(program)
    mark_quantisation(program)
    operators = [op for op in program.operations() if name_of(op).startswith(("aten.", "prims.", "prim.m"))]
    rows = [(operation, row_of(TorchCall.of(operation))) for operation in operators]
    for operation, row in rows:
        if row is None or row.lowering is None:
            widen(operation)
        else:
            _lower(operation, row.on_cpus if row.on_cpus and options.target.backend == "cpu" else row.lowering)
    refuse_what_is_left(program, [operation for operation, row in rows if row is None])
    store_as_bytes(program)


def _lower(operation: mlir.Operation, lowering: Lowering) -> None:
    with before(operation):
        made = lowering(operation, *operands(operation))
        values = [made] if isinstance(made, Value) else made
        replace(
            operation, [_as_result(value, Value(old)) for value, old in zip(values, operation.results, strict=True)]
        )


def _as_result(value: Value, result: Value) -> Value:
    if value.raw.type == result.raw.type:
        return value
    builtin = to_builtin(value)
    return from_builtin(tensors.cast(builtin, Type(builtin.type.scalar, shape_of(result), "tensor")), result.raw.type)

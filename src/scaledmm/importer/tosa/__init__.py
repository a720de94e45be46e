"""Reads TOSA that anyone wrote, so that its matmuls get the same kernels as PyTorch's."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.importer.tosa import convolutions, matmuls, planes, state
from scaledmm.importer.tosa.constants import Constants
from scaledmm.importer.tosa.inlining import inline_tosa_functions
from scaledmm.ir import dialect, tosa, tosa_checksums
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, origin
from scaledmm.ir.types import Type
from scaledmm.ir.values import create


def describe_tosa_calls(program: Program) -> None:
    """Replaces matmuls of a transposed B by `scaledmm.matmul`, large constants by weights, and variables by state.

    A `!tosa.block_scaled` argument or result of a function becomes two: its elements, then its scales.
    """
    if not tosa.operations(program):
        return
    inline_tosa_functions(program)
    for function in program.operations("func.func"):
        if dialect.DESCRIPTION in function.attributes:  # nothing vouches for it
            del function.attributes[dialect.DESCRIPTION]
    _refuse_unreadable(program)
    state.describe_cached_ops(program)
    marked = list(_checksummed(program))
    planes.split_producers(program)
    constants = Constants(program)
    for operation, checksummed, holder in marked:
        arguments = dict(zip(checksummed.arguments, operands(holder), strict=True))
        holder.erase()
        matmuls.describe_checksummed(operation, dataclasses.replace(checksummed, arguments=arguments), constants)
    tosa.erase_dead(program)
    for operation in program.operations("tosa.matmul_t_block_scaled", "tosa.matmul_t"):
        matmuls.describe(operation, constants)
    for operation in program.operations(convolutions.NAME):
        convolutions.describe(operation, constants)
    planes.split_users(program)
    state.declare_variables(program)
    constants.hoist()


def _checksummed(program: Program) -> Iterator[tuple[mlir.Operation, tosa_checksums.Checksummed, mlir.Operation]]:
    """Read before anything is rewritten. The last op holds the arguments, so that it follows their replacements."""
    for operation in tosa.operations(program):
        if tosa_checksums.CHECKSUM in operation.attributes and (found := tosa_checksums.read_checksummed(operation)):
            with before(operation):
                holder = create("scaledmm.arguments", list(found.arguments.values()))
            yield operation, found, holder


def _refuse_unreadable(program: Program) -> None:
    faults = [
        Diagnostic(origin(operation), f"{operation.name} cannot take or give {value.type}: {reason}")
        for operation in tosa.operations(program)
        for value in (*operation.operands, *operation.results)
        if (reason := _fault(value.type))
    ]
    if faults:
        raise UnsupportedProgramError(*dict.fromkeys(faults))


def _fault(type: mlir.Type) -> str | None:
    if isinstance(type, mlir.UnrankedTensorType):
        return "give every tensor a rank, for instance with --tosa-infer-shapes"
    found = Type.of(type)
    if found.scalar.startswith(("ui", "si")):
        return "TOSA's integers are signless; tosa-opt --tosa-convert-integer-type-to-signless makes them so"
    dtype = tosa.dtype_of(found)
    if dtype is not None and dtype.per_byte > 1 and (not found.shape or (found.shape[-1] or 0) % dtype.per_byte):
        return "FP4 is stored in pairs, so its last size must be even"
    return None

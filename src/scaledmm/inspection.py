"""What a compile would make of each matmul of a source, for `check` and `inspect`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from scaledmm import pipeline
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, is_used, operands, origin, replace
from scaledmm.ir.values import Value, create, emit
from scaledmm.lowering.selection import choose
from scaledmm.options import Options
from scaledmm.verifiers.calls import examine, verify
from scaledmm.verifiers.tosa import describe_tosa_calls
from scaledmm.verifiers.verdicts import Call, valid_call

if TYPE_CHECKING:
    from scaledmm.pipeline import Source

_STAND_IN = "inspection.refused"  # of no dialect that a pass would look at or erase


def verified_calls(source: Source, options: Options) -> list[Call]:
    """The scaled matmuls, without the wide linears. Raises InvalidProgramError if any breaks a rule."""
    program = pipeline.read(source, options)
    with program.editing():
        calls = verify(program)
        describe_tosa_calls(program)
        return calls + [_described_call(operation) for operation in program.operations(dialect.MATMUL)]


def calls_and_kernels(source: Source, options: Options) -> list[tuple[Call, str]]:
    """Each matmul in program order, with its kernel's label. A refused call has an empty one."""
    program = pipeline.read(source, options)
    label = functools.cache(lambda matmul: choose(matmul, options).label)
    rows = []
    with program.editing():
        refused = iter(_set_refused_calls_aside(program))
        pipeline.describe(program)
        for operation in program.operations(dialect.MATMUL, _STAND_IN):
            if operation.name == _STAND_IN:
                rows.append((next(refused), ""))
            else:
                rows.append((_described_call(operation), label(dialect.description_of(operation))))
    return rows


def _described_call(operation: mlir.Operation) -> Call:
    return valid_call(origin(operation), dialect.description_of(operation))


def _set_refused_calls_aside(program: Program) -> list[Call]:
    refused = []
    for finding in examine(program):
        operation = finding.operation
        with before(operation):
            if finding.call.verdict != "valid":
                refused.append(finding.call)
                replace(operation, [emit(_STAND_IN, operands(operation), operation.result.type)])
            elif not is_used(operation.result):
                create("inspection.keep", [Value(operation.result)]).move_after(operation)
    return refused

"""What a compile would make of each op with kernels in a source, for `check` and `inspect`."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from scaledmm.core.options import STAGES, Options
from scaledmm.driver import passes, pipeline
from scaledmm.driver.stopped import Stopped
from scaledmm.importer.tosa import describe_tosa_calls
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, is_used, operands, origin, replace
from scaledmm.ir.torch_ops import name_of
from scaledmm.ir.values import Value, create, emit
from scaledmm.kernels.selection import choose
from scaledmm.lowering.describing import layers
from scaledmm.lowering.torch.table import row_of
from scaledmm.ops import registry
from scaledmm.verifiers import examine, verify
from scaledmm.verifiers.findings import Call, valid_call

if TYPE_CHECKING:
    from scaledmm.driver.pipeline import Source

_STAND_IN = "inspection.refused"  # of no dialect that a pass would look at or erase


def verified_calls(source: Source, options: Options) -> list[Call]:
    """The scaled matmuls, without the high-precision linears. Raises InvalidProgramError if any breaks a rule."""
    program = pipeline.read(source, options)
    with program.editing():
        calls = verify(program)
        describe_tosa_calls(program)
        return calls + [_described_call(operation) for operation in program.operations(dialect.MATMUL)]


def rows(source: Source, options: Options) -> list[dict[str, Any]]:
    """Each op in program order, with its verdict and its kernel. A refused call has no kernel."""
    program = pipeline.read(source, options, lambda call: row_of(call) or layers.recognised(call))
    kernel = functools.cache(lambda description: choose(description, options).summary())

    def row(operation: mlir.Operation) -> dict[str, Any]:
        description, op = dialect.description_of(operation), registry.BY_IR_NAME[operation.name]
        verdict = {"verdict": "valid", "reason": "", **kernel(description)}
        return {"op": op.name, **dataclasses.asdict(origin(operation)), **description.summary(), **verdict}

    with program.editing():
        refused = iter(_set_refused_calls_aside(program))
        pipeline.describe(program, options)
        layers.describe_all(program, layers.recognised)  # those that are left to IREE, too
        return [
            next(refused) if operation.name == _STAND_IN else row(operation)
            for operation in program.operations(*registry.BY_IR_NAME, _STAND_IN)
        ]


def rows_after(found: Stopped) -> list[dict[str, Any]]:
    """Of a compile that stopped after a later stage than the first, as its compiled folder will have them."""
    for stage in STAGES[STAGES.index(found.stage) + 1 : -1]:
        passes.run_stage(stage, found.program, found.options)
    return [{**row, "verdict": "valid", "reason": ""} for row in found.program.calls]


def _described_call(operation: mlir.Operation) -> Call:
    return valid_call(origin(operation), dialect.description_of(operation))


def _set_refused_calls_aside(program: Program) -> list[dict[str, Any]]:
    refused = []
    for finding in examine(program):
        operation = finding.operation
        with before(operation):
            if finding.call.verdict != "valid":
                op = registry.BY_TORCH_OP[name_of(operation)]
                refused.append({"op": op.name, **dataclasses.asdict(finding.call), "kernel": "", "sum_error": 0.0})
                replace(operation, [emit(_STAND_IN, operands(operation), operation.result.type)])
            elif not is_used(operation.result):
                create("inspection.keep", [Value(operation.result)]).move_after(operation)
    return refused

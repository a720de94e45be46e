"""Lowers TOSA to linalg, for every target. No FP8, FP6 or FP4 type is left for IREE to get wrong."""

from __future__ import annotations

from scaledmm.core.options import Options
from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.ir import tosa, tosa_checksums, tosa_faults
from scaledmm.ir.bindings import mlir, run_passes
from scaledmm.ir.program import Program, before, origin, replace
from scaledmm.lowering.tosa import block_casts, elementwise, matmuls, moves, reductions, shapes, storage, windows
from scaledmm.lowering.tosa.pointwise import Rule

_RULES: dict[str, Rule] = {
    name: rule
    for module in (block_casts, elementwise, matmuls, moves, reductions, shapes, windows)
    for name, rule in module.RULES.items()
}
_UPSTREAM_PASSES = (
    "func.func(tosa-to-scf)",
    "func.func(tosa-to-linalg-named)",
    "func.func(tosa-to-linalg)",
    "func.func(tosa-to-tensor)",
    "func.func(tosa-to-arith)",
)


def lower_tosa(program: Program, options: Options) -> None:
    tosa_checksums.disown_edited_functions(program)
    windows.compute_in_float32(program)
    # Users come first, so that a rule still sees the TOSA that makes its operands.
    for operation in reversed(tosa.operations(program)):
        if tosa.is_dead(operation):
            operation.erase()
        elif operation.name in _RULES:
            with before(operation):
                if (values := _RULES[operation.name](operation, options.target)) is not None:
                    replace(operation, values)
    storage.use_stored_types(program)
    if tosa.operations(program):
        _run_upstream_passes(program)


def _run_upstream_passes(program: Program) -> None:
    for name in _UPSTREAM_PASSES:
        try:
            run_passes(program.module, name)
        except mlir.MLIRError as error:
            raise UnsupportedProgramError(*tosa_faults.faults(error, "this TOSA has no lowering to linalg: ")) from None
    tosa.erase_dead(program)
    if left := tosa.operations(program):
        raise UnsupportedProgramError(*(Diagnostic(origin(op), f"{op.name} has no lowering to linalg") for op in left))

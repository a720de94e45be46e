"""Lowers TOSA to linalg, for every target. No FP8, FP6 or FP4 type is left for IREE to get wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from scaledmm.core.options import Options
from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.ir import tosa, tosa_faults
from scaledmm.ir.bindings import mlir, run_passes
from scaledmm.ir.program import Program, before, origin, replace
from scaledmm.ir.values import Value
from scaledmm.lowering.tosa import block_casts, elementwise, matmuls, shapes, storage
from scaledmm.lowering.untested import warn_untested
from scaledmm.targets import Target

# A rule returns the values that replace its operation, or None to leave it to the upstream passes.
Rule = Callable[[mlir.Operation, Target], Sequence[Value] | None]

_RULES: dict[str, Rule] = {**block_casts.RULES, **elementwise.RULES, **matmuls.RULES, **shapes.RULES}
# Those that tests hold to the reference model, or to eager as part of a portable kernel.
TESTED = frozenset(
    """const const_shape concat_shape dim reshape reshape_block_scaled tile pad transpose cast cast_from_block_scaled
    cast_to_block_scaled add sub mul clamp reduce_max matmul matmul_t matmul_t_block_scaled""".split()  # noqa: SIM905
)
_UPSTREAM_PASSES = (
    "func.func(tosa-to-scf)",
    "func.func(tosa-to-linalg-named)",
    "func.func(tosa-to-linalg)",
    "func.func(tosa-to-tensor)",
    "func.func(tosa-to-arith{include-apply-rescale=true})",
)


def lower_tosa(program: Program, options: Options) -> None:
    written = [operation for operation in tosa.operations(program) if operation.name.startswith("tosa.")]
    warn_untested([operation for operation in written if operation.name.removeprefix("tosa.") not in TESTED])
    elementwise.compute_in_float32(program)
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

"""Replaces each verified call of the scaled matmul by its description."""

from __future__ import annotations

from dataclasses import replace

from scaledmm.formats import dtypes
from scaledmm.formats.operands import Operand
from scaledmm.importer.dialect.call_sites import Site
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.constants import transposed
from scaledmm.ir.program import Program, before, erase_dead, origin
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.values import Value
from scaledmm.lowering.describing.deferred import check_at_run_time, replace_result
from scaledmm.ops.matmul import Matmul, Role
from scaledmm.verifiers import matmuls, require_valid


def describe_calls(program: Program) -> None:
    """Verifies, refuses unsupported calls too, and replaces each call by a `scaledmm.matmul`."""
    findings = matmuls.examine(program)
    require_valid(findings)
    # Last first: a site holds its operands' values, and one of those may be the result of an earlier call.
    for finding in reversed(findings):
        with before(finding.operation):
            _describe(program, finding.operation, finding.site)
    if findings:
        erase_dead(program)


def _describe(program: Program, operation: mlir.Operation, site: Site) -> None:
    operands, k, scales_a, scales_b = matmuls.operands_of(site), site.k, site.a.scales, site.b.scales
    assert operands and scales_a and scales_b and site.out_element
    arguments = {Role.A: site.a.operand.value, Role.B: transposed(program, site.b.operand.value)}
    arguments |= zip((Role.A_SCALE, Role.A_GLOBAL), (scale.value for scale in scales_a), strict=False)
    arguments |= zip((Role.B_SCALE, Role.B_GLOBAL), (scale.value for scale in scales_b), strict=False)
    bias = site.bias if k != 0 or site.is_v1 else None  # at K = 0, only the older op adds its bias
    if bias is not None:
        arguments[Role.BIAS] = bias.value
    matmul = Matmul(
        constant_if_weights(program, operands[0], arguments[Role.A], arguments[Role.A_SCALE]),
        constant_if_weights(program, operands[1], arguments[Role.B], arguments[Role.B_SCALE]),
        site.a.rows,
        site.b.rows,
        k or 0,
        dtypes.BY_MLIR[site.out_element],
        bias.dtype if bias else None,
        site.fast_accum,
    )
    matmul = matmul.with_dynamic_k() if k is None else matmul
    check_at_run_time(site, origin(operation))
    inferred = TorchTensor((matmul.m, matmul.n), site.out_element)
    replace_result(operation, dialect.described(matmul, arguments, inferred.build()))


def constant_if_weights(program: Program, operand: Operand, *values: Value) -> Operand:
    return replace(operand, constant=all(dialect.weight_name(value) in program.weights for value in values))

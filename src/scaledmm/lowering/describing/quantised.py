"""A `quantise` op that makes a matmul's A becomes part of that matmul's description."""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.core.dtypes import HIGH_PRECISION
from scaledmm.core.operands import Quantiser
from scaledmm.core.quantisers import RULES
from scaledmm.errors import Diagnostic, InvalidProgramError
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, erase_dead, operands, origin, producer, replace
from scaledmm.ir.torch_ops import name_of
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.values import Value
from scaledmm.ops.matmul import Role
from scaledmm.ops.registry import GROUPED_MATMUL


@dataclass(frozen=True)
class QuantiseCall:
    quantiser: Quantiser
    x: Value
    calibration: Value | None


def read_quantise(operation: mlir.Operation) -> QuantiseCall | None:
    """None if `operation` is something else."""
    if name_of(operation) != dialect.QUANTISE:
        return None
    x, name, calibration = operands(operation)
    named, type = producer(name, "torch.constant.str"), TorchTensor.of(x.raw.type)
    rule = None if named is None else RULES.get(named.attributes["value"].value)
    if rule is None or type is None or type.dtype not in HIGH_PRECISION or len(type.shape or ()) != 2:
        message = "scaledmm.quantise takes a float32, bfloat16 or float16 matrix and the name of a known rule"
        raise InvalidProgramError(Diagnostic(origin(operation), message))
    return QuantiseCall(Quantiser(rule.name, type.dtype, rule.calibrated), x, calibration if rule.calibrated else None)


def absorb_quantisers(program: Program) -> None:
    """A quantiser that feeds several matmuls goes into each: that costs less than a pass of its own."""
    for operation in program.operations(dialect.MATMUL, GROUPED_MATMUL.ir_name):
        source = producer(dialect.arguments_of(operation)[Role.A])
        call = None if source is None else read_quantise(source)
        if source is not None and call is not None and _takes_both_results(operation, source, call):
            _absorb(operation, call)
    erase_dead(program)


def _takes_both_results(matmul: mlir.Operation, source: mlir.Operation, call: QuantiseCall) -> bool:
    arguments, description = dialect.arguments_of(matmul), dialect.description_of(matmul)
    a, rule = description.a, RULES[call.quantiser.rule]
    if (a.element, a.scale, a.quantiser) != (rule.element, rule.scale, None) or description.piece != description:
        return False
    flattened = producer(arguments[Role.A_SCALE], "torch.aten.view")  # as a grouped matmul takes them
    scales = arguments[Role.A_SCALE] if flattened is None else operands(flattened)[0]
    return [arguments[Role.A].raw, scales.raw] == list(source.results)


def _absorb(matmul: mlir.Operation, call: QuantiseCall) -> None:
    description, arguments = dialect.description_of(matmul), dialect.arguments_of(matmul)
    description = description.with_quantiser(call.quantiser)
    arguments[Role.A] = call.x
    if call.calibration is not None:
        arguments[Role.A_CALIBRATION] = call.calibration
    with before(matmul):
        replace(matmul, [dialect.described(description, arguments, matmul.result.type)])

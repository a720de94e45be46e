"""A `quantise` op that makes a matmul's operand becomes part of that matmul's description."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from scaledmm.core.options import Options
from scaledmm.errors import Diagnostic, InvalidProgramError
from scaledmm.formats.dtypes import HIGH_PRECISION
from scaledmm.formats.operands import Operand, Quantiser
from scaledmm.formats.rules import RULES, in_one_cast
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, erase_dead, operands, origin, producer, replace
from scaledmm.ir.torch_ops import name_of, text
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.values import Value
from scaledmm.ir.views import viewed
from scaledmm.ops.matmul import QUANTISED_SIDES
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
    rule, type = RULES.get(text(name) or ""), TorchTensor.of(x.raw.type)
    if rule is None or type is None or type.dtype not in HIGH_PRECISION or len(type.shape or ()) != 2:
        message = "scaledmm.quantise takes a float32, bfloat16 or float16 matrix and the name of a known rule"
        raise InvalidProgramError(Diagnostic(origin(operation), message))
    return QuantiseCall(Quantiser(rule.name, type.dtype, rule.calibrated), x, calibration if rule.calibrated else None)


def absorb_quantisers(program: Program, options: Options) -> None:
    """A quantiser that feeds several matmuls goes into each: that costs less than a pass of its own."""
    for operation in program.operations(dialect.MATMUL, GROUPED_MATMUL.ir_name):
        description, arguments = dialect.description_of(operation), dialect.arguments_of(operation)
        takes_b = options.quantises_b and operation.name == dialect.MATMUL
        for elements, scales, calibration in QUANTISED_SIDES[: 1 + takes_b]:
            operand = description.a if elements.of_a else description.b
            if description.piece == description and (
                call := _making(operand, arguments[elements], arguments.get(scales))
            ):
                description, arguments[elements] = description.with_quantiser(call.quantiser, elements), call.x
                arguments |= {} if call.calibration is None else {calibration: call.calibration}
        if description != dialect.description_of(operation):
            with before(operation):
                replace(operation, [dialect.described(description, arguments, operation.result.type)])
    erase_dead(program)


def use_tosas_rule(program: Program, options: Options) -> None:
    """Only if the options ask for it, since it changes results."""
    for operation in program.operations(dialect.MATMUL, GROUPED_MATMUL.ir_name) if options.tosa_cast else ():
        description = dialect.description_of(operation)
        if quantiser := description.a.quantiser:
            changed = description.with_quantiser(dataclasses.replace(quantiser, rule=in_one_cast(quantiser.rule)))
            operation.attributes[dialect.DESCRIPTION] = dialect.tag(changed)[dialect.DESCRIPTION]


def _making(operand: Operand, elements: Value, scales: Value | None) -> QuantiseCall | None:
    """The call whose two results these are, if the matmul reads them as its rule writes them."""
    source = producer(elements)
    if source is None or scales is None or (call := read_quantise(source)) is None:
        return None
    rule = RULES[call.quantiser.rule]
    reads_alike = (operand.element, operand.scale, operand.quantiser) == (rule.element, rule.scale, None)
    return call if reads_alike and [elements.raw, viewed(scales).raw] == list(source.results) else None

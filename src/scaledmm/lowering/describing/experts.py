"""`scaledmm.experts`, the experts of a checkpoint, as a description."""

from __future__ import annotations

from typing import Any

from scaledmm.formats.dtypes import BY_NAME
from scaledmm.formats.operands import Operand, Quantiser, Scale
from scaledmm.formats.rules import RULES
from scaledmm.ir import dialect
from scaledmm.ir.program import Program, before, operands, replace
from scaledmm.ir.torch_ops import OPAQUE, dtype_of, integer, is_none, name_of, shape_of, text
from scaledmm.ir.values import Value
from scaledmm.ops.grouped_matmul import EXPERTS, OFFSETS, GroupedMatmul
from scaledmm.ops.matmul import Matmul, Role

_ARGUMENTS = (Role.A, Role.B, OFFSETS, Role.B_SCALE, Role.B_GLOBAL, Role.BIAS, "block_rows", "block_k", "rule")
_LATER_ARGUMENTS = (Role.A_CALIBRATION, Role.A_GLOBAL, "element")  # a file of IR may lack the last


def describe_experts(program: Program) -> None:
    """The op has checked its arguments while it was traced."""
    for call in program.operations(OPAQUE):
        if name_of(call) == EXPERTS:
            named = zip((*_ARGUMENTS, *_LATER_ARGUMENTS), operands(call), strict=False)
            given = {name: value for name, value in named if not is_none(value)}
            with before(call):
                replace(call, [dialect.described(_description(given), given, call.result.type)])


def _description(given: dict[Any, Value]) -> GroupedMatmul:
    types: dict[Any, Any] = {name: dtype_of(value) for name, value in given.items()}
    (m, k), (groups, n, _) = shape_of(given[Role.A]), shape_of(given[Role.B])
    assert k is not None and groups is not None
    a = Operand(types[Role.A])
    rule_name, element_name = (text(given[name]) if name in given else None for name in ("rule", "element"))
    if rule_name:
        rule = RULES[rule_name]
        quantiser = Quantiser(rule.name, a.element, rule.calibrated)
        a = Operand(rule.element, rule.scale, Role.A_GLOBAL in given, quantiser=quantiser)
    block_rows, block_k = (integer(given[name]) if name in given else None for name in ("block_rows", "block_k"))
    scale = Scale(types[Role.B_SCALE], block_rows, block_k) if Role.B_SCALE in given else None
    constant = all(dialect.weight_name(given[role]) for role in (Role.B, Role.B_SCALE) if role in given)
    b = Operand(BY_NAME[element_name] if element_name else types[Role.B], scale, Role.B_GLOBAL in given, constant)
    return GroupedMatmul(Matmul(a, b, m, n, k, types[Role.A], types.get(Role.BIAS)), groups)

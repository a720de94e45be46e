"""Elementwise operations, each as one `linalg.generic`.

Eager converts the operands to one type, computes in at least 32 bits, and rounds the result once.
"""

from __future__ import annotations

from collections.abc import Sequence

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import BOOL, F32, F64, I8, I16, I32, I64, U8, DType
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, producer
from scaledmm.ir.torch_ops import dtype_of, family, is_none, literal, name_of, shape_of, text
from scaledmm.ir.values import Value
from scaledmm.lowering.torch.arithmetic import CONSTANT_POWERS, FORMULAS, HARDWARE, SUBNORMAL_SAFE, Formula
from scaledmm.lowering.torch.casts import convert
from scaledmm.lowering.torch.pointwise import computing_type, number, pointwise, type_of

KEEPS_SUBNORMALS = "scaledmm.keeps_subnormals"  # an attribute
_WITH_ALPHA = ("add", "sub", "rsub")


def formula_of(operation: mlir.Operation) -> Formula | None:
    if len(operation.results) != 1 or (dtype := dtype_of(Value(operation.result))) is None:
        return None
    if name_of(operation) == "aten.pow.Tensor_Scalar" and dtype.encoding:
        return CONSTANT_POWERS.get(literal(operands(operation)[1]) or 0, FORMULAS["pow"])
    if family(operation) == "bitwise_not" and dtype == BOOL:
        return FORMULAS["logical_not"]
    return FORMULAS.get(" ".join([family(operation), *filter(None, map(text, operands(operation)))]))


def lower_elementwise(operation: mlir.Operation, *given: Value) -> Value:
    formula, result, arguments = formula_of(operation), Value(operation.result), arguments_of(operation, given)
    assert formula is not None
    stored = type_of(result)
    common = promoted(arguments) if formula.compares else stored
    computing = computing_type(common)
    unit = SUBNORMAL_SAFE if KEEPS_SUBNORMALS in operation.attributes and computing == F32 else HARDWARE
    numbers = {
        i: number(value, common) for i, value in enumerate(arguments) if not dtype_of(value) and not is_none(value)
    }

    is_wide = formula.wide_scalar and common in dtypes.HIGH_PRECISION and (1 in numbers or not shape_of(arguments[1]))
    # To eager's quotients, a divisor of one element is a scalar too.
    rounds_steps = formula.stepwise and 1 not in numbers and set(shape_of(arguments[1])) - {1}

    def rounded(element: Value, dtype: DType = computing) -> Value:
        return convert(convert(element, dtype, common), common, computing)

    def operand(position: int, element: Value, dtype: DType) -> Value:
        if position == formula.condition:
            return convert(element, dtype, BOOL)
        if position == 1 and is_wide:
            return convert(element, dtype, computing)
        return rounded(element, dtype)

    def body(*elements: Value) -> Value:
        remaining = iter(elements)
        typed = [(next(remaining), type_of(x)) if dtype_of(x) else numbers.get(i) for i, x in enumerate(arguments)]
        rounding = [rounded] if rounds_steps else []
        answer = formula.compute(unit, *(pair and operand(i, *pair) for i, pair in enumerate(typed)), *rounding)
        return answer if formula.compares else convert(answer, computing, stored)

    return pointwise([value for value in arguments if dtype_of(value)], shape_of(result), stored, body)


def arguments_of(operation: mlir.Operation, given: Sequence[Value]) -> list[Value]:
    """The operands, less a mode and an `alpha` of 1. The importer wraps some numbers, as float32 if they are floats."""
    found = [operands(wrap)[0] if (wrap := producer(x, "torch.prim.NumToTensor.Scalar")) else x for x in given]
    if family(operation) == "div" or (family(operation) in _WITH_ALPHA and literal(found[-1]) == 1):
        return found[:2]
    return [value for value in found if text(value) is None]


def promoted(arguments: Sequence[Value]) -> DType:
    """As `torch.result_type`: floats beat integers, and then tensors beat 0-d tensors, which beat scalars."""
    ranked: dict[tuple[int, int], set[DType]] = {}
    for value in arguments:
        dtype = type_of(value)
        standing = 1 + bool(shape_of(value)) if dtype_of(value) else 0
        kind = 2 if dtype.encoding else dtype != BOOL
        ranked.setdefault((kind, standing), set()).add(F32 if dtype == F64 and not standing else dtype)
    best = ranked[max(ranked)]
    if len(best) == 1:
        return best.pop()
    if best == {U8, I8}:
        return I16
    return next((dtype for dtype in (F64, I64, I32, I16) if dtype in best), F32)

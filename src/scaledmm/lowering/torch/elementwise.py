"""Elementwise operations that IREE would compute differently from eager, each as one `linalg.generic`.

Eager converts the operands to one type, computes in at least 32 bits, and rounds the result once.
"""

from __future__ import annotations

from collections.abc import Sequence

from scaledmm.core import dtypes
from scaledmm.core.dtypes import BOOL, E2M1, F32, F64, I8, I16, I32, I64, U8, DType
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, before, operands, replace
from scaledmm.ir.torch_ops import dtype_of, family, is_none, literal, name_of, shape_of
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value, constant, emit
from scaledmm.lowering.torch.arithmetic import CONSTANT_POWERS, FORMULAS, HARDWARE, SUBNORMAL_SAFE, Formula, Unit
from scaledmm.lowering.torch.casts import convert
from scaledmm.lowering.torch.pointwise import pointwise
from scaledmm.lowering.torch.widening import WIDER

KEEPS_SUBNORMALS = "scaledmm.keeps_subnormals"  # an attribute
_SCALARS = {"!torch.bool": BOOL, "!torch.int": I64, "!torch.float": F64}
_WITH_ALPHA = ("add", "sub", "rsub")


def formula_of(operation: mlir.Operation) -> Formula | None:
    on_floats = (
        name_of(operation) == "aten.pow.Tensor_Scalar" and dtype_of(Value(operation.result)) in dtypes.HIGH_PRECISION
    )
    exponent = literal(operands(operation)[1]) if on_floats else None
    return CONSTANT_POWERS.get(exponent or 0) or FORMULAS.get(family(operation))


def lower_elementwise(program: Program) -> None:
    for operation in program.operations():
        formula = formula_of(operation)
        if formula is None or len(operation.results) != 1:
            continue
        result, arguments = Value(operation.result), _arguments(operation)
        types = {dtype_of(result), *(_type_of(value) for value in arguments if not is_none(value))}
        if None in types or E2M1 in types:
            continue
        common = _promoted(arguments) if formula.compares else _type_of(result)
        assert common is not None
        careful = KEEPS_SUBNORMALS in operation.attributes and _computing(common) == F32
        needed = formula.always or careful or not types.isdisjoint(WIDER)
        if needed and _computing(common) in formula.computes_in:
            with before(operation):
                unit = SUBNORMAL_SAFE if careful else HARDWARE
                replace(operation, [_lowered(formula, unit, arguments, common, result)])


def _arguments(operation: mlir.Operation) -> list[Value]:
    """The operands, less an `alpha` of 1 and a `rounding_mode` of None."""
    found = operands(operation)
    if len(found) == 3 and family(operation) in _WITH_ALPHA and literal(found[2]) == 1:
        return found[:2]
    return found[:2] if family(operation) == "div" and is_none(found[-1]) else found


def _type_of(value: Value) -> DType | None:
    return dtype_of(value) or _SCALARS.get(str(value.raw.type))


def _computing(dtype: DType) -> DType:
    return dtype if dtype in (F64, I64) else F32 if dtype.encoding else I32


def _promoted(arguments: Sequence[Value]) -> DType:
    """As `torch.result_type`: floats beat integers, and then tensors beat 0-d tensors, which beat scalars."""
    ranked: dict[tuple[int, int], set[DType]] = {}
    for value in arguments:
        dtype = _type_of(value)
        assert dtype is not None
        standing = 1 + bool(shape_of(value)) if dtype_of(value) else 0
        kind = 2 if dtype.encoding else dtype != BOOL
        ranked.setdefault((kind, standing), set()).add(F32 if dtype == F64 and not standing else dtype)
    best = ranked[max(ranked)]
    if len(best) == 1:
        return best.pop()
    if best == {U8, I8}:
        return I16
    return next((dtype for dtype in (F64, I64, I32, I16) if dtype in best), F32)


def _lowered(formula: Formula, unit: Unit, arguments: Sequence[Value], common: DType, result: Value) -> Value:
    inputs = [value for value in arguments if dtype_of(value)]
    scalars = [_scalar(value, common) for value in arguments]
    computing, stored = _computing(common), dtype_of(result)
    assert stored is not None

    def operand(position: int, element: Value) -> Value:
        value, dtype = arguments[position], _type_of(arguments[position])
        assert dtype is not None
        if position == formula.condition:
            return convert(element, dtype, BOOL)
        dtype = F32 if element.type.scalar == F32.storage else dtype
        if (
            formula.wide_scalar
            and position == 1
            and common in dtypes.HIGH_PRECISION
            and not (dtype_of(value) and shape_of(value))
        ):
            return convert(element, dtype, computing)
        return convert(convert(element, dtype, common), common, computing)

    def body(*elements: Value) -> Value:
        remaining = iter(elements)
        given = [
            next(remaining) if dtype_of(value) else scalar for value, scalar in zip(arguments, scalars, strict=True)
        ]
        answer = formula.compute(unit, *(None if item is None else operand(i, item) for i, item in enumerate(given)))
        return answer if formula.compares else convert(answer, computing, stored)

    return pointwise(inputs, shape_of(result), stored, body)


def _scalar(value: Value, common: DType) -> Value | None:
    """A Torch scalar as a builtin one. Some devices have no float64, so it appears only where it must."""
    dtype, number = _SCALARS.get(str(value.raw.type)), literal(value)
    if dtype is None:
        return None
    as_float32 = dtype != BOOL and _computing(common) == F32
    type = Type((F32 if as_float32 else dtype).storage)
    if number is not None:
        return constant(number, type)
    return emit(f"torch_c.to_{dtype.storage}", [value], Type(dtype.storage)).to(type, signed=True)

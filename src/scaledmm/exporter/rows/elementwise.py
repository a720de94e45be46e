"""Elementwise ops. As in eager, 16-bit floats are computed in float32, and rounded once."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from scaledmm.exporter.rows import division, powers
from scaledmm.exporter.rows.casts import computing_type, converted, shifted_right
from scaledmm.exporter.rows.operands import Rule, known_type, operand, result_of
from scaledmm.formats.dtypes import BOOL, F32
from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands
from scaledmm.ir.torch_ops import dtype_of, family, is_none, literal, shape_of, tensor_operands, text
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value, emit
from scaledmm.kernels.tosa.arithmetic import Numbers
from scaledmm.lowering.torch.elementwise import arguments_of, promoted


def _arguments(operation: mlir.Operation) -> list[Value]:
    return arguments_of(operation, operands(operation))


def _computing(compute: Callable[..., Numbers], rounds_numbers: bool = False) -> Rule:
    """`compute` takes the operands in the computing type.

    `rounds_numbers` says that eager first rounds a Python float to the result's type.
    """

    def rule(operation: mlir.Operation) -> Value:
        shape, dtype = result_of(operation)
        wide = computing_type(dtype)
        first = wide if dtype.encoding and not rounds_numbers else dtype
        tensors = [
            None if is_none(value) else Numbers(converted(operand(value, operation, first, len(shape)), first, wide))
            for value in _arguments(operation)
        ]
        return converted(compute(*tensors).value, wide, dtype)

    return rule


def _add(x: Numbers, y: Numbers, alpha: Numbers | None = None) -> Numbers:
    if not y.value.type.is_float and tosa.is_full_of(y.value, 0) and set(y.value.type.shape) <= {1}:
        return x
    return x + (y if alpha is None else y * alpha)


def _subtract(x: Numbers, y: Numbers, alpha: Numbers | None = None) -> Numbers:
    return x - (y if alpha is None else y * alpha)


def _multiply(operation: mlir.Operation) -> Value | Sequence[Value]:
    """A back end that runs MLIR's folder would take a product with 0 for 0, even that of an infinity."""
    by_zero, by_one = (literal(_arguments(operation)[1]) == number for number in (0, 1))
    return _computing(lambda x, y: x - x if by_zero else x if by_one else x * y)(operation)


def _mode(operation: mlir.Operation) -> str | None:
    return text(operands(operation)[-1])


def _divide(operation: mlir.Operation) -> Value | Sequence[Value]:
    divisor = _arguments(operation)[1]
    rounding = "floor" if family(operation) == "floor_divide" else _mode(operation)
    if rounding:  # eager keeps the quotient in float32 only if the divisor is one number
        kept = result_of(operation)[1] if dtype_of(divisor) and set(shape_of(divisor)) - {1} else F32
        quotient = division.floored_quotient if rounding == "floor" else division.truncated_quotient
        return _computing(lambda x, y: quotient(x, y, kept))(operation)
    return _computing(lambda x, y: division.divide(x, y, operation, literal(divisor)))(operation)


def _reciprocal(operation: mlir.Operation) -> Value | Sequence[Value]:
    is_exact = division.EXACT in operation.attributes
    return _computing(lambda x: division.exactly(x.like(1), x) if is_exact else x.apply("reciprocal"))(operation)


def _clamp(x: Numbers, low: Numbers | float | None, high: Numbers | float | None = None) -> Numbers:
    x = x if low is None else x.max(low)
    return x if high is None else x.min(high)


def _gelu(operation: mlir.Operation) -> Value | Sequence[Value]:
    def compute(x: Numbers) -> Numbers:
        if _mode(operation) == "tanh":
            odd = ((x * x * 0.044715 + 1.0) * x * math.sqrt(2 / math.pi)).apply("tanh")
        else:
            odd = (x * math.sqrt(0.5)).apply("erf")
        return x * 0.5 * (odd + 1.0)

    return _computing(compute)(operation)


def _power(operation: mlir.Operation) -> Value | Sequence[Value]:
    exponent, is_float = literal(_arguments(operation)[1]), result_of(operation)[1].encoding
    if exponent in (1, 2, 3) or (not is_float and exponent in range(1, 64)):
        return _computing(lambda x, _: functools.reduce(operator.mul, [x] * int(exponent or 0)))(operation)
    if exponent in (0.5, -0.5):
        return _computing(lambda x, _: powers.sqrt(x) if exponent == 0.5 else x.apply("rsqrt"))(operation)
    return _computing(powers.power if is_float else powers.integer_power)(operation)


def negated(x: Numbers) -> Numbers:
    if not x.value.type.is_float:
        return x * -1  # a product wraps, as eager's negation does
    zero = tosa.const(0, tensor((1,), x.value.type.element))
    return Numbers(emit("tosa.negate", [x.value, zero, zero], x.value.type))


def _is_negative(x: Numbers) -> Numbers:
    """-0 is. TOSA cannot tell the sign of a NaN."""
    return (x.min(x.apply("reciprocal")) if x.value.type.is_float else x) < 0


def _with_sign(size: Numbers, like: Numbers) -> Numbers:
    return _is_negative(like).choose(negated(size), size)


def _nearest_even(x: Numbers) -> Numbers:
    """A sum with a number whose last place is 1 rounds so."""
    size = x.apply("abs")
    return _with_sign(size.if_above(2.0**23, size, size + 2.0**23 - 2.0**23), x)


def _rounding(rounded: Callable[[Numbers], Numbers]) -> Rule:
    return _computing(lambda x: rounded(x) if x.value.type.is_float else x)


def _shift_left(x: Numbers, count: Numbers) -> Numbers:
    """TOSA defines only the counts from 0 to below the width."""
    legal = _clamp(count, 0, x.value.type.bits - 1)
    return legal.eq(count).choose(x.combine("logical_left_shift", legal), 0)


def _shift_right(x: Numbers, count: Numbers) -> Numbers:
    last = x.value.type.bits - 1
    return shifted_right(x, (count < 0).choose(last, count.min(last)))


def _comparing(compare: Callable[..., Numbers]) -> Rule:
    def rule(operation: mlir.Operation) -> Value:
        for value in tensor_operands(operation):
            known_type(value)
        rank, common = len(result_of(operation)[0]), promoted(_arguments(operation))
        given = (operand(value, operation, common, rank) for value in _arguments(operation))
        return compare(*(Numbers(converted(value, common, computing_type(common))) for value in given)).value

    return rule


def _logical(name: str) -> Rule:
    """Bitwise, if the result is an integer."""

    def rule(operation: mlir.Operation) -> Value:
        shape, dtype = result_of(operation)
        given = [operand(value, operation, dtype, len(shape)) for value in _arguments(operation)]
        return emit(f"tosa.{'logical' if dtype == BOOL else 'bitwise'}_{name}", given, tosa.broadcast_type(*given))

    return rule


def _selecting(condition: int, yes: int, no: int) -> Rule:
    def rule(operation: mlir.Operation) -> Value:
        (shape, dtype), given = result_of(operation), _arguments(operation)
        mask = operand(given[condition], operation, BOOL, len(shape))
        choices = [operand(given[index], operation, dtype, len(shape)) for index in (yes, no)]
        return emit("tosa.select", [mask, *choices], tosa.broadcast_type(*choices, mask))

    return rule


def _cast(operation: mlir.Operation) -> Value:
    shape, dtype = result_of(operation)
    return operand(operands(operation)[0], operation, dtype, len(shape))


_TOSAS_OWN = ("abs", "rsqrt", "exp", "log", "sin", "cos", "tanh", "erf", "sigmoid")
_FUNCTIONS = ("sqrt", "exp2", "expm1", "log2", "log10", "log1p", "atan", "erfc")
RULES: dict[str, Rule] = {
    "add": _computing(_add),
    "sub": _computing(_subtract),
    "rsub": _computing(lambda x, y, alpha=None: _subtract(y, x, alpha)),
    "mul": _multiply,
    **dict.fromkeys(("div", "floor_divide"), _divide),
    "reciprocal": _reciprocal,
    "fmod": _computing(division.truncated_remainder, rounds_numbers=True),
    "remainder": _computing(division.floored_remainder, rounds_numbers=True),
    "pow": _power,
    **{name: _computing(operator.methodcaller("apply", name)) for name in _TOSAS_OWN},
    **{name: _computing(getattr(powers, name)) for name in _FUNCTIONS},
    "ldexp": _computing(lambda x, y: x * powers.exp2(y)),
    "neg": _computing(negated),
    "sign": _computing(lambda x: (x > 0).choose(1, (x < 0).choose(x.like(-1), 0))),
    "copysign": _computing(lambda x, y: _with_sign(x.apply("abs"), y)),
    **{name: _rounding(operator.methodcaller("apply", name)) for name in ("ceil", "floor")},
    "trunc": _rounding(lambda x: (x < 0).choose(x.apply("ceil"), x.apply("floor"))),
    "round": _rounding(_nearest_even),
    "relu": _computing(lambda x: _clamp(x, 0)),
    "relu6": _computing(lambda x: _clamp(x, 0, 6)),
    **dict.fromkeys(("clamp", "hardtanh"), _computing(_clamp)),
    **dict.fromkeys(("clamp_min", "maximum"), _computing(Numbers.max)),
    **dict.fromkeys(("clamp_max", "minimum"), _computing(Numbers.min)),
    "gelu": _gelu,
    "silu": _computing(lambda x: x * x.apply("sigmoid")),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _computing(_shift_left)),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _computing(_shift_right)),
    "signbit": _comparing(_is_negative),
    "isnan": _comparing(lambda x: ~x.eq(x)),
    "isinf": _comparing(lambda x: x.apply("abs").eq(math.inf) if x.value.type.is_float else x > x),
    "isfinite": _comparing(lambda x: x.apply("abs") < math.inf if x.value.type.is_float else x.eq(x)),
    "eq": _comparing(Numbers.eq),
    "ne": _comparing(lambda x, y: ~x.eq(y)),
    "gt": _comparing(operator.gt),
    "lt": _comparing(operator.lt),
    "ge": _comparing(operator.ge),
    "le": _comparing(lambda x, y: y >= x),
    **{
        spelling: _logical(name)
        for name in ("and", "or", "xor", "not")
        for spelling in (f"logical_{name}", f"bitwise_{name}", f"__{name}__")
    },
    "where": _selecting(0, 1, 2),
    "masked_fill": _selecting(1, 2, 0),
    **dict.fromkeys(("to", "_to_copy", "type_as", "convert_element_type", "torch.prim.NumToTensor.Scalar"), _cast),
}

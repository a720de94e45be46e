"""Quotients that are rounded to whole numbers, and their remainders."""

from __future__ import annotations

import math
from collections.abc import Callable

from scaledmm.ir import control
from scaledmm.ir.types import F32, I64, INDEX
from scaledmm.ir.values import Value, emit, select
from scaledmm.lowering.torch.transcendental import builtin, scaled, split

Rounding = Callable[[Value], Value]  # to the type in which eager holds each step of a quotient of floats


def truncated_quotient(x: Value, y: Value, rounded: Rounding = lambda step: step) -> Value:
    if x.type.is_float:
        return truncated(rounded(x / y))
    return select(y.eq(-1), 0 - x, emit("arith.divsi", [x, _harmless(y)], x.type))


def truncated_remainder(x: Value, y: Value) -> Value:
    """With the sign of `x`, as C's."""
    return _float_remainder(x, y) if x.type.is_float else emit("arith.remsi", [x, _harmless(y)], x.type)


def floored_remainder(x: Value, y: Value) -> Value:
    """With the sign of `y`, as Python's."""
    rest = truncated_remainder(x, y)
    return select(_overshoots(rest, y), rest + y, rest)


def floored_quotient(x: Value, y: Value, rounded: Rounding = lambda step: step) -> Value:
    rest = truncated_remainder(x, y)
    quotient = rounded(rounded(x - rest) / y) if x.type.is_float else truncated_quotient(x, y)
    quotient = select(_overshoots(rest, y), quotient - 1, quotient)
    if not x.type.is_float:
        return quotient
    whole = builtin("floor", quotient := rounded(quotient))
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    return select(y.eq(0.0), x / y, select(quotient.eq(0.0), builtin("copysign", quotient, x / y), whole))


def truncated(x: Value) -> Value:
    return builtin("copysign", builtin("floor", builtin("absf", x)), x)


def _overshoots(rest: Value, y: Value) -> Value:
    return rest.ne(0) & ((rest < 0) ^ (y < 0))


def _harmless(divisor: Value) -> Value:
    """The hardware traps on 0, which `checks` reports, and on the least integer over -1."""
    return select(divisor.eq(0) | divisor.eq(-1), 1, divisor)


def _float_remainder(x: Value, y: Value) -> Value:
    """Exact, by long division of the significands. No target's own is both there and exact."""
    (dividend, high), (divisor, low) = split(x), split(y)
    divisor = divisor.max(1)  # the hardware traps on 0
    step, gap = 39 if x.type == F32 else 10, (high - low).max(0)

    def shifted(done: Value, rest: Value) -> list[Value]:
        return [(rest << (gap - done.to(I64)).min(step)) % divisor]

    (rest,) = control.loop(0, gap.to(INDEX), step, shifted, [dividend % divisor])
    remainder = builtin("copysign", scaled(rest.to(x.type, signed=True), low), x)
    defined = (builtin("absf", x) < math.inf) & (builtin("absf", y) > 0.0)
    return select(defined, select(builtin("absf", x) < builtin("absf", y), x, remainder), math.nan)

"""Quotients and remainders. TOSA divides only integers, and its reciprocal may be off in the last place."""

from __future__ import annotations

import math

from scaledmm.exporter.rows.powers import is_ordinary, scaled, split
from scaledmm.formats.dtypes import F32, HIGH_PRECISION, I32, I64, DType
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, operands, results
from scaledmm.ir.torch_ops import CASTS, dtype_of, family, text
from scaledmm.kernels.tosa.arithmetic import Numbers, divide_moderate

EXACT = "scaledmm.exact"  # on an op whose last place decides a later result

_STEPS = frozenset(
    """floor ceil round trunc sign signbit fmod remainder floor_divide eq ne lt le gt ge argmax argmin sort
    logical_not logical_and logical_or""".split()  # noqa: SIM905
)
# Their own last places differ from eager's.
_INEXACT = frozenset("mm bmm addmm linear convolution exp log sin cos tanh erf sigmoid silu gelu rsqrt".split())  # noqa: SIM905
_BITS_A_STEP = 39  # what an int64 has beside a significand and a sign
_WIDEST_GAP = 276  # between the exponents of two float32


def mark_exact(program: Program) -> None:
    """Marks what leads to a rounding or a comparison."""
    for operation in reversed(program.operations()):
        users = [use.owner.operation for result in operation.results for use in result.uses]
        passes_on = operation.name.startswith("torch.") and family(operation) not in _INEXACT
        if passes_on and any(_has_steps(user) or EXACT in user.attributes for user in users):
            operation.attributes[EXACT] = mlir.UnitAttr.get()


def _has_steps(operation: mlir.Operation) -> bool:
    name = family(operation)
    if operation.name in CASTS or name in ("max", "min"):
        return dtype_of(results(operation)[-1]) not in HIGH_PRECISION
    return name in _STEPS or (name == "div" and any(map(text, operands(operation))))


def divide(x: Numbers, y: Numbers, operation: mlir.Operation, known: float | None) -> Numbers:
    """Of floats. `known` is `y`, if that is a constant. Unless the op is marked, the last place may be off."""
    is_moderate = known is not None and 2.0**-100 < abs(known) < 2.0**100
    if known and is_moderate and (EXACT not in operation.attributes or abs(math.frexp(known)[0]) == 0.5):
        return x * (1 / known)
    if EXACT in operation.attributes:
        return exactly(x, y)
    size = y.apply("abs")  # the reciprocal of an extreme one would overflow or underflow
    factor = size.if_above(2.0**64, 2.0**-32, size.if_above(2.0**-64, 1.0, 2.0**32))
    return x * factor * (y * factor).apply("reciprocal")


def exactly(x: Numbers, y: Numbers) -> Numbers:
    """x / y as IEEE 754 rounds it."""
    (dividend, high), (divisor, low) = split(x), split(y)
    size = scaled(divide_moderate(dividend, divisor), high - low)
    # With a zero, an infinity or a NaN, only the sign of an ordinary divisor matters.
    special = x * is_ordinary(y).choose((y < 0).choose(-1.0, 1.0), y).apply("reciprocal")
    return (is_ordinary(x) & is_ordinary(y)).choose(((x < 0) ^ (y < 0)).choose(size * -1.0, size), special)


def truncated_quotient(x: Numbers, y: Numbers, kept: DType) -> Numbers:
    """That of floats is first rounded to `kept`."""
    if not x.value.type.is_float:
        return x.combine("intdiv", y)
    quotient = exactly(x, y).through(kept)
    return (quotient < 0).choose(quotient.apply("ceil"), quotient.apply("floor"))


def truncated_remainder(x: Numbers, y: Numbers) -> Numbers:
    """With the sign of `x`. That of floats is exact, by long division of their significands."""
    if not x.value.type.is_float:
        return x - x.combine("intdiv", y) * y
    (dividend, high), (divisor, low) = split(x), split(y)
    rest, modulus, gap = (each.to(I32, I64) for each in (dividend * 2.0**23, divisor * 2.0**23, (high - low).max(0)))
    for _ in range(math.ceil(_WIDEST_GAP / _BITS_A_STEP)):
        step = gap.min(_BITS_A_STEP)
        rest, gap = truncated_remainder(rest.combine("logical_left_shift", step), modulus), gap - step
    size = scaled(rest.to(I32, F32), low - 23)
    found = (is_ordinary(x) & is_ordinary(y)).choose((x < 0).choose(size * -1.0, size), math.nan)
    return (x.apply("abs") < y.apply("abs")).choose(x, found)


def floored_remainder(x: Numbers, y: Numbers) -> Numbers:
    rest = truncated_remainder(x, y)
    return rest + _overshoots(rest, y).choose(y, 0)


def floored_quotient(x: Numbers, y: Numbers, kept: DType) -> Numbers:
    """Each step on floats is rounded to `kept`."""
    rest = truncated_remainder(x, y)
    excess = _overshoots(rest, y).choose(x.like(1), 0)
    if not x.value.type.is_float:
        return x.combine("intdiv", y) - excess
    quotient = (exactly(y.eq(0).choose(x, x - rest).through(kept), y).through(kept) - excess).through(kept)
    whole = quotient.apply("floor")
    return (quotient - whole).if_above(0.5, whole + 1, whole)


def _overshoots(rest: Numbers, y: Numbers) -> Numbers:
    return (rest < 0) & (y > 0) | (rest > 0) & (y < 0)

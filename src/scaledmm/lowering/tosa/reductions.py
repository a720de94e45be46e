"""Reductions along an axis. The upstream lowering starts from a finite value, and sums 16-bit floats in 16 bits."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from scaledmm.ir import tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands
from scaledmm.ir.tensors import AXES
from scaledmm.ir.types import I1, I32, Type
from scaledmm.ir.values import Value, select
from scaledmm.lowering.torch import blocks
from scaledmm.lowering.torch.reductions import ordered_keys
from scaledmm.lowering.torch.reshapes import reshaped
from scaledmm.lowering.tosa.elementwise import extreme
from scaledmm.lowering.tosa.pointwise import Rule, computing_type, decoded, encoded, on_numbers
from scaledmm.targets import Target


def _numbers(operation: mlir.Operation) -> Value:
    (value,) = operands(operation)
    type = I32 if value.type.element == I1 else computing_type(value.type)
    return tensors.elementwise([tosa.stored(value)], type, lambda x: decoded(x, value.type).to(type))


def _fold(source: Value, axis: int, first: float, type: Type, step: Callable[..., Value], *reduced: Value) -> Value:
    sizes, letters = tensors.sizes(source), AXES[: len(source.type.shape)]
    kept = letters.replace(letters[axis], "")
    start = tensors.full(sizes[:axis] + sizes[axis + 1 :], first, type)
    return tensors.generic([(source, letters), *((value, kept) for value in reduced)], (start, kept), step, letters)


def _reduced(operation: mlir.Operation, numbers: Value, first: float, step: Callable[..., Value]) -> list[Value]:
    return _finished(operation, _fold(numbers, operation.attributes["axis"].value, first, numbers.type.element, step))


def _finished(operation: mlir.Operation, folded: Value) -> list[Value]:
    axis, type = operation.attributes["axis"].value, Type.of(operation.result.type)
    element = tosa.stored_type(type).element
    stored = tensors.elementwise([folded], element, lambda x: encoded(x, type).to(element))
    sizes = tensors.sizes(stored)
    return [tosa.as_result(reshaped(stored, [*sizes[:axis], 1, *sizes[axis:]], ones=True), operation.result)]


def _total(first: int, step: Callable[[Value, Value], Value]) -> Rule:
    return lambda operation, target: _reduced(operation, _numbers(operation), first, step)


def _sum(operation: mlir.Operation, target: Target) -> list[Value]:
    """Integers do not round, so they need no blocks."""
    if not (numbers := _numbers(operation)).type.is_float:
        return _reduced(operation, numbers, 0, operator.add)
    return _finished(operation, blocks.summed(numbers, operation.attributes["axis"].value))


def neutral(operation: mlir.Operation, type: Type, largest: bool) -> float:
    """What any number beats."""
    if not type.is_float:
        return -(2 ** (type.bits - 1)) if largest else 2 ** (type.bits - 1) - 1
    return math.nan if tosa.mode(operation, "nan_mode") == "IGNORE" else -math.inf if largest else math.inf


def _extreme(largest: bool) -> Rule:
    def rule(operation: mlir.Operation, target: Target) -> list[Value]:
        numbers = _numbers(operation)
        return _reduced(operation, numbers, neutral(operation, numbers.type, largest), extreme(operation, largest))

    return rule


def _argmax(operation: mlir.Operation, target: Target) -> list[Value]:
    axis, type = operation.attributes["axis"].value, Type.of(operation.result.type).element
    keys = ordered_keys(_numbers(operation), nan_first=tosa.mode(operation, "nan_mode") == "IGNORE")
    best, last = _fold(keys, axis, neutral(operation, keys.type, True), keys.type.element, Value.max), 2**31 - 1

    def step(key: Value, wanted: Value, earlier: Value) -> Value:
        return earlier.min(select(key.eq(wanted), tensors.loop_index(axis).to(type), last))

    return [tosa.as_result(_fold(keys, axis, last, type, step, best), operation.result)]


_RULES: dict[str, Rule] = {
    "tosa.argmax": _argmax,
    "tosa.reduce_all": _total(1, Value.min),
    "tosa.reduce_any": _total(0, Value.max),
    "tosa.reduce_max": _extreme(largest=True),
    "tosa.reduce_min": _extreme(largest=False),
    "tosa.reduce_product": _total(1, operator.mul),
    "tosa.reduce_sum": _sum,
}
RULES = {name: on_numbers(rule) for name, rule in _RULES.items()}

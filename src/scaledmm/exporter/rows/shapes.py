"""Reshapes, and new tensors of a static size."""

from __future__ import annotations

import math

import numpy as np

from scaledmm.core import views
from scaledmm.exporter import constants
from scaledmm.exporter.bridge import builtin_type, to_tosa
from scaledmm.exporter.rows.operands import Declined, Rule, number, result_of, static
from scaledmm.formats.dtypes import BOOL
from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value


def _reshape(operation: mlir.Operation) -> Value:
    """torch-mlir fails on a dynamic size, and passes on a -1, which TOSA forbids. One dynamic size may be kept."""
    source = operands(operation)[0]
    old, new = (builtin_type(value, operation).shape for value in (source.raw, operation.result))
    if math.prod(filter(None, old)) != math.prod(filter(None, new)) or not old.count(None) == new.count(None) <= 1:
        raise Declined
    value = to_tosa(source, operation)
    return tosa.reshape(value, [tosa.size(value, old.index(None)) if size is None else size for size in new])


def _filled_with(position: int) -> Rule:
    def rule(operation: mlir.Operation) -> Value:
        (shape, dtype), value = result_of(operation), number(operands(operation)[position])
        return tosa.full(static(shape), bool(value) if dtype == BOOL else value, dtype)

    return rule


def _arange(operation: mlir.Operation) -> Value:
    shape, dtype = result_of(operation)
    if operation.name != "torch.aten.arange.start_step" or dtype.encoding:
        raise Declined
    start, end, step = map(number, operands(operation)[:3])
    return constants.const(np.arange(start, end, step).astype(dtype.numpy), tensor(shape, tosa.element(dtype)))


RULES: dict[str, Rule] = {
    **dict.fromkeys(views.RESHAPES, _reshape),
    "full": _filled_with(1),
    "scalar_tensor": _filled_with(0),
    "arange": _arange,
}

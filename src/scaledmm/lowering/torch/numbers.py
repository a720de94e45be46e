"""Arithmetic on sizes and other Python numbers, on the host. torch-mlir lacks some, and rounds `%` as C does."""

from __future__ import annotations

import operator
from collections.abc import Callable

from scaledmm.errors import Diagnostic
from scaledmm.formats import dtypes
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.control import require
from scaledmm.ir.program import origin
from scaledmm.ir.torch_ops import literal, name_of, shape_of
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value, emit, select
from scaledmm.lowering.torch import division
from scaledmm.lowering.torch.casts import cast
from scaledmm.lowering.torch.pointwise import number, type_of
from scaledmm.lowering.torch.transcendental import bits_of, builtin, split

_DIVISIONS = {"floordiv": division.floored_quotient, "remainder": division.floored_remainder}
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "gt", "ge", "__and__", "__or__")},
    **_DIVISIONS,
    "div": operator.truediv,
    "eq": Value.eq,
    "ne": Value.ne,
    "max": Value.max,
    "min": Value.min,
    "__not__": operator.invert,
    "ceil": lambda x: builtin("ceil", x),
    "floor": lambda x: builtin("floor", x),
    "sqrt": lambda x: builtin("sqrt", x),
    "pow": lambda x, y: builtin("powf", x, y),
    "Int": lambda x: x,
    "Float": lambda x: x,
}


def lower_arithmetic(operation: mlir.Operation, *given: Value) -> Value:
    name, values = name_of(operation).split(".")[1], [number(value)[0] for value in given]
    if name in _DIVISIONS and not literal(given[1]):
        require(values[1].ne(0), str(Diagnostic(origin(operation), "a size is divided by zero")))
    return _torch_number(_FUNCTIONS[name](*values), Value(operation.result))


def lower_item(operation: mlir.Operation, x: Value) -> Value:
    result = Value(operation.result)
    wide = dtypes.F64 if type_of(x) == dtypes.F64 else dtypes.F32 if type_of(x).encoding else dtypes.I64
    element = tensors.extract(to_builtin(cast(x, wide)), *[0] * len(shape_of(x)))
    return _torch_number(element.ne(0) if type_of(result) == dtypes.BOOL else element, result)


def _torch_number(value: Value, result: Value) -> Value:
    storage = Type(type_of(result).storage)
    if value.type.is_float and not storage.is_float:
        value = _truncated(value)
    return emit(f"torch_c.from_{storage}", [value.to(storage, signed=value.type.bits > 1)], result.raw.type)


def _truncated(x: Value) -> Value:
    """On the bits, since IREE's host code cannot convert a float64."""
    significand, exponent = split(x)
    size = significand << exponent.max(0).min(63) >> (0 - exponent).max(0).min(63)
    return select(bits_of(x) < 0, 0 - size, size)

"""Checks of sizes on each call. Export would have made them guards, but a file has none."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.ir import control
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, origin, producer
from scaledmm.ir.torch_calls import TorchCall
from scaledmm.ir.torch_ops import LIST, dtype_of, family, integer, items, name_of, shape_of, size_of, tensor_type
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.types import I1, I64
from scaledmm.ir.values import Value, as_value, emit
from scaledmm.lowering.torch import division
from scaledmm.lowering.torch.pointwise import number, type_of

CAST = "torch.tensor_static_info_cast"

# The lowerings of these rows read out of bounds if any size misfits. Those of the others check dynamic sizes.
_ALWAYS_TRUSTED = frozenset("select cat mm bmm addmm linear convolution max_pool2d".split())  # noqa: SIM905
_STATIC_TRUSTED = frozenset(
    """slice slice_scatter expand embedding gather index index_select index_put index_copy index_add
    scatter scatter_add scatter_reduce""".split()  # noqa: SIM905
)
# By the names of the classes in which PyTorch keeps expressions.
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": Value.max,
    "Min": Value.min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), division.floored_quotient),
    **dict.fromkeys(("Mod", "PythonMod"), division.floored_remainder),
    "And": operator.and_,
    "Or": operator.or_,
    "Equality": Value.eq,
    "Unequality": Value.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
}


def are_trusted(operation: mlir.Operation, call: TorchCall) -> bool:
    """Whether the lowering of a call that has a row takes it for granted that its sizes fit."""
    name, is_static = family(operation), all(None not in tensor.shape for tensor in call.tensors)
    if name == "slice" and call.results[0].shape.count(None) < call.inputs[0].shape.count(None):
        return True
    return name in _ALWAYS_TRUSTED or (name in _STATIC_TRUSTED and is_static and "Ellipsis" not in repr(call.arguments))


def check(operation: mlir.Operation) -> None:
    """For the two rows whose dynamic sizes no example would fit."""
    if family(operation) == "expand":
        _check_expansion(*operands(operation)[:2])
    elif family(operation) == "slice_scatter":
        _check_slice_assignment(*operands(operation))


def _check_expansion(x: Value, wanted: Value) -> None:
    for axis, size in zip(reversed(range(len(shape_of(x)))), reversed(items(wanted)), strict=False):
        if shape_of(x)[axis] is None and integer(size) != -1 and producer(wanted, LIST):
            require(size_of(x, axis).eq(number(size)[0]))


def _check_slice_assignment(x: Value, source: Value, *bounds: Value) -> None:
    if (axis := integer(bounds[0])) is None:
        return
    shape = list(shape_of(x))
    shape[axis] = None
    part = emit("torch.aten.slice.Tensor", [x, *bounds], tensor_type(tuple(shape), type_of(x)))
    for each in range(len(shape)):
        require(size_of(part, each).eq(size_of(source, each)))


def as_declared(value: Value, type: mlir.Type) -> Value:
    """A value with the type that the file gives it, unless that leaves its rank or its dtype open."""
    declared = TorchTensor.of(type)
    if value.raw.type == type or declared is None or declared.shape is None or declared.dtype is None:
        return value
    for axis, size in enumerate(declared.shape if dtype_of(value) else ()):
        if size is not None and shape_of(value)[axis] is None:
            require(size_of(value, axis).eq(size))
    return emit(CAST, [value], type)


def require(condition: Value) -> None:
    """Of the operation that the insertion point is before."""
    operation = mlir.InsertionPoint.current.ref_operation.operation
    cause = f"the dynamic sizes of the operands of {name_of(operation)} do not fit it"
    control.require(condition, str(Diagnostic(origin(operation), cause)))


def evaluated(expression: Any, symbols: Mapping[Any, Value]) -> Value:
    """One of PyTorch's symbolic expressions, as an i64 or a condition."""
    if expression in symbols:
        return symbols[expression]
    if expression.is_Integer:
        return as_value(int(expression), I64)
    if expression.is_Boolean and not expression.args:
        return as_value(bool(expression), I1)
    name, given = type(expression).__name__, [evaluated(argument, symbols) for argument in expression.args]
    if name == "Pow" and expression.exp.is_Integer and expression.exp > 0:
        name, given = "Mul", given[:1] * int(expression.exp)
    if name not in _FUNCTIONS:
        raise UnsupportedProgramError("this op cannot be compiled with these dynamic sizes; make them static")
    return functools.reduce(_FUNCTIONS[name], given)

"""Passing between Torch tensors and the builtin ones that TOSA takes."""

from __future__ import annotations

from scaledmm.errors import Diagnostic
from scaledmm.exporter.validation import refusal
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, origin, producer, replace
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value, emit


def builtin_type(value: mlir.Value, operation: mlir.Operation) -> Type:
    """The type that a Torch tensor has after the conversion."""
    found = TorchTensor.of(value.type)
    if found is None or found.shape is None or found.dtype is None:
        raise refusal(Diagnostic(origin(operation), f"{value.type} lacks a rank or a dtype"))
    return tensor(found.shape, Type(found.element.removeprefix("s").removeprefix("u")))


def to_tosa(value: Value, operation: mlir.Operation) -> Value:
    if (converted := producer(value, "torch_c.from_builtin_tensor")) is not None:
        return operands(converted)[0]
    return emit("torch_c.to_builtin_tensor", [value], builtin_type(value.raw, operation))


def replace_by_tosa(operation: mlir.Operation, value: Value) -> None:
    replace(operation, [emit("torch_c.from_builtin_tensor", [value], operation.result.type)])

"""Rearranging weights at compile time, so that a constant operand stays a constant."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from scaledmm.core.weights import Array, Weight
from scaledmm.ir import dialect
from scaledmm.ir.program import Program, operands, producer
from scaledmm.ir.torch_ops import integer, items
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.values import Value, emit


def derived(
    program: Program, value: Value, suffix: str, shape: tuple[int, ...], rearrange: Callable[[Array], Array]
) -> Value | None:
    """A new weight made from the Torch tensor `value`, or None if that is no weight. `suffix` names the change."""
    name, type = dialect.weight_name(value), TorchTensor.of(value.raw.type)
    if name is None or type is None or name not in program.weights:
        return None
    source, new_name = program.weights[name], f"{name}/{suffix}"
    program.weights[new_name] = Weight(source.dtype, shape, lambda: rearrange(source.load()))
    return dialect.weight(new_name, TorchTensor(shape, type.element).build())


def transposed(program: Program, value: Value) -> Value:
    """The transpose of a Torch matrix, without an operation where `value` is a weight or a transpose itself."""
    if (original := _untransposed(value)) is not None:
        return original
    type = TorchTensor.of(value.raw.type)
    assert type is not None and type.shape is not None
    shape = type.shape[::-1]
    static = tuple(size for size in shape if size is not None)
    if static == shape and (weight := derived(program, value, "t", static, np.transpose)) is not None:
        return weight
    return emit("torch.aten.t", [value], TorchTensor(shape, type.element).build())


def _untransposed(value: Value) -> Value | None:
    operation = producer(value, "torch.aten.t", "torch.aten.transpose.int", "torch.aten.permute")
    if operation is None:
        return None
    source, *axes = operands(operation)
    if operation.name == "torch.aten.t":
        return source
    if operation.name == "torch.aten.permute":
        return source if _axes(items(axes[0])) == [1, 0] else None
    return source if _axes(axes) in ([0, 1], [1, 0]) else None


def _axes(values: list[Value]) -> list[int | None]:
    return [None if axis is None else axis % 2 for axis in map(integer, values)]

"""Rearranging weights at compile time, so that a constant operand stays a constant."""

from __future__ import annotations

from collections.abc import Callable

from scaledmm.core.weights import Array, Weight
from scaledmm.ir import dialect
from scaledmm.ir.program import Program, operands, producer
from scaledmm.ir.torch_ops import integer, items, torch_int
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
    """A Torch tensor with its last two axes swapped, without an operation where it is a weight or a transpose."""
    type = TorchTensor.of(value.raw.type)
    assert type is not None and type.shape is not None
    if (original := _untransposed(value, len(type.shape))) is not None:
        return original
    shape = (*type.shape[:-2], type.shape[-1], type.shape[-2])
    static = tuple(size for size in shape if size is not None)
    if static == shape and (weight := derived(program, value, "t", static, lambda x: x.swapaxes(-2, -1))) is not None:
        return weight
    result = TorchTensor(shape, type.element).build()
    if len(shape) == 2:
        return emit("torch.aten.t", [value], result)
    return emit("torch.aten.transpose.int", [value, torch_int(len(shape) - 2), torch_int(len(shape) - 1)], result)


def _untransposed(value: Value, rank: int) -> Value | None:
    operation = producer(value, "torch.aten.t", "torch.aten.transpose.int", "torch.aten.permute")
    if operation is None:
        return None
    source, *given = operands(operation)
    if operation.name == "torch.aten.t":
        return source
    axes = [None if axis is None else axis % rank for each in given for axis in map(integer, items(each))]
    if operation.name == "torch.aten.permute":
        return source if axes == [*range(rank - 2), rank - 1, rank - 2] else None
    return source if set(axes) == {rank - 2, rank - 1} else None

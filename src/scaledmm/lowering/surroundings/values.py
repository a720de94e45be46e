"""Reading and building Torch dialect operations, for the rewrites of this package."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

from scaledmm.dtypes import DType
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, producer
from scaledmm.ir.torch_types import TorchTensor, from_builtin, to_builtin, torch_int
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value, as_value, emit

Shape = tuple[int | None, ...]
LIST = "torch.prim.ListConstruct"
AXES = "abcdefghijklmnop"


def dtype_of(value: Value) -> DType | None:
    """None unless `value` is a ranked Torch tensor of a known type."""
    type = TorchTensor.of(value.raw.type)
    return None if type is None or type.shape is None else type.dtype


def shape_of(value: Value) -> Shape:
    type = TorchTensor.of(value.raw.type)
    assert type is not None and type.shape is not None
    return type.shape


def tensor_type(shape: Shape, dtype: DType) -> mlir.Type:
    return TorchTensor(shape, dtype.mlir).build()


def results(operation: mlir.Operation) -> list[Value]:
    return [Value(result) for result in operation.results]


def name_of(operation: mlir.Operation) -> str:
    """Such as `aten.add.Tensor`, whether or not torch-mlir knows the operation."""
    name = operation.attributes["name"].value if operation.name == "torch.operator" else operation.name
    return str(name).removeprefix("torch.")


def items(value: Value) -> list[Value]:
    """The items of a list, or else the value itself."""
    built = producer(value, LIST)
    return [value] if built is None else operands(built)


def tensor_operands(operation: mlir.Operation) -> list[Value]:
    return [item for operand in operands(operation) for item in items(operand) if dtype_of(item)]


def literal(value: Value) -> int | float | None:
    """The number that a Torch scalar is known to be."""
    defined = producer(value, "torch.constant.int", "torch.constant.float", "torch.constant.bool")
    return None if defined is None else defined.attributes["value"].value


def is_none(value: Value) -> bool:
    return str(value.raw.type) == "!torch.none"


def argument_index(operation: mlir.Operation, name: str) -> int | None:
    """The position of an operand, by its name in the ATen schema."""
    view = type(operation.opview)
    if not hasattr(view, name):
        return None
    parameters = [p for p in inspect.signature(view).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    return [parameter.name for parameter in parameters[len(parameters) - len(operation.operands) :]].index(name)


def pointwise(inputs: Sequence[Value], shape: Shape, dtype: DType, body: Callable[..., Value]) -> Value:
    """The Torch tensor of `body` on each stored element of `inputs`, which broadcast to `shape`."""
    indexed = [_without_broadcast_axes(value, shape) for value in inputs]
    sizes = [_size(indexed, axis) if size is None else size for axis, size in zip(AXES, shape, strict=False)]
    output = tensors.empty(sizes, Type(dtype.storage)), AXES[: len(shape)]
    result = tensors.generic(indexed, output, lambda *elements: body(*elements[:-1]))
    return from_builtin(result, tensor_type(shape, dtype))


def _without_broadcast_axes(value: Value, shape: Shape) -> tuple[Value, str]:
    own, dtype = list(shape_of(value)), dtype_of(value)
    assert dtype is not None
    missing = len(shape) - len(own)
    axes = list(AXES[missing : len(shape)])
    for axis in reversed(range(len(own))):
        if own[axis] == 1 and shape[missing + axis] != 1:
            del own[axis], axes[axis]
            value = emit("torch.aten.squeeze.dim", [value, torch_int(axis)], tensor_type(tuple(own), dtype))
    return to_builtin(value), "".join(axes)


def _size(indexed: Sequence[tuple[Value, str]], axis: str) -> tensors.Size:
    value, axes = next(pair for pair in indexed if axis in pair[1])
    return as_value(tensors.dim(value, axes.index(axis)))


def retype(result: Value, dtype: DType, restore: Callable[[Value], Value]) -> None:
    """Makes an operation yield `dtype`. Its users get `restore` of that."""
    owner, uses = result.raw.owner.operation, [(use.owner, use.operand_number) for use in result.raw.uses]
    result.raw.set_type(tensor_type(shape_of(result), dtype))
    with mlir.InsertionPoint.after(owner), owner.location:
        restored = restore(result)
    for user, position in uses:
        user.operands[position] = restored.raw

"""Computing on the stored elements of Torch tensors, in place of a Torch operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from scaledmm.core.dtypes import DType
from scaledmm.core.scale_shapes import Shape
from scaledmm.ir import tensors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.tensors import AXES
from scaledmm.ir.torch_ops import dtype_of, shape_of, tensor_type, torch_int
from scaledmm.ir.torch_types import from_builtin, to_builtin
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value, as_value, emit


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

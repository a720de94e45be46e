"""The operations in the IR that give a tensor's elements again, in their order."""

from __future__ import annotations

from collections.abc import Iterator

from scaledmm.core import views
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, producer
from scaledmm.ir.torch_ops import family, name_of
from scaledmm.ir.values import Value

_BUILTIN = (
    *("torch_c.to_builtin_tensor", "torch_c.from_builtin_tensor", "flow.tensor.reshape", "flow.tensor.tie_shape"),
    *("tensor.cast", "tensor.collapse_shape", "tensor.expand_shape"),
)
SIZE_QUERIES = ("tensor.dim", "torch.aten.size.int", "torch.aten.sym_size.int", "torch.bind_symbolic_shape")


def is_view(operation: mlir.Operation) -> bool:
    """Of its first operand."""
    if not operation.name.startswith("torch.aten."):
        return operation.name in _BUILTIN
    return family(operation) in views.SAME_ORDER and name_of(operation) != "aten.view.dtype"


def viewed(value: Value) -> Value:
    """The first tensor that holds these elements."""
    while (operation := producer(value)) is not None and is_view(operation):
        value = operands(operation)[0]
    return value


def readers(value: Value) -> Iterator[mlir.Operation]:
    """The operations that read these elements, through any views."""
    for user in (use.owner.operation for use in value.raw.uses):
        if is_view(user):
            yield from readers(Value(user.result))
        elif user.name not in SIZE_QUERIES:
            yield user

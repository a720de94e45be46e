"""Folds what only passes values on in a file: lists, tuples, casts of types, and questions that a type answers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from scaledmm.formats.dtypes import SCALAR_TYPES
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, is_used, operands, producer, replace
from scaledmm.ir.torch_ops import LIST, dtype_of, integer, name_of, shape_of, tensor_type, torch_int, torch_list
from scaledmm.ir.values import Value, emit
from scaledmm.lowering.files import sizes
from scaledmm.lowering.torch.pointwise import type_of

_TUPLE = "torch.prim.TupleConstruct"
# IREE would take the ranges that these state for granted, and nothing checks them.
_ASSUMPTIONS = ("bind_symbolic_shape", "aten.sym_constrain_range", "aten.sym_constrain_range_for_size")

Fold = Callable[..., Sequence[Value] | None]  # takes the operation and its operands; None declines


def folded(operation: mlir.Operation) -> bool:
    fold = _FOLDS.get(name_of(operation))
    values = fold and fold(operation, *operands(operation))
    if values is None or len(values) != len(operation.results):
        return False
    replace(operation, values)
    return True


def erase_unused(program: Program) -> None:
    for operation in reversed(program.operations(_TUPLE, LIST, "torch.symbolic_int")):
        if not is_used(operation.result):
            operation.erase()


def _unpack(operation: mlir.Operation, container: Value, index: Value | None = None) -> list[Value] | None:
    if (built := producer(container, LIST, _TUPLE)) is None:
        return None
    items = operands(built)
    if index is not None:
        place = integer(index)
        items = [items[place]] if place is not None and -len(items) <= place < len(items) else []
    if len(items) != len(operation.results):
        return None
    return [sizes.as_declared(item, result.type) for item, result in zip(items, operation.results, strict=True)]


def _length(operation: mlir.Operation, container: Value) -> list[Value] | None:
    built = producer(container, LIST)
    return None if built is None else [torch_int(len(built.operands))]


def _size(x: Value, axis: int) -> Value:
    if (static := shape_of(x)[axis]) is not None:
        return torch_int(static)
    return emit("torch.aten.size.int", [x, number := torch_int(axis)], number.raw.type)


def _sizes(x: Value) -> list[Value]:
    return [_size(x, axis) for axis in range(len(shape_of(x)))]


def _size_along(x: Value, dim: Value) -> Value | None:
    axis, rank = integer(dim), len(shape_of(x))
    return _size(x, axis) if axis is not None and -rank <= axis < rank else None


def _count(x: Value) -> Value:
    return functools.reduce(lambda a, b: emit("torch.aten.mul.int", [a, b], a.raw.type), _sizes(x), torch_int(1))


def _question(answer: Callable[..., Value | None]) -> Fold:
    def fold(operation: mlir.Operation, x: Value, *others: Value) -> list[Value] | None:
        found = answer(x, *others) if dtype_of(x) else None
        return None if found is None else [found]

    return fold


def _squeeze(operation: mlir.Operation, x: Value, dim: Value) -> None:
    """The result's rank says that a dynamic size is 1."""
    axis, result = integer(dim), Value(operation.result)
    if dtype_of(x) and dtype_of(result) and axis is not None and len(shape_of(result)) < len(shape_of(x)):
        shape = tuple(size or 1 if each == axis % len(shape_of(x)) else size for each, size in enumerate(shape_of(x)))
        operation.operands[0] = sizes.as_declared(x, tensor_type(shape, type_of(x))).raw


def _tensor_literal(operation: mlir.Operation) -> list[Value] | None:
    if not isinstance(operation.result.type, mlir.RankedTensorType):
        return None
    return [emit("tosa.const", [], operation.result.type, values=operation.attributes["value"])]


_FOLDS: dict[str, Fold] = {
    **dict.fromkeys((*_ASSUMPTIONS, "aten._assert_tensor_metadata"), lambda *_: []),
    **dict.fromkeys(("prim.ListUnpack", "prim.TupleUnpack", "prim.TupleIndex", "aten.__getitem__.t"), _unpack),
    "aten.squeeze.dim": _squeeze,
    "aten.len.t": _length,
    "derefine": lambda operation, x: [x],
    "tensor_static_info_cast": lambda operation, x: [sizes.as_declared(x, operation.result.type)],
    **dict.fromkeys(("aten.size.int", "aten.sym_size.int"), _question(_size_along)),
    **dict.fromkeys(("aten.numel", "aten.sym_numel"), _question(_count)),
    "aten.size": _question(lambda x: torch_list("int", _sizes(x))),
    "aten.dim": _question(lambda x: torch_int(len(shape_of(x)))),
    "prim.dtype": _question(lambda x: torch_int(SCALAR_TYPES[type_of(x)])),
    "prim.device": lambda operation, x: [emit("torch.constant.device", [], operation.result.type, value="cpu")],
    # Tools that write TOSA leave these two in it.
    "arith.constant": _tensor_literal,
    "tensor.cast": lambda operation, x: [emit("tosa.identity", [x], operation.result.type)],
}

"""A batch of matmuls as calls on matrices. With one B the batch is just more rows; otherwise each B has its call."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from scaledmm.core.weights import Array
from scaledmm.errors import Diagnostic
from scaledmm.formats.dtypes import DType
from scaledmm.importer.tosa.constants import Constants
from scaledmm.ir import control, dialect, tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import origin, replace
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value, as_value
from scaledmm.ops.matmul import SIDES, Matmul, Role


@dataclass(frozen=True)
class Batches:
    """An argument as TOSA has it: [batch, rows, columns]."""

    value: Value | None  # of its stored type; None for a constant that the program does not hold
    dtype: DType
    constant: tuple[str, Array] | None


def replace_by_calls(
    operation: mlir.Operation, matmul: Matmul, given: Mapping[Role, Batches], constants: Constants
) -> None:
    replace(operation, [tosa.as_result(product(operation, matmul, given, constants), operation.result)])


def product(operation: mlir.Operation, matmul: Matmul, given: Mapping[Role, Batches], constants: Constants) -> Value:
    """[batch, M, N], of its stored type."""
    a, b = given[Role.A].value, given[Role.B].value
    assert a is not None and b is not None
    count, b_count = tensors.dim(a, 0), tensors.dim(b, 0)
    shape = [count, tensors.dim(a, 1), tensors.dim(b, 1)]

    def add_batch(index: Size, so_far: Value) -> list[Value]:
        matrix = _call(matmul, {role: _batch(batches, index, constants) for role, batches in given.items()})
        return [tensors.with_part(so_far, [index, 0, 0], [1, *tensors.sizes(matrix)], matrix)]

    if b.type.shape[0] == 1:
        rows = count * shape[1]
        folded = dataclasses.replace(matmul, m=rows if isinstance(rows, int) else None)
        result = tensors.reshape(_call(folded, {role: _stacked(x, constants) for role, x in given.items()}), shape)
    else:
        if isinstance(b_count, Value) or isinstance(count, Value):
            fault = Diagnostic(origin(operation), f"B of {operation.name} must have one batch, or as many as A")
            control.require(as_value(b_count).eq(count) | as_value(b_count).eq(1), str(fault))
        result = tensors.empty(shape, Type(matmul.result.storage))
        if given[Role.B].constant and isinstance(b_count, int):  # unrolled, so that each B can be repacked
            for index in range(b_count):
                (result,) = add_batch(index, result)
        else:
            (result,) = control.loop(0, count, 1, add_batch, [result])
    return result


def _call(matmul: Matmul, arguments: Mapping[Role, Value]) -> Value:
    a, b = (
        dataclasses.replace(operand, constant=all(dialect.weight_name(arguments[r]) for r in roles if r in arguments))
        for operand, (*roles, _) in zip((matmul.a, matmul.b), SIDES, strict=True)
    )
    return dialect.described(
        dataclasses.replace(matmul, a=a, b=b), arguments, tensor((matmul.m, matmul.n), matmul.result)
    )


def _stacked(batches: Batches, constants: Constants) -> Value:
    if batches.constant:
        name, array = batches.constant
        return constants.weight(name, array.reshape(math.prod(array.shape[:2]), array.shape[2]), batches.dtype)
    assert batches.value is not None
    count, rows, columns = tensors.sizes(batches.value)
    return tensors.reshape(batches.value, [count * rows, columns])


def _batch(batches: Batches, index: Size, constants: Constants) -> Value:
    if batches.value is None or batches.value.type.shape[0] == 1:
        return _stacked(batches, constants)
    if batches.constant and isinstance(index, int):
        name, array = batches.constant
        return constants.weight(f"{name}/{index}_of_{len(array)}", array[index], batches.dtype)
    count, *sizes = tensors.sizes(batches.value)
    type = tensors.shaped(sizes, batches.value.type.element)
    return tensors.part(batches.value, [as_value(index) % count, 0, 0], [1, *sizes], type)

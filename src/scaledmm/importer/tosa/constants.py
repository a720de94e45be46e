"""Turns `tosa.const` into weights, which stay out of the module and can be repacked for a kernel."""

from __future__ import annotations

import math

import numpy as np

from scaledmm.core.weights import Array, Weight
from scaledmm.formats.dtypes import DType
from scaledmm.formats.packing import packed_array
from scaledmm.ir import blobs, dialect, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.literals import LARGEST_INLINE, LiteralReader
from scaledmm.ir.program import Program, before, operands, producer, replace
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value

_RESHAPES = ("tosa.reshape", "tosa.reshape_block_scaled", "tosa.identity", tosa.RETYPE)


class Constants:
    def __init__(self, program: Program) -> None:
        self._program, self._reader = program, LiteralReader(program.module, program.weights)
        literals = program.operations("tosa.const")
        self._names = {operation.result: _name(operation, index) for index, operation in enumerate(literals)}

    def find(self, value: Value) -> tuple[str, Array] | None:
        """A name and the stored elements of a constant, even a reshaped or transposed one."""
        operation, dtype = producer(value), tosa.dtype_of(value.type)
        if operation is None or dtype is None or None in value.type.shape:
            return None
        if operation.name == "tosa.const":
            name = self._names.get(value.raw)
            return (
                (name, packed_array(self._reader.read(operation.attributes["values"], dtype), dtype)) if name else None
            )
        if operation.name not in _RESHAPES and (operation.name != "tosa.transpose" or dtype.per_byte > 1):
            return None
        found = self.find(operands(operation)[value.raw.result_number])
        if found is None:
            return None
        name, array = found
        if operation.name == "tosa.transpose":
            order = list(operation.attributes["perms"])
            return f"{name}/{_spelled(array.shape)}/t{''.join(map(str, order))}", array.transpose(order)
        return name, array.reshape([size or 0 for size in tosa.stored_type(value.type).shape])

    def weight(self, name: str, array: Array, dtype: DType) -> Value:
        """The weight of these elements, in its stored type."""
        name = f"{name}/{_spelled(array.shape)}"
        self._program.weights[name] = Weight(dtype, array.shape, lambda: np.asarray(array).view(dtype.numpy))
        return dialect.weight(name, tensor(array.shape, dtype))

    def hoist(self) -> None:
        """Makes weights of the large constants that no matmul took."""
        for operation in self._program.operations("tosa.const"):
            type = Type.of(operation.result.type)
            dtype = tosa.dtype_of(type)
            if dtype is None or not _is_large(operation) or not (found := self.find(Value(operation.result))):
                continue
            if tensor(found[1].shape, dtype) == tosa.stored_type(type) and type.scalar != "i1":
                with before(operation):
                    replace(operation, [tosa.retyped(self.weight(*found, dtype), type)])


def _name(literal: mlir.Operation, index: int) -> str:
    """Functions that share a resource share its weight."""
    key = blobs.key_in(literal)
    return f"constant_{index}" if key is None else f"{key}/{Type.of(literal.result.type).scalar}"


def _is_large(literal: mlir.Operation) -> bool:
    values = literal.attributes["values"]
    is_splat = isinstance(values, mlir.DenseElementsAttr) and values.is_splat
    return not is_splat and math.prod(literal.result.type.shape) > LARGEST_INLINE


def _spelled(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))

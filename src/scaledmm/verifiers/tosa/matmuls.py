"""Describes TOSA's batched matmuls. With one B the batch is just more rows; otherwise there is a call a batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from dataclasses import replace as changed

import numpy as np

from scaledmm import dtypes
from scaledmm.description import Matmul, Operand, Role, Scale
from scaledmm.dtypes import DType
from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.ir import control, dialect, tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import before, location, operands, origin, replace
from scaledmm.ir.tosa_seals import Sealed
from scaledmm.ir.types import Type, tensor
from scaledmm.ir.values import Value, as_value, emit, segments
from scaledmm.verifiers.tosa.constants import Constants
from scaledmm.verifiers.tosa.planes import planes
from scaledmm.weights import Array

_SIDES = ((Role.A, Role.A_SCALE), (Role.B, Role.B_SCALE))
_DYNAMIC = -(2**63)


@dataclass(frozen=True)
class _Batches:
    """An argument as TOSA has it: [batch, rows, columns]."""

    value: Value | None  # of its stored type; None for a constant that the program does not hold
    dtype: DType
    constant: tuple[str, Array] | None


def describe_sealed(operation: mlir.Operation, sealed: Sealed, constants: Constants) -> None:
    given = dict(sealed.arguments)
    for side in _SIDES:
        given |= zip(side, planes(given[side[0]]), strict=False)
    operation.location = location(changed(origin(operation), layer=sealed.layer))
    with before(operation):
        _replace(
            operation, sealed.matmul, {role: _batches(value, constants) for role, value in given.items()}, constants
        )


def describe(operation: mlir.Operation, constants: Constants) -> None:
    values, result = operands(operation), tosa.dtype_of(Type.of(operation.result.type))
    sides = [values[:2], values[2:]] if operation.name == "tosa.matmul_t_block_scaled" else map(planes, values[:2])
    (a, *a_scales), (b, *b_scales) = sides
    if result not in dtypes.WIDE:
        return  # an integer matmul is not a scaled one
    known = [x.type.shape[2] for x in (a, b)] + [tosa.BLOCK * (x.type.shape[2] or 0) for x in (*a_scales, *b_scales)]
    if (k := next(filter(None, known), None)) is None:
        reason = f"{operation.name} has a dynamic K; only the batch, M and N may vary between calls"
        raise UnsupportedProgramError(Diagnostic(origin(operation), reason))
    given: dict[Role, _Batches] = {}
    with before(operation):
        found = []
        for roles, side in zip(_SIDES, ([a, *a_scales], [b, *b_scales]), strict=True):
            given |= {role: _batches(value, constants) for role, value in zip(roles, side, strict=False)}
            element, scale = given[roles[0]].dtype, Scale(dtypes.E8M0, 1, tosa.BLOCK) if side[1:] else None
            if side[1:]:
                for axis in 0, 1:
                    tosa.require_equal(*(tensors.dim(tosa.stored(value), axis) for value in side), operation)
            elif element in dtypes.FP8:  # kernels take FP8 with a scale
                scale = Scale(dtypes.F32, None, None)
                given[roles[1]] = _Batches(None, dtypes.F32, ("one", np.ones((1, 1, 1), np.float32)))
            elif element not in dtypes.WIDE:
                raise UnsupportedProgramError(Diagnostic(origin(operation), f"{operation.name} cannot take {element}"))
            found.append(Operand(element, scale))
        assert result is not None
        _replace(operation, Matmul(*found, a.type.shape[1], b.type.shape[1], k, result), given, constants)


def _batches(value: Value, constants: Constants) -> _Batches:
    dtype = tosa.dtype_of(value.type)
    if dtype is None:
        raise UnsupportedProgramError(f"a TOSA matmul cannot take {value.type}")
    return _Batches(tosa.stored(value), dtype, constants.find(value))


def _replace(operation: mlir.Operation, matmul: Matmul, given: Mapping[Role, _Batches], constants: Constants) -> None:
    a, b = given[Role.A].value, given[Role.B].value
    assert a is not None and b is not None
    count, m, n = tensors.dim(a, 0), tensors.dim(a, 1), tensors.dim(b, 1)
    is_constant = [all(given[role].constant for role in side if role in given) for side in _SIDES]
    matmul = changed(matmul, a=changed(matmul.a, constant=is_constant[0]), b=changed(matmul.b, constant=is_constant[1]))

    def call(matmul: Matmul, matrix: Callable[[_Batches], Value]) -> Value:
        arguments = {role: matrix(batches) for role, batches in given.items()}
        return dialect.matmul(matmul, arguments, tensor((matmul.m, matmul.n), matmul.result))

    if b.type.shape[0] == 1:
        rows = count * m
        folded = changed(matmul, m=rows if isinstance(rows, int) else None)
        result = tensors.reshape(call(folded, lambda batches: _stacked(batches, constants)), [count, m, n])
    else:
        b_count = tensors.dim(b, 0)
        if isinstance(b_count, Value) or isinstance(count, Value):
            fault = Diagnostic(origin(operation), f"B of {operation.name} must have one batch, or as many as A")
            control.require(as_value(b_count).eq(count) | as_value(b_count).eq(1), str(fault))
        result = tensors.empty([count, m, n], Type(matmul.result.storage))
        if is_constant[1] and isinstance(b_count, int):  # each B is repacked on its own
            for index in range(b_count):
                one = call(matmul, lambda batches, index=index: _batch(batches, index, constants))  # type: ignore[misc]
                result = _with_batch(result, index, one)
        else:
            varying = changed(matmul, a=changed(matmul.a, constant=False))

            def step(index: Value, so_far: Value) -> list[Value]:
                return [_with_batch(so_far, index, call(varying, lambda batches: _batch(batches, index, constants)))]

            (result,) = control.loop(0, count, 1, step, [result])
    type = Type.of(operation.result.type)
    replace(operation, [tosa.retyped(tensors.cast(result, tosa.stored_type(type)), type)])


def _stacked(batches: _Batches, constants: Constants) -> Value:
    if batches.constant:
        name, array = batches.constant
        return constants.weight(name, array.reshape(math.prod(array.shape[:2]), array.shape[2]), batches.dtype)
    assert batches.value is not None
    count, rows, columns = tensors.sizes(batches.value)
    return tensors.reshape(batches.value, [count * rows, columns])


def _batch(batches: _Batches, index: tensors.Size, constants: Constants) -> Value:
    if batches.value is None or batches.value.type.shape[0] == 1:
        return _stacked(batches, constants)
    if batches.constant and isinstance(index, int):
        name, array = batches.constant
        return constants.weight(f"{name}/{index}_of_{len(array)}", array[index], batches.dtype)
    count, *sizes = tensors.sizes(batches.value)
    type = tensors.shaped(sizes, batches.value.type.element)
    return _slice("tensor.extract_slice", [batches.value], as_value(index) % count, sizes, type)


def _with_batch(batches: Value, index: tensors.Size, matrix: Value) -> Value:
    return _slice("tensor.insert_slice", [matrix, batches], as_value(index), tensors.sizes(matrix), batches.type)


def _slice(name: str, given: list[Value], index: Value, sizes: list[tensors.Size], type: Type) -> Value:
    dynamic = tensors.dynamic(sizes)
    return emit(
        name,
        [*given, index, *dynamic],
        type,
        static_offsets=mlir.DenseI64ArrayAttr.get([_DYNAMIC, 0, 0]),
        static_sizes=mlir.DenseI64ArrayAttr.get([1, *(size if isinstance(size, int) else _DYNAMIC for size in sizes)]),
        static_strides=mlir.DenseI64ArrayAttr.get([1, 1, 1]),
        operandSegmentSizes=segments(*[1] * len(given), 1, len(dynamic), 0),
    )

"""The descriptions of TOSA's matmuls."""

from __future__ import annotations

import dataclasses

import numpy as np

from scaledmm.errors import Diagnostic, UnsupportedProgramError
from scaledmm.formats import dtypes
from scaledmm.formats.operands import Operand, Quantiser
from scaledmm.formats.recipes import MX_SCALE, TENSOR_WISE
from scaledmm.formats.rules import TOSA_RULES
from scaledmm.importer.tosa.batches import Batches, replace_by_calls
from scaledmm.importer.tosa.constants import Constants
from scaledmm.importer.tosa.planes import planes
from scaledmm.ir import tensors, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import before, location, operands, origin, producer
from scaledmm.ir.tosa_checksums import Checksummed
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value
from scaledmm.ops.matmul import SIDES, Matmul, Role

E8M0_ONE = 127
_UNIT_SCALE = Batches(None, dtypes.F32, ("one", np.ones((1, 1, 1), np.float32)))


def describe_checksummed(operation: mlir.Operation, checksummed: Checksummed, constants: Constants) -> None:
    values = dict(checksummed.arguments)
    for operand, roles in zip((checksummed.matmul.a, checksummed.matmul.b), SIDES, strict=True):
        elements, *scales = planes(values[roles[0]])
        if scales and operand.scale != MX_SCALE:
            # A block-scaled type forces E8M0 scales on NVFP4. The description holds only while they are all 1.
            found = constants.find(scales.pop())
            if found is None or (found[1] != E8M0_ONE).any():
                return
        values |= zip(roles, (elements, *scales), strict=False)
    operation.location = location(dataclasses.replace(origin(operation), layer=checksummed.layer))
    with before(operation):
        given = {role: batches_of(value, operation, constants) for role, value in values.items()}
        replace_by_calls(operation, checksummed.matmul, given, constants)


def describe(operation: mlir.Operation, constants: Constants) -> None:
    values, result = operands(operation), tosa.dtype_of(Type.of(operation.result.type))
    if result is None or result not in dtypes.HIGH_PRECISION:
        return  # an integer matmul is not a scaled one
    a, b = (values[:2], values[2:]) if operation.name == "tosa.matmul_t_block_scaled" else map(planes, values[:2])
    with before(operation):
        first, of_a = _quantised(a, constants) or _operand(a, operation, constants)
        second, of_b = _operand(b, operation, constants)
        given: dict[Role, Batches] = dict([*zip(SIDES[0], of_a, strict=False), *zip(SIDES[1], of_b, strict=False)])
        matmul = Matmul(first, second, a[0].type.shape[1], b[0].type.shape[1], _k(a, b, operation), result)
        replace_by_calls(operation, matmul, given, constants)


def _k(a: list[Value], b: list[Value], operation: mlir.Operation) -> int:
    for side in a, b:
        for value, step in zip(side, (1, tosa.BLOCK), strict=False):
            if size := value.type.shape[2]:
                return size * step
    reason = f"{operation.name} has a dynamic K; only the batch, M and N may vary between calls"
    raise UnsupportedProgramError(Diagnostic(origin(operation), reason))


def _quantised(side: list[Value], constants: Constants) -> tuple[Operand, list[Batches]] | None:
    """If a cast makes both the elements and the scales, it becomes the matmul's quantiser."""
    cast = producer(side[0], "tosa.cast_to_block_scaled")
    if cast is None or [value.raw for value in side] != list(cast.results):
        return None
    (x,), element = operands(cast), tosa.dtype_of(side[0].type)
    source, is_whole = tosa.dtype_of(x.type), x.type.shape == side[0].type.shape and x.type.shape[2] is not None
    if (
        source is None
        or source not in dtypes.HIGH_PRECISION
        or element not in TOSA_RULES
        or not is_whole
        or constants.find(x)
    ):
        return None
    return Operand(element, MX_SCALE, quantiser=Quantiser(TOSA_RULES[element].name, source)), [Batches(x, source, None)]


def _operand(side: list[Value], operation: mlir.Operation, constants: Constants) -> tuple[Operand, list[Batches]]:
    """From its elements, and its scales if it has any."""
    found = [batches_of(value, operation, constants) for value in side]
    element = found[0].dtype
    if len(side) > 1:
        elements, scales = (tensors.sizes(tosa.stored(value)) for value in side)
        for size, other in zip(elements[:2], scales[:2], strict=True):
            tosa.require_equal(size, other, operation)
        return Operand(element, MX_SCALE), found
    if element in dtypes.FP8:  # kernels take FP8 only with a scale
        return Operand(element, TENSOR_WISE.scale), [*found, _UNIT_SCALE]
    if element not in dtypes.HIGH_PRECISION:
        raise _refusal(operation, side[0])
    return Operand(element), found


def batches_of(value: Value, operation: mlir.Operation, constants: Constants) -> Batches:
    dtype = tosa.dtype_of(value.type)
    if dtype is None:
        raise _refusal(operation, value)
    return Batches(tosa.stored(value), dtype, constants.find(value))


def _refusal(operation: mlir.Operation, value: Value) -> UnsupportedProgramError:
    reason = f"{operation.name} cannot take {value.type.element} elements without scales; cast them to f32 first"
    return UnsupportedProgramError(Diagnostic(origin(operation), reason))

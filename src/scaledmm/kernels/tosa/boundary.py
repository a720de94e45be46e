"""What TOSA cannot say, done around its function: unswizzling, unpacking FP6, padding K, and the types it lacks."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.formats.dtypes import DType
from scaledmm.formats.operands import Scale
from scaledmm.ir import tensors, tosa
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value, select
from scaledmm.kernels import codecs
from scaledmm.kernels.tosa import interface
from scaledmm.ops.matmul import SIDES, Matmul, Role


def enter(matmul: Matmul, arguments: Mapping[Role, Value]) -> list[Value]:
    """The arguments of the TOSA function, from those of the kernel."""
    inner, found = interface.expressible(matmul), dict(arguments)
    for operand, wanted, (elements, scales, _) in zip((matmul.a, matmul.b), (inner.a, inner.b), SIDES, strict=True):
        if operand.quantiser:
            found[elements] = tensors.with_columns(found[elements], inner.k)
            continue
        rows = tensors.dim(arguments[elements], 0)
        found[elements] = tensors.with_columns(
            _as(found[elements], operand.element, wanted.element), wanted.element.stored_size(inner.k)
        )
        if operand.scale and wanted.scale:
            plain = _plain(found[scales], operand.scale, wanted.scale, rows, matmul.k, inner.k)
            found[scales] = _as(plain, operand.scale.dtype, wanted.scale.dtype)
    return [as_parameter(found[role], type) for role, type in interface.parameters(matmul).items()]


def leave(result: Value, dtype: DType) -> Value:
    """The kernel's [M, N] result, from that of the TOSA function."""
    is_rounded, result = tosa.dtype_of(result.type) == dtype, tosa.stored(result)
    result = tensors.reshape(result, tensors.sizes(result)[1:])
    if is_rounded:
        return result
    return tensors.elementwise([result], Type(dtype.storage), lambda x: codecs.encode(x, dtype))


def _as(value: Value, dtype: DType, wanted: DType) -> Value:
    if dtype == wanted:
        return value
    return codecs.unpacked(value, dtype) if wanted == dtype.in_tosa else codecs.decoded(value, dtype)


def _plain(flat: Value, scale: Scale, wanted: Scale, rows: tensors.Size, k: int, padded_k: int) -> Value:
    """The logical matrix of scales. Blocks of padding get zeros, never what the layout holds there."""
    shape = [rows if wanted.block_rows else 1, wanted.grid(1, padded_k)[1]]
    blocks = scale.grid(1, k)[1]
    if scale == wanted and blocks == shape[1]:
        return tensors.reshape(flat, shape)

    def entry(row: Value, block: Value) -> Value:
        found = tensors.extract(flat, scale.offset(row, block.min(blocks - 1), rows, k))
        return found if blocks == shape[1] else select(block < blocks, found, 0)

    return tensors.generate(shape, flat.type.element, entry)


def as_parameter(value: Value, type: Type) -> Value:
    sizes = tensors.sizes(value)
    return tosa.retyped(tensors.reshape(value, [1] * (3 - len(sizes)) + sizes), type)

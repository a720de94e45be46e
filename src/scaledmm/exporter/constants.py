"""Weights as `tosa.const`. Those of a matmul are unpacked, unswizzled and padded on the way."""

from __future__ import annotations

import json

import numpy as np

from scaledmm.core.weights import Array, number_type
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.formats.packing import unpacked_array
from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.types import Type
from scaledmm.ir.values import Value, emit
from scaledmm.kernels.tosa import interface
from scaledmm.ops.matmul import Matmul, Role


def converted(matmul: Matmul, role: Role, stored: Array) -> Array:
    """A constant argument as the TOSA takes it, with one FP4 code an element."""
    inner = interface.expressible(matmul)
    operand, wanted = matmul.operand(role), inner.operand(role)
    if role in (Role.A, Role.B):
        return _padded(_as(unpacked_array(stored, operand.element), operand.element, wanted.element), inner.k)
    if role not in (Role.A_SCALE, Role.B_SCALE):
        return stored
    scale, plain = operand.scale, wanted.scale
    assert scale is not None and plain is not None
    logical = stored.reshape(-1)[scale_offsets(matmul, role)]
    return _padded(_as(logical, scale.dtype, plain.dtype), plain.grid(1, inner.k)[1])


def scale_offsets(matmul: Matmul, role: Role) -> Array:
    """For each row and block along K, where its scale is stored."""
    scale, rows = (matmul.a.scale, matmul.m) if role is Role.A_SCALE else (matmul.b.scale, matmul.n)
    assert scale is not None and (rows is not None or scale.block_rows is None)
    row, block = np.indices((rows or 1 if scale.block_rows or scale.block_k else 1, scale.grid(1, matmul.k)[1]))
    return np.asarray(scale.offset(row, block, rows, matmul.k), np.int32)


def _as(codes: Array, dtype: DType, wanted: DType) -> Array:
    return codes if dtype.in_tosa == wanted else codes.view(number_type(dtype)).astype(np.float32)


def _padded(matrix: Array, columns: int) -> Array:
    return np.pad(matrix, ((0, 0), (0, columns - matrix.shape[1])))


def const(codes: Array, type: Type, scales: Array | None = None) -> Value:
    return emit("tosa.const", [], type, values=literal(codes, type, scales))


def literal(codes: Array, type: Type, scales: Array | None = None) -> mlir.Attribute:
    """`scales` are the E8M0 bytes of a block-scaled type, which are 1 by default. Its literal lists them as numbers."""
    if (dtype := tosa.block_element(type)) is not None:
        factors = np.ones(codes.size // tosa.BLOCK) if scales is None else _as(scales, dtypes.E8M0, dtypes.F32).ravel()
        listed = ", ".join(f"{factor:.8e}" for factor in factors.tolist())
        element = Type(f"{str(tosa.block_scaled(dtype))[:-1]}, {{{listed}}}>")
        type = type.holding(element)
    elif tosa.dtype_of(type) == dtypes.MXINT8:  # MLIR takes it for no number, so each byte is a string
        strings = np.array([f"0x{byte:02X}" for byte in range(256)], object)[codes.view(np.uint8)]
        listed = json.dumps(strings.reshape([size or 0 for size in type.shape]).tolist(), separators=(",", ":"))
        return mlir.Attribute.parse(f"dense<{listed}> : {type}")
    elif type.scalar == "i1":
        return mlir.DenseElementsAttr.get(np.array(codes, order="C"))
    return mlir.Attribute.parse(f'dense<"0x{codes.tobytes().hex()}"> : {type}')

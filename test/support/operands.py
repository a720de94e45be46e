"""Seeded arguments of any `Matmul` description, and their exact values.

A code's value comes from ml_dtypes, by the type's name, and not from the record's own account of its bits.
"""

import ml_dtypes
import numpy as np

from scaledmm.formats.dtypes import F32
from scaledmm.formats.layouts import PLAIN
from scaledmm.ops.matmul import Role

_INTEGER_STEPS = {"int8": 1, "mxint8": 1 / 64}


def _numpy_type(dtype):
    name = dtype.name.partition("_x")[0]
    return np.dtype(getattr(ml_dtypes, name, name))


def _numbers(values, dtype):
    """Rounded to `dtype`: as stored, and as float64."""
    values = values.astype(_numpy_type(dtype))
    return values.view(dtype.numpy), values.astype(np.float64)


def _elements(rng, dtype, rows, k):
    """A row of bytes has neighbouring magnitudes, so that no large term hides a wrong one. All finite codes occur."""
    if np.dtype(dtype.numpy).itemsize > 1:
        return _numbers(2 * rng.normal(size=(rows, k)), dtype)
    if dtype.name in _INTEGER_STEPS:
        values = np.arange(256, dtype=np.uint8).view(np.int8) * _INTEGER_STEPS[dtype.name]
    else:
        count = 1 << ml_dtypes.finfo(_numpy_type(dtype)).bits
        values = np.arange(count, dtype=np.uint8).view(_numpy_type(dtype)).astype(np.float64)
    ordered = np.argsort(abs(values))[: np.isfinite(values).sum()].astype(np.uint8)
    firsts = (2 * np.arange(rows)[:, None] + 1) * len(ordered) // (2 * max(rows, 1)) - 8
    codes = ordered[(firsts + rng.integers(0, 16, (rows, k))) % len(ordered)]
    bits = np.unpackbits(codes[..., None], axis=2, count=dtype.bits, bitorder="little").reshape(rows, k * dtype.bits)
    return np.packbits(bits, axis=1, bitorder="little").view(dtype.numpy), values[codes]


def draw_arguments(matmul, m, n):
    """The kernel's arguments, the exact result, and the sum of its terms' magnitudes. B does not depend on `m`."""
    arguments, factors = {}, []
    for side, operand, rows in ("a", matmul.a, m), ("b", matmul.b, n):
        rng = np.random.default_rng([ord(side), rows])
        arguments[Role(side)], values = _elements(rng, operand.element, rows, matmul.k)
        if scale := operand.scale:
            assert scale.layout == PLAIN
            codes, scales = _numbers(2 ** rng.uniform(-3, 3, scale.grid(rows, matmul.k)), scale.dtype)
            arguments[Role(f"{side}_scale")] = codes.ravel()
            scales = scales.repeat(scale.block_rows or rows, 0).repeat(scale.block_k or matmul.k, 1)
            values = values * scales[:rows, : matmul.k]
        if operand.global_scale:
            arguments[Role(f"{side}_global")], outer = _numbers(2 ** rng.uniform(-3, 3, 1), F32)
            values = values * outer
        factors.append(values)
    bias = 0
    if matmul.bias:
        arguments[Role.BIAS], bias = _numbers(2 * rng.normal(size=n), matmul.bias)
    a, b = factors
    return [arguments[role] for role in matmul.arguments], a @ b.T + bias, abs(a) @ abs(b).T + abs(bias)

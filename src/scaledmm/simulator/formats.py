"""The number formats of GPU registers. Their values come from ml_dtypes, and owe nothing to scaledmm's own codecs."""

import functools

import ml_dtypes
import numpy as np

from scaledmm.simulator.memory import Array

FORMATS = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def bits(format: str) -> int:
    return ml_dtypes.finfo(FORMATS[format]).bits


def _code_type(format: str) -> np.dtype:
    return np.dtype(f"u{np.dtype(FORMATS[format]).itemsize}")


@functools.cache
def _values(format: str) -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(2 ** bits(format)).astype(_code_type(format)).view(FORMATS[format]).astype(np.float64)


def decode(codes: Array, format: str) -> Array:
    """The float64 value of the code in the low bits of each integer."""
    if bits(format) > 16:
        return codes.astype(_code_type(format)).view(FORMATS[format]).astype(np.float64)
    return _values(format)[codes.astype(np.uint16) & (2 ** bits(format) - 1)]


def unpack(data: Array, format: str) -> Array:
    """The float64 values that are packed along the last axis of an array, lowest bits first."""
    data = np.ascontiguousarray(data).view(_code_type(format))
    if bits(format) == 4:
        data = np.stack([data, data >> 4], -1).reshape(*data.shape[:-1], -1)
    return decode(data, format)


def encode(values: Array, format: str, saturate: bool = False) -> Array:
    """The nearest codes, with ties to even. `saturate` turns what is too large, infinities too, into the largest."""
    if saturate:
        largest = float(ml_dtypes.finfo(FORMATS[format]).max)
        values = np.clip(values, -largest, largest)
    return np.asarray(values).astype(FORMATS[format]).view(_code_type(format))

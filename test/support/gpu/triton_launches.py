"""Runs a launch of the Triton kernel in Triton's interpreter, on the parameters that the driver was given."""

import json
import os

import ml_dtypes
import numpy as np

os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl
from triton.runtime import interpreter

from scaledmm.kernels.gpu.triton.sources.matmul import matmul

_NUMPY = {
    tl.float32: np.float32,
    tl.float16: np.float16,
    tl.bfloat16: ml_dtypes.bfloat16,
    tl.float8e4nv: ml_dtypes.float8_e4m3fn,
    tl.float8e5: ml_dtypes.float8_e5m2,
}


def _convert_float(values, source, target, rounding):
    """In place of the interpreter's own, which truncates to bfloat16 and loses FP8's NaNs."""
    converted = values.view(_NUMPY[source]).astype(np.float32).astype(_NUMPY[target])
    return converted.view(f"u{converted.itemsize}")


def _widened(handle):
    return interpreter.TensorHandle(handle.data.view(_NUMPY[handle.dtype]).astype(np.float32), tl.float32)


def _multiply(a, b):
    """The interpreter keeps bfloat16 as its bits, and would multiply those."""
    product = (_widened(a).data * _widened(b).data).astype(_NUMPY[a.dtype])
    return interpreter.TensorHandle(product.view(a.data.dtype), a.dtype)


def _dot(a, b, *rest):
    return interpreter.InterpreterBuilder.create_dot(builder, _widened(a), _widened(b), *rest)


def _scale_values(scales):
    """The interpreter takes every scale for E8M0, and its NaN for an infinity. NVFP4's have been widened already."""
    return scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32) if scales.dtype == np.uint8 else scales


def _dot_scaled(a, a_scales, a_format, b, b_scales, *rest):
    a_scales, b_scales = (scales if scales.dtype == tl.uint8 else _widened(scales) for scales in (a_scales, b_scales))
    return interpreter.InterpreterBuilder.create_dot_scaled(builder, a, a_scales, a_format, b, b_scales, *rest)


builder = interpreter.interpreter_builder
interpreter._e8m0_to_f32, builder.create_dot_scaled = _scale_values, _dot_scaled
interpreter._dot_scaled_scale_to_f32 = lambda scales, _: _scale_values(scales.data)  # the same from Triton 3.9 on
interpreter._convert_float, builder.create_fmul, builder.create_dot = _convert_float, _multiply, _dot


def run(ptx, grid, values, memory):
    """The first line of the PTX says what Triton compiled it from."""
    spec = json.loads(ptx.partition("\n")[0].removeprefix("//"))
    names = [name for name in matmul.arg_names if name in spec["parameters"]]
    arguments = dict.fromkeys(matmul.arg_names) | spec["constants"]
    for name, value in zip(names, values, strict=False):
        assert value % spec["divisors"].get(name, 1) == 0, f"{name} is {value}, which breaks a promise to Triton"
        type = tl.str_to_ty(spec["parameters"][name], None)
        arguments[name] = _pointer(value, type) if type.is_ptr() else value
    _check_accesses(memory)
    with np.errstate(all="ignore"):
        matmul[grid](**arguments)


def _pointer(address, type):
    return tl.tensor(interpreter.TensorHandle(np.array([address], np.uint64), type), type)


def _check_accesses(memory):
    def checked(access, mask_at):
        def call(pointers, *rest):
            size = pointers.get_element_ty().primitive_bitwidth // 8
            memory.places(pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)], size)
            return access(builder, pointers, *rest)

        return call

    builder.create_masked_load = checked(interpreter.InterpreterBuilder.create_masked_load, 0)
    builder.create_masked_store = checked(interpreter.InterpreterBuilder.create_masked_store, 1)

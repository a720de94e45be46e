"""The caller's tensors, from torch or NumPy, as memory that IREE can use in place, and results the other way."""

from __future__ import annotations

import functools
import sys
from typing import Any

import ml_dtypes
import numpy as np

from scaledmm.dtypes import BY_NAME, E2M1, TORCH_DTYPES, DType
from scaledmm.errors import InputError
from scaledmm.runtime.safetensors import ALIGNMENT
from scaledmm.signature import TensorSpec
from scaledmm.weights import Array

# The object that owns dense, aligned memory; its address; its shape.
Memory = tuple[Any, int, tuple[int, ...]]


def is_torch(value: Any) -> bool:
    """Never imports torch: whoever has a tensor has done so."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def torch_dtype(dtype: DType) -> Any:
    """Types that torch lacks travel as their bits."""
    return getattr(sys.modules["torch"], dtype.name if dtype in TORCH_DTYPES else dtype.numpy)


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """ml_dtypes' type of this DType's name if it has one, or else the type of its bits."""
    return np.dtype(getattr(ml_dtypes, name, BY_NAME[name].numpy))


def aligned_bytes(count: int) -> Array:
    block = np.empty(count + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + count]


def memory(value: Any, spec: TensorSpec) -> Memory:
    """Checks the dtype. Copies only what is strided, unaligned, or on another device."""
    if is_torch(value):
        tensor = dense_tensor(value, spec).cpu()
        return tensor, tensor.data_ptr(), tuple(tensor.shape)
    if not isinstance(value, np.ndarray | np.generic) or isinstance(value, np.ma.MaskedArray):
        raise InputError(
            f"input {spec.name!r} is a {type(value).__name__}; pass a torch tensor or a NumPy array: {spec}"
        )
    array = np.asarray(value)
    if array.dtype != numpy_dtype(spec.dtype.name):
        array = _converted(array, spec)
    address = array.ctypes.data
    if address % ALIGNMENT or not array.flags.c_contiguous:
        copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy, copy.ctypes.data, array.shape
    return array, address, array.shape


def dense_tensor(tensor: Any, spec: TensorSpec) -> Any:
    """The values of a torch tensor, contiguous and aligned, on the device where they are."""
    torch = sys.modules["torch"]
    if tensor.dtype is not torch_dtype(spec.dtype):
        raise _wrong_dtype(str(tensor.dtype).removeprefix("torch."), spec)
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wrapper or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        raise InputError(f"input {spec.name!r} is not a plain dense tensor with data; convert it to one")
    tensor = tensor.detach().resolve_neg()
    if spec.dtype.narrow:
        tensor = tensor.view(torch.uint8)  # torch cannot copy every narrow type
    try:
        usable = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0
    except RuntimeError:
        raise InputError(f"input {spec.name!r} has no memory of its own, as under torch.vmap or torch.func") from None
    return tensor if usable else tensor.clone(memory_format=torch.contiguous_format)


def _converted(array: Array, spec: TensorSpec) -> Array:
    """Another spelling of the right type: its bits, the other byte order, or FP4 with a value to a byte."""
    native = array.dtype.newbyteorder("=")
    if native == spec.dtype.numpy:
        return array.astype(native, copy=False)
    if spec.dtype is E2M1 and array.dtype == ml_dtypes.float4_e2m1fn and array.ndim and array.shape[-1] % 2 == 0:
        codes = array.view(np.uint8) & 15
        return codes[..., 0::2] | codes[..., 1::2] << 4
    raise _wrong_dtype(array.dtype.name, spec)


def _wrong_dtype(given: str, spec: TensorSpec) -> InputError:
    return InputError(f"input {spec.name!r} is {given}, but the model takes {spec.dtype.name}; convert it first")


def as_numpy(data: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
    return data.view(numpy_dtype(dtype.name)).reshape(shape)


def as_torch(data: Array, dtype: Any, shape: tuple[int, ...]) -> Any:
    """`dtype` is torch's."""
    torch = sys.modules["torch"]
    if not len(data):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)

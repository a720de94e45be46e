"""The caller's tensors, from torch or NumPy, as memory that IREE can use in place, and results the other way."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import iree.runtime as iree
import ml_dtypes
import numpy as np

from scaledmm.core.signature import TensorSpec
from scaledmm.core.weights import Array
from scaledmm.errors import InputError
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import E2M1, TORCH_DTYPES
from scaledmm.formats.packing import packed_array
from scaledmm.runtime.artifact.safetensors import ALIGNMENT

MAX_ELEMENTS = 2**31 - 1  # some of IREE's back ends index with 32 bits


class TensorTypes:
    """One tensor of a signature, with its type as each library names it. Nothing here imports torch."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec
        self.dtype = spec.dtype
        self.numpy_dtype = np.dtype(getattr(ml_dtypes, spec.dtype.name, spec.dtype.numpy))
        # IREE lets an opaque element stand for any type of its width.
        self.element = int(getattr(iree.HalElementType, f"OPAQUE_{8 * self.numpy_dtype.itemsize}"))

    @functools.cached_property
    def torch_dtype(self) -> Any:
        """Types that torch lacks travel as their bits."""
        return getattr(sys.modules["torch"], self.dtype.name if self.dtype in TORCH_DTYPES else self.dtype.numpy)

    def byte_count(self, shape: Sequence[int]) -> int:
        return math.prod(shape) * self.numpy_dtype.itemsize

    def check_size(self, shape: Sequence[int]) -> None:
        if (count := math.prod(shape) * self.dtype.per_byte) > MAX_ELEMENTS:
            limit = f"the limit is {MAX_ELEMENTS:,}, so split the call"
            raise InputError(f"{self.spec.name} would have {count:,} elements; {limit}")

    def as_numpy(self, data: Array, shape: Sequence[int]) -> Array:
        return data.view(self.numpy_dtype).reshape(shape)

    def as_torch(self, data: Array, shape: Sequence[int]) -> Any:
        """A tensor that shares the flat bytes `data`."""
        torch = sys.modules["torch"]
        if not len(data):
            return torch.empty(shape, dtype=self.torch_dtype, device="cpu")
        return torch.frombuffer(data, dtype=self.torch_dtype).view(shape)


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def address(array: Array) -> int:
    return array.ctypes.data


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> Array:
    block = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -address(block) % ALIGNMENT)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def dense_array(value: Any, types: TensorTypes) -> Array:
    """The values of a NumPy array, contiguous and aligned."""
    if not isinstance(value, np.ndarray | np.generic) or (hasattr(value, "mask") and np.ma.is_masked(value)):
        wanted = f"a torch tensor or a NumPy array, {types.spec}"
        raise InputError(f"input {types.spec.name!r} is a {type(value).__name__}; pass {wanted}")
    array = np.asarray(value)
    types.check_size(array.shape)
    if array.dtype != types.numpy_dtype:
        array = _converted(array, types.spec)
    return array if array.flags.c_contiguous and not address(array) % ALIGNMENT else aligned_copy(array)


def dense_tensor(tensor: Any, types: TensorTypes) -> Any:
    """The values of a torch tensor, contiguous and aligned, on the device where they are."""
    torch = sys.modules["torch"]
    if tensor.dtype is not types.torch_dtype:
        raise InputError(wrong_dtype(dtypes.name_of(tensor.dtype), types.spec))
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wrapper or tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or not _has_memory(tensor):
        raise InputError(f"input {types.spec.name!r} is not a dense tensor with data of its own; convert it to one")
    types.check_size(tensor.shape)
    tensor = tensor.detach().resolve_neg()
    if types.dtype.low_precision:
        tensor = tensor.view(torch.uint8)  # torch cannot copy every low-precision type
    usable = tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT
    return tensor if usable else tensor.clone(memory_format=torch.contiguous_format)


def _has_memory(tensor: Any) -> bool:
    """False under torch.vmap, and for a tensor whose storage was freed."""
    try:
        return bool(tensor.data_ptr()) or not tensor.numel()
    except RuntimeError:
        return False


def _converted(array: Array, spec: TensorSpec) -> Array:
    """Another spelling of the right type: its bits, the other byte order, or FP4 with a value to a byte."""
    if array.dtype.kind in "biuf" and array.dtype.newbyteorder("=") == spec.dtype.numpy:
        return array.astype(spec.dtype.numpy, copy=False)
    if spec.dtype is E2M1 and array.dtype == ml_dtypes.float4_e2m1fn and array.ndim and array.shape[-1] % 2 == 0:
        return packed_array(array.view(np.uint8), E2M1)
    raise InputError(wrong_dtype(array.dtype.name, spec))


def wrong_dtype(given: str, spec: TensorSpec) -> str:
    in_numpy = f" (in NumPy, to ml_dtypes.{spec.dtype.name})" if hasattr(ml_dtypes, spec.dtype.name) else ""
    return f"input {spec.name!r} is {given}, but the model takes {spec.dtype.name}; convert it first{in_numpy}"

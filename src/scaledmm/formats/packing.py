"""Between a packed type's bytes and its codes, which take a byte each.

Only shifts and `|` are used, so that bytes may be NumPy's, or scalars or vectors in the IR.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from scaledmm.formats.dtypes import DType

_Byte = TypeVar("_Byte")


def pack(codes: Sequence[_Byte], dtype: DType) -> list[_Byte]:
    """The bytes of whole groups of codes, whose high bits are zero."""
    return recut(codes, dtype.bits, 8)


def unpack(stored: Sequence[_Byte], dtype: DType) -> list[_Byte]:
    """The inverse of `pack`, except that a code's high bits are not cleared."""
    return recut(stored, 8, dtype.bits)


def packed_array(codes: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Along the last axis."""
    if dtype.group == 1:
        return codes
    return _interleaved(pack([codes[..., i :: dtype.group] & (1 << dtype.bits) - 1 for i in range(dtype.group)], dtype))


def unpacked_array(stored: NDArray[Any], dtype: DType) -> NDArray[Any]:
    if dtype.group == 1:
        return stored
    size = dtype.stored_size(dtype.group)
    return _interleaved(unpack([stored[..., i::size] for i in range(size)], dtype)) & (1 << dtype.bits) - 1


def _interleaved(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return np.stack(parts, -1).reshape(*parts[0].shape[:-1], parts[0].shape[-1] * len(parts))


def recut(fields: Sequence[Any], old: int, new: int) -> list[Any]:
    """One string of bits, from fields of one width into fields of another."""

    def field(start: int) -> Any:
        shifts = ((fields[i], i * old - start) for i in range(start // old, (start + new - 1) // old + 1))
        return functools.reduce(operator.or_, (x << by if by > 0 else x >> -by if by else x for x, by in shifts))

    return [field(start) for start in range(0, len(fields) * old, new)]

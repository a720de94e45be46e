"""Weights, which stay outside the IR and are read only when they are written out."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from scaledmm.formats.dtypes import DType

Array = NDArray[Any]


@dataclass(frozen=True)
class Weight:
    """A constant tensor. `load` returns an array of this shape and of `dtype.numpy`, with any strides.

    Loading late keeps one weight in memory at a time, however large the model.
    """

    dtype: DType
    shape: tuple[int, ...]  # as stored: an FP4 pair is one element
    load: Callable[[], Array]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype.numpy).itemsize


def number_type(dtype: DType) -> np.dtype[Any]:
    """The NumPy type that reads the bits of `dtype.numpy` as a number; for FP4, those of one value."""
    held_as_bits = dtype.encoding is not None and dtype.name != dtype.numpy
    return np.dtype(getattr(ml_dtypes, dtype.name.partition("_x")[0]) if held_as_bits else dtype.numpy)

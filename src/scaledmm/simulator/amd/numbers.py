"""Arithmetic that NumPy lacks, on arrays of the instructions' own types."""

from collections.abc import Callable
from typing import Any

import numpy as np

from scaledmm.simulator.amd.waves import unsigned
from scaledmm.simulator.memory import Array, Functions

COMPARISONS: Functions = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
}
COMPARISONS |= {f"n{name}": lambda a, b, holds=holds: ~holds(a, b) for name, holds in COMPARISONS.items()}
COMPARISONS |= {"ne": COMPARISONS["neq"], "u": COMPARISONS["no"]}


def width(values: Array) -> int:
    return 8 * values.itemsize


def wide(values: Array) -> Array:
    return values.astype(np.int64 if values.dtype.kind in "iub" else np.float64)


def shift_left(values: Array, count: Array) -> Array:
    return values << (count & width(values) - 1).astype(values.dtype)


def shift_right(values: Array, count: Array) -> Array:
    return values >> (count & width(values) - 1).astype(values.dtype)


def bit_field(values: Array, first: Array, count: Array) -> Array:
    """Sign-extended if `values` is signed."""
    first, count = (wide(x) for x in (first, count))
    spare = (width(values) - np.minimum(count, width(values))).astype(values.dtype)
    return np.where(count > 0, values >> first.astype(values.dtype) << spare >> spare, 0)


def high_product(a: Array, b: Array) -> Array:
    double = f"{a.dtype.kind}8"
    return a.astype(double) * b.astype(double) >> 32


def reversed_bits(values: Array) -> Array:
    bits = np.unpackbits(np.ascontiguousarray(values)[..., None].view(np.uint8), axis=-1, bitorder="little")
    return np.packbits(bits[..., ::-1], axis=-1, bitorder="little").view(values.dtype)[..., 0]


def trailing_zeros(values: Array) -> Array:
    """-1 if no bit is set."""
    return np.where(values == 0, -1, np.bitwise_count(~values & values - 1).astype(np.int32))


def leading_zeros(values: Array) -> Array:
    return trailing_zeros(reversed_bits(values))


def pack(low: Array, high: Array) -> Array:
    """Two values in a number that is twice as wide."""
    double = f"u{2 * low.itemsize}"
    return unsigned(low).astype(double) | unsigned(high).astype(double) << width(low)


def saturated(values: Array, dtype: Any) -> Array:
    """Truncated to an integer type. NaN gives 0."""
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(np.trunc(values.astype(np.float64))), limits.min, limits.max).astype(dtype)


def flushed(values: Array, smallest: float = 2.0 ** (-126)) -> Array:
    return np.where(np.abs(values) < smallest, values * 0, values)


def maximum(a: Array, b: Array, pick: Callable[..., Any] = np.fmax) -> Array:
    """+0 counts as more than -0."""
    return np.where(a == b, (unsigned(a) & unsigned(b)).view(a.dtype), pick(a, b))


def minimum(a: Array, b: Array, pick: Callable[..., Any] = np.fmin) -> Array:
    return np.where(a == b, (unsigned(a) | unsigned(b)).view(a.dtype), pick(a, b))


def _sum_error(a: Array, b: Array, total: Array) -> Array:
    part = total - a
    return a - (total - part) + (b - part)


def _product_error(a: Array, b: Array, product: Array) -> Array:
    """Dekker's, from halves whose products are exact."""
    a_high, b_high = ((unsigned(x) + (1 << 26) >> 27 << 27).view(np.float64) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """In float64, such that rounding it to the operands' type is the only rounding that shows."""
    product, addend = wide(a) * wide(b), wide(c)
    total = product + addend
    error = _sum_error(product, addend, total)
    if a.dtype == np.float64:
        error = error + _product_error(a, b, product)
        return np.where(np.isfinite(error) & (error != 0), total + error, total)
    inexact_and_even = (np.abs(error) > 0) & (unsigned(total) & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(total, error * np.inf), total) if inexact_and_even.any() else total


def float_class(values: Array) -> Array:
    """The number of the bit that `v_cmp_class` tests: the two NaNs, and then from -infinity up to +infinity."""
    limits = np.finfo(values.dtype)
    size = np.select([np.isinf(values), np.abs(values) >= limits.smallest_normal, values != 0], [3, 2, 1], 0)
    quiet = wide(unsigned(values) >> limits.nmant - 1 & 1)
    return np.where(np.isnan(values), quiet, np.where(np.signbit(values), 5 - size, 6 + size))

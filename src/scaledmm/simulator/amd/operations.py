"""The vector instructions in which each lane computes a function of its own operands, by name without `v_`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from scaledmm.simulator.amd import numbers
from scaledmm.simulator.amd.numbers import bit_field, flushed, maximum, minimum, shift_left, shift_right, wide
from scaledmm.simulator.memory import Array


@dataclass(frozen=True)
class Operation:
    result: str
    sources: tuple[str, ...]  # their types; the last stands for any more
    function: Callable  # its result is then cast to the result's type
    accumulates: bool = False  # whether the destination is also the last source


OPERATIONS: dict[str, Operation] = {}


def define(name: str, result: str, sources: str, function: Callable[..., Any], accumulates: bool = False) -> None:
    OPERATIONS[name] = Operation(result, tuple(sources.split()), function, accumulates)


def _family(types: str, **functions: Callable[..., Any]) -> None:
    """Instructions whose operands and result all have the type that ends their name."""
    for type in types.split():
        for name, function in functions.items():
            define(f"{name}_{type}", type, type, function, accumulates=name in ("mac", "fmac"))


def _same(a: Array) -> Array:
    return a


def _permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """Selectors 0 to 7 are bytes, 8 to 11 the signs of the odd bytes, 12 is 0x00, and any higher one 0xFF."""
    both, result = numbers.pack(low, high), np.zeros((), np.uint64)
    for shift in (0, 8, 16, 24):
        selector = (selectors >> shift & 255).astype(np.uint64)
        byte = np.where(selector < 8, both >> 8 * (selector & 7) & 255, (both >> 16 * (selector & 3) + 15 & 1) * 255)
        result = result | np.where(selector < 12, byte, (selector > 12) * np.uint64(255)) << shift
    return result


def _median(a: Array, b: Array, c: Array) -> Array:
    middle = maximum(minimum(a, b), minimum(maximum(a, b), c))
    return np.where((a != a) | (b != b) | (c != c), minimum(minimum(a, b), c), middle)


def _transcendental(function: Callable[..., Any]) -> Callable[[Array], Array]:
    """Correctly rounded, where the hardware may be one unit off. In float32 it flushes subnormals, as that does."""

    def compute(a: Array) -> Array:
        return flushed(function(flushed(wide(a)))) if a.itemsize == 4 else function(wide(a))

    return compute


def _unfused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    return flushed(flushed(flushed(a) * flushed(b)) + flushed(c))


def _low_24(a: Array) -> Array:
    return wide(a << 8 >> 8)


_INTEGERS, _FLOATS, _BITS = "u16 i16 u32 i32 u64", "f16 f32 f64", "b16 b32 b64"
_nan_maximum, _nan_minimum = functools.partial(maximum, pick=np.maximum), functools.partial(minimum, pick=np.minimum)

_family(
    _BITS,
    **dict.fromkeys(("mov", "accvgpr_read", "accvgpr_write", "accvgpr_mov"), _same),
    **{"not": np.invert, "and": np.bitwise_and, "or": np.bitwise_or},
    xor=np.bitwise_xor,
    xnor=lambda a, b: ~(a ^ b),
    or3=lambda a, b, c: a | b | c,
    xor3=lambda a, b, c: a ^ b ^ c,
    and_or=lambda a, b, c: a & b | c,
    lshlrev=lambda count, a: shift_left(a, count),
    lshrrev=lambda count, a: shift_right(a, count),
    lshl_or=lambda a, count, c: shift_left(a, count) | c,
)
_family("i16 i32 i64", ashrrev=lambda count, a: shift_right(a, count))
_family(
    "b32",
    bfi=lambda mask, a, b: mask & a | ~mask & b,
    bfm=lambda count, first: shift_left(shift_left(np.ones_like(count), count) - 1, first),
    bfrev=numbers.reversed_bits,
    clz=numbers.leading_zeros,
    ctz=numbers.trailing_zeros,
    bcnt_u32=lambda a, b: np.bitwise_count(a) + b,
    alignbit=lambda high, low, count: numbers.pack(low, high) >> (count & 31),
    alignbyte=lambda high, low, count: numbers.pack(low, high) >> 8 * (count & 3),
    perm=_permute_bytes,
)
_family("i32", cls=lambda a: numbers.leading_zeros((a ^ a >> 31).view(np.uint32)))
_family(
    f"{_INTEGERS} {_FLOATS}",
    add=np.add,
    sub=np.subtract,
    subrev=lambda a, b: b - a,
    max=maximum,
    min=minimum,
    max3=lambda a, b, c: maximum(maximum(a, b), c),
    min3=lambda a, b, c: minimum(minimum(a, b), c),
    maxmin=lambda a, b, c: minimum(maximum(a, b), c),
    minmax=lambda a, b, c: maximum(minimum(a, b), c),
    med3=_median,
)
_family(
    _INTEGERS,
    **dict.fromkeys(("mad", "mad_legacy"), lambda a, b, c: a * b + c),
    mul_lo=np.multiply,
    add3=lambda a, b, c: a + b + c,
    xad=lambda a, b, c: (a ^ b) + c,
    lshl_add=lambda a, count, c: shift_left(a, count) + c,
    add_lshl=lambda a, b, count: shift_left(a + b, count),
)
_family("u32 i32", mul_hi=numbers.high_product, bfe=lambda a, first, count: bit_field(a, first & 31, count & 31))
_family("u32", sad=lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c)
for sign in "ui":
    word, half = f"{sign}32", f"{sign}16"
    define(f"mul_{word}_{sign}24", word, word, lambda a, b: _low_24(a) * _low_24(b))
    define(f"mul_hi_{word}_{sign}24", word, word, lambda a, b: _low_24(a) * _low_24(b) >> 32)
    define(f"mad_{word}_{sign}24", word, word, lambda a, b, c: _low_24(a) * _low_24(b) + c)
    define(f"mad_{word}_{half}", word, f"{half} {half} {word}", lambda a, b, c: wide(a) * b + c)

_family(
    _FLOATS,
    **dict.fromkeys(("fma", "fmac", "fmaak", "fmamk"), numbers.fused_multiply_add),
    **dict.fromkeys(("rcp", "rcp_iflag"), _transcendental(np.reciprocal)),
    mul=np.multiply,
    maximum=_nan_maximum,
    minimum=_nan_minimum,
    maximum3=lambda a, b, c: _nan_maximum(_nan_maximum(a, b), c),
    minimum3=lambda a, b, c: _nan_minimum(_nan_minimum(a, b), c),
    maximumminimum=lambda a, b, c: _nan_minimum(_nan_maximum(a, b), c),
    minimummaximum=lambda a, b, c: _nan_maximum(_nan_minimum(a, b), c),
    rndne=np.rint,
    trunc=np.trunc,
    floor=np.floor,
    ceil=np.ceil,
    fract=lambda a: np.minimum(a - np.floor(a), 1 - np.finfo(a.dtype).epsneg),
    frexp_mant=lambda a: np.frexp(a)[0],
    sqrt=_transcendental(np.sqrt),
    rsq=_transcendental(lambda a: 1 / np.sqrt(a)),
    exp=_transcendental(np.exp2),
    log=_transcendental(np.log2),
    sin=_transcendental(lambda turns: np.sin(2 * np.pi * np.fmod(turns, 1))),
    cos=_transcendental(lambda turns: np.cos(2 * np.pi * np.fmod(turns, 1))),
    # Compilers use these only in the sequence that divides with correct rounding. Its last step stands for it all.
    div_fmas=lambda a, b, c: a,
    div_fixup=lambda estimate, divisor, dividend: dividend / divisor,
)
_family("f32", **dict.fromkeys(("mad", "mac", "madak", "madmk"), _unfused_multiply_add))
for type, exponent in (("f16", "i16"), ("f32", "i32"), ("f64", "i32")):
    define(f"ldexp_{type}", type, f"{type} {exponent}", np.ldexp)
    define(f"frexp_exp_{exponent}_{type}", exponent, type, lambda a: np.where(np.isfinite(a), np.frexp(a)[1], 0))

"""Floating-point arithmetic and conversions. Each result is worked out in a wider type, and then rounded.

Approximate instructions give the rounded true value, which is within the error that NVIDIA allows them.
"""

import operator

import numpy as np

from scaledmm.simulator import formats
from scaledmm.simulator.memory import Array, Functions
from scaledmm.simulator.ptx.integers import COMBINE, set_predicates
from scaledmm.simulator.ptx.rules import FLOAT, flag, one_of, rule
from scaledmm.simulator.ptx.threads import Threads, dtype_of

_ROUNDING = r"(?:\.(?P<rounding>r[nzmp]))?"
_SMALLEST_NORMAL = {"f32": 2.0**-126, "f16": 2.0**-14, "bf16": 2.0**-126, "f64": 2.0**-1022}
_NARROW = "e4m3x2|e5m2x2|e2m1x2|ue8m0x2"


def _format(type: str) -> str:
    return type.removesuffix("x2").removeprefix("u")


def read(threads: Threads, operand: str, type: str, ftz: object = None) -> Array:
    """[thread, value]: one value, or the two of a type such as f16x2, the lower first."""
    format, count = _format(type), 2 if type.endswith("x2") else 1
    values = formats.unpack(threads.read(operand, f"b{formats.bits(format) * count}")[:, None], format)
    return _flushed(values, format) if ftz else values


def _flushed(values: Array, format: str) -> Array:
    return np.where(abs(values) < _SMALLEST_NORMAL[format], values * 0, values)


def write(
    threads: Threads,
    register: str,
    values: Array,
    type: str,
    rounding: str | None = None,
    ftz: object = None,
    satfinite: bool = False,
) -> None:
    format = _format(type)
    codes = formats.encode(values if format == "f64" else values.astype("f8"), format, satfinite)
    if rounding in ("rz", "rm", "rp"):
        codes = _directed(codes, values, format, rounding, satfinite)
    if ftz:
        codes = formats.encode(_flushed(formats.decode(codes, format), format), format)
    if format not in ("f64", "e8m0"):  # a GPU makes one NaN only, with every bit but the sign set
        codes = np.where(np.isnan(values), codes.dtype.type(2 ** (formats.bits(format) - 1) - 1), codes)
    if format == "e2m1":
        codes = codes[:, :1] | codes[:, 1:] << 4
    threads.write(register, np.ascontiguousarray(codes).view(f"u{codes[0].nbytes}")[:, 0])


def _directed(nearest: Array, values: Array, format: str, rounding: str, satfinite: bool) -> Array:
    """Codes count up with magnitude, so the other neighbour is one code away."""
    found = abs(formats.decode(nearest, format))
    outward = {"rz": np.zeros_like(values, bool), "rm": values < 0, "rp": values > 0}[rounding]
    up = outward & (found < abs(values))
    if satfinite:
        up &= np.isfinite(formats.decode(nearest + 1, format))
    return nearest + up - (~outward & (found > abs(values)))


def _extreme(sign: int, a: Array, *others: Array, keep_nan: str | None) -> Array:
    """The larger of two zeros is the positive one."""
    for b in others:
        better = (sign * b > sign * a) | ((a == b) & ~np.signbit(sign * b))
        a = np.where(better | np.isnan(b if keep_nan else a), b, a)
    return a


_ARITHMETIC: Functions = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a.astype(np.longdouble) * b + c,
    "neg": operator.neg,
    "abs": np.abs,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


@rule(rf"{one_of('name', _ARITHMETIC)}(?:\.approx|\.full)?{_ROUNDING}{flag('ftz')}{flag('sat')}{flag('relu')}\.{FLOAT}")
def _arithmetic(
    threads: Threads,
    result: str,
    *sources: str,
    name: str,
    rounding: str | None,
    ftz: str | None,
    sat: str | None,
    relu: str | None,
    type: str,
) -> None:
    values = _ARITHMETIC[name](*(read(threads, source, type, ftz) for source in sources))
    write(threads, result, _clamped(values, sat, relu), type, rounding, ftz)


@rule(rf"(?P<name>add|sub|fma){_ROUNDING}\.f32\.(?P<type>f16|bf16)")
def _mixed_precision(threads: Threads, result: str, *sources: str, name: str, rounding: str | None, type: str) -> None:
    """The last operand is a float32, and the others are narrow."""
    values = [*(read(threads, source, type) for source in sources[:-1]), read(threads, sources[-1], "f32")]
    write(threads, result, _ARITHMETIC[name](*values), "f32", rounding)


def _clamped(values: Array, sat: str | None, relu: str | None) -> Array:
    return np.nan_to_num(values).clip(0, 1) if sat else np.maximum(values, 0) if relu else values


@rule(rf"(?P<name>min|max){flag('ftz')}{flag('NaN')}\.{FLOAT}")
def _minimum_or_maximum(
    threads: Threads, result: str, *sources: str, name: str, ftz: str | None, NaN: str | None, type: str
) -> None:
    values = (read(threads, source, type, ftz) for source in sources)
    write(threads, result, _extreme(1 if name == "max" else -1, *values, keep_nan=NaN), type)


@rule(r"copysign\.(?P<type>f32|f64)")
def _copy_sign(threads: Threads, result: str, sign: str, value: str, *, type: str) -> None:
    sign, value = threads.read(sign, type), threads.read(value, type)
    magnitude = np.iinfo(value.dtype).max >> 1
    threads.write(result, sign - (sign & magnitude) | value & magnitude)


_RELATION = r"(?P<relation>(?:eq|ne|lt|le|gt|ge)u?|nan|num)"


def _holds(relation: str, a: Array, b: Array) -> Array:
    unordered = np.isnan(a) | np.isnan(b)
    if relation in ("nan", "num"):
        return unordered == (relation == "nan")
    return np.where(unordered, relation.endswith("u"), getattr(operator, relation[:2])(a, b))


@rule(rf"setp\.{_RELATION}{COMBINE}{flag('ftz')}\.{FLOAT}")
def _compare(
    threads: Threads,
    results: str,
    a: str,
    b: str,
    other: str | None = None,
    *,
    relation: str,
    combine: str | None,
    ftz: str | None,
    type: str,
) -> None:
    holds = _holds(relation, read(threads, a, type, ftz), read(threads, b, type, ftz)).T
    set_predicates(threads, results, holds if len(holds) == 2 else (holds[0], ~holds[0]), combine, other)


_CLASSES: Functions = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan, "number": lambda x: x == x}


@rule(rf"testp\.{one_of('name', _CLASSES)}\.(?P<type>f32|f64)")
def _classify(threads: Threads, result: str, source: str, *, name: str, type: str) -> None:
    threads.write(result, _CLASSES[name](read(threads, source, type)[:, 0]))


_TO_WHOLE: Functions = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_WHOLE = r"[us](?:8|16|32|64)"
_CONVERTED = rf"f64|f32|f16|bf16|f16x2|bf16x2|{_NARROW}"


@rule(
    rf"cvt(?:\.{one_of('whole', _TO_WHOLE)})?{_ROUNDING}{flag('ftz')}{flag('sat')}{flag('satfinite')}{flag('relu')}"
    rf"\.(?P<to>{_CONVERTED})\.(?P<type>{_CONVERTED})"
)
def _convert(
    threads: Threads,
    result: str,
    *sources: str,
    whole: str | None,
    rounding: str | None,
    ftz: str | None,
    sat: str | None,
    satfinite: str | None,
    relu: str | None,
    to: str,
    type: str,
) -> None:
    """Of two sources, the first goes to the upper half."""
    values = np.hstack([read(threads, source, type, ftz and type == "f32") for source in reversed(sources)])
    values = _clamped(_TO_WHOLE[whole](values) if whole else values, sat, relu)
    write(threads, result, values, to, rounding, ftz and to == "f32", bool(satfinite))


@rule(rf"cvt{_ROUNDING}\.(?P<to>f64|f32|f16|bf16)\.(?P<type>{_WHOLE})")
def _from_integer(threads: Threads, result: str, source: str, *, rounding: str | None, to: str, type: str) -> None:
    write(threads, result, threads.read(source, type).astype(np.longdouble)[:, None], to, rounding)


@rule(rf"cvt\.{one_of('whole', _TO_WHOLE)}{flag('ftz')}(?:\.sat)?\.(?P<to>{_WHOLE})\.(?P<type>f64|f32|f16|bf16)")
def _to_integer(threads: Threads, result: str, source: str, *, whole: str, ftz: str | None, to: str, type: str) -> None:
    """It always saturates. A NaN gives 0, or only the top bit if either type has 64 bits."""
    values, limits = _TO_WHOLE[whole](read(threads, source, type, ftz)[:, 0]), np.iinfo(dtype_of(to))
    found = np.where(values >= limits.max, limits.dtype.type(limits.max), values.clip(limits.min).astype(limits.dtype))
    for_nan = np.uint64(1 << limits.bits - 1 if "64" in to + type else 0).astype(limits.dtype)
    threads.write(result, np.where(np.isnan(values), for_nan, found))

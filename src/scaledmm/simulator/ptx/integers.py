"""Integer arithmetic, logic, moves and selection."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from scaledmm.simulator.memory import Array, Functions
from scaledmm.simulator.ptx.rules import INTEGER, one_of, rule
from scaledmm.simulator.ptx.source import Registers
from scaledmm.simulator.ptx.threads import Threads, dtype_of

_ANY = r"(?P<type>pred|[bus](?:16|32|64)|f32|f64)"
LOGIC: Functions = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
_ARITHMETIC: Functions = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
}
_RELATIONS: Functions = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_RELATIONS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
COMBINE = r"(?:\.(?P<combine>and|or|xor))?"


@rule(rf"{one_of('name', LOGIC)}\.(?P<type>pred|b16|b32|b64)")
@rule(rf"{one_of('name', _ARITHMETIC)}\.{INTEGER}")
def _plain(threads: Threads, result: str, *sources: str, name: str, type: str) -> None:
    function = LOGIC.get(name) or _ARITHMETIC[name]
    threads.write(result, function(*(threads.read(source, type) for source in sources)))


@rule(rf"{one_of('name', ('add', 'min', 'max'))}\.(?P<type>[us]16)x2")
def _paired(threads: Threads, result: str, *sources: str, name: str, type: str) -> None:
    halves = (np.ascontiguousarray(threads.read(source, "b32")).view(dtype_of(type)) for source in sources)
    threads.write(result, _ARITHMETIC[name](*halves).view("u4"))


@rule(rf"(?:mul|mad)\.(?P<part>lo|hi|wide)\.{INTEGER}")
def _multiply(threads: Threads, result: str, a: str, b: str, addend: str = "0", *, part: str, type: str) -> None:
    a, b, bits = threads.read(a, type), threads.read(b, type), int(type[1:])
    if part == "wide":
        type = f"{type[0]}{2 * bits}"
        product = a.astype(dtype_of(type)) * b
    elif part == "hi":
        product = (a.astype(object if bits == 64 else dtype_of(f"{type[0]}64")) * b >> bits).astype(a.dtype)
    else:
        product = a * b
    threads.write(result, product + threads.read(addend, type))


@rule(r"dp4a\.(?P<a_sign>[us])32\.(?P<b_sign>[us])32")
def _dot_of_bytes(threads: Threads, result: str, a: str, b: str, addend: str, *, a_sign: str, b_sign: str) -> None:
    a, b = threads.words(a).view(dtype_of(f"{a_sign}8")), threads.words(b).view(dtype_of(f"{b_sign}8"))
    threads.write(result, (a.astype("i4") * b).sum(1) + threads.read(addend, "s32"))


@rule(rf"sh(?P<direction>[lr])\.{INTEGER}")
def _shift(threads: Threads, result: str, value: str, count: str, *, direction: str, type: str) -> None:
    value = threads.read(value, type)
    count = np.minimum(threads.read(count, "u32"), 64).astype(value.dtype)
    threads.write(result, value << count if direction == "l" else value >> count)


@rule(r"shf\.(?P<direction>[lr])\.(?P<mode>wrap|clamp)\.b32")
def _funnel_shift(threads: Threads, result: str, low: str, high: str, count: str, *, direction: str, mode: str) -> None:
    both, count = threads.words([low, high]).view("u8")[:, 0], threads.read(count, "u32")
    count = count % 32 if mode == "wrap" else np.minimum(count, 32)
    threads.write(result, both << count >> 32 if direction == "l" else both >> count)


def _field(threads: Threads, start: str, length: str, dtype: np.dtype) -> tuple[Array, Array]:
    """Its first bit and its length, cut off at the end of the word."""
    bits = 8 * dtype.itemsize
    start = np.minimum(threads.read(start, "u32") & 255, bits)
    return start.astype(dtype), np.minimum(threads.read(length, "u32") & 255, bits - start).astype(dtype)


@rule(rf"bfe\.{INTEGER}")
def _extract_field(threads: Threads, result: str, value: str, start: str, length: str, *, type: str) -> None:
    value = threads.read(value, type)
    start, length = _field(threads, start, length, value.dtype)
    spare = 8 * value.itemsize - length
    threads.write(result, value >> start << spare >> spare)


@rule(rf"bfi\.{INTEGER}")
def _insert_field(threads: Threads, result: str, field: str, value: str, start: str, length: str, *, type: str) -> None:
    field, value = threads.read(field, type), threads.read(value, type)
    start, length = _field(threads, start, length, value.dtype)
    mask = ~(~np.zeros_like(value) << length) << start
    threads.write(result, value & ~mask | field << start & mask)


_OF_BITS: Functions = {  # each takes [thread, bit], lowest first
    "popc": lambda bits: bits.sum(1),
    "clz": lambda bits: (bits[:, ::-1].cumsum(1) == 0).sum(1),
    "brev": lambda bits: np.packbits(bits[:, ::-1], 1, "little").view(f"u{bits.shape[1] // 8}")[:, 0],
}


@rule(rf"{one_of('name', _OF_BITS)}\.(?P<type>b32|b64)")
def _count_bits(threads: Threads, result: str, value: str, *, name: str, type: str) -> None:
    threads.write(result, _OF_BITS[name](np.unpackbits(threads.words(value, type).view("u1"), 1, bitorder="little")))


@rule(r"lop3\.b32")
def _truth_table(threads: Threads, result: str, a: str, b: str, c: str, table: str) -> None:
    a, b, c = (threads.read(source, "b32") for source in (a, b, c))
    rows = [row for row in range(8) if int(table, 0) >> row & 1]
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    threads.write(result, sum(terms, np.zeros_like(a)))


@rule(r"prmt\.b32")
def _permute(threads: Threads, result: str, low: str, high: str, selectors: str) -> None:
    nibbles = threads.read(selectors, "u32")[:, None] >> np.arange(0, 16, 4) & 15
    chosen = np.take_along_axis(threads.words([low, high]).view("u1"), nibbles & 7, axis=1)
    threads.write(result, np.where(nibbles & 8, (chosen >> 7) * np.uint8(255), chosen).view("u4")[:, 0])


@rule(rf"mov\.{_ANY}")
def _move(threads: Threads, result: Any, source: Registers, *, type: str) -> None:
    """It also packs a vector of registers into a wider one, and unpacks one."""
    if isinstance(source, list):
        threads.write(result, threads.words(source, f"b{int(type[1:]) // len(source)}").view(dtype_of(type))[:, 0])
    elif isinstance(result, list):
        threads.write_words(result, threads.words(source, type).view(f"u{int(type[1:]) // 8 // len(result)}"))
    else:
        threads.write(result, threads.read(source, type))


@rule(rf"selp\.{_ANY}")
def _select(threads: Threads, result: str, a: str, b: str, condition: str, *, type: str) -> None:
    threads.write(result, np.where(threads.read(condition, "pred"), threads.read(a, type), threads.read(b, type)))


@rule(rf"setp\.{one_of('relation', _RELATIONS)}{COMBINE}\.{INTEGER}")
def _compare(
    threads: Threads,
    results: str,
    a: str,
    b: str,
    other: str | None = None,
    *,
    relation: str,
    combine: str | None,
    type: str,
) -> None:
    holds = _RELATIONS[relation](threads.read(a, type), threads.read(b, type))
    set_predicates(threads, results, (holds, ~holds), combine, other)


def set_predicates(
    threads: Threads, results: str, values: Iterable[Array], combine: str | None, other: str | None
) -> None:
    """`results` is `p` or `p|q`."""
    other = other and threads.read(other, "pred")
    for result, value in zip(results.split("|"), values, strict=False):
        threads.write(result, LOGIC[combine](value, other) if combine else value)


@rule(r"cvt(?P<saturate>\.sat)?\.(?P<to>[us](?:8|16|32|64))\.(?P<type>[us](?:8|16|32|64))")
def _convert(threads: Threads, result: str, source: str, *, saturate: str | None, to: str, type: str) -> None:
    value, limits = threads.read(source, type), np.iinfo(dtype_of(to))
    threads.write(
        result, (value.astype(object).clip(limits.min, limits.max) if saturate else value).astype(limits.dtype)
    )

"""Instruction sets as records, and the few instructions that the kernels need of them.

Each intrinsic is also emulated in plain vector operations, which `Isa.native = False` selects, so that the logic of
every instruction set runs on any host. Vectors may span several registers.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.types import I8, I16, I32, I64, vector
from scaledmm.ir.values import Value, constant, fma, select
from scaledmm.kernels import codecs, exact
from scaledmm.targets import Target

NEAR = 512  # bytes


@dataclass(frozen=True)
class FloatControl:
    """Assembly that reads and writes the register whose bits `flush` turn subnormals into zeros."""

    read: str
    write: str
    flush: int


@dataclass(frozen=True)
class Dot:
    """An instruction that adds to each 32-bit lane the products of the values in two others. An engine emits it."""

    operand: DType
    instruction: str = ""  # none for float32, which has `Isa.multiply_add`
    unsigned: bool = False  # whether it reads its first factor as unsigned
    widen: str = ""  # if it sums only pairs of bytes, into 16 bits: the instruction that sums pairs of those
    at_once: bool = False  # whether each result is widened, and not each block's sum: slower, but for larger factors
    matrix: str = ""  # an instruction that multiplies 2 x 8 signed bytes by 8 x 2, for tiles of several rows


@dataclass(frozen=True)
class Isa:
    name: str
    needs: str  # features of the target
    lanes: int  # of 32 bits, in a register
    registers: int
    control: FloatControl
    dots: tuple[Dot, ...]  # the fastest first
    lookups: Mapping[tuple[int, int], str] = field(default_factory=dict)  # by an entry's bits, and the entries
    byte_pairs: str = ""  # an instruction that sums each two products of unsigned bytes and signed ones
    scalef: bool = False
    halves: bool = True  # whether it converts float16
    fused: bool = True  # whether it has a fused multiply-add
    fast_subnormals: bool = False  # whether it multiplies subnormals at about full speed
    ahead: int = field(default=NEAR, compare=False)  # how much of each of four streams of a weight is asked for early
    native: bool = True

    def dot(self, operand: DType) -> Dot | None:
        return next((dot for dot in self.dots if dot.operand == operand), None)

    def lookup(self, table: Sequence[int], index: Value) -> Value:
        """`table[index % len(table)]` in each lane."""
        bits = index.type.bits
        if not self.native:
            return _search(table, index & len(table) - 1)
        if (bits, len(table)) == (8, 16) and (8, 64) in self.lookups:  # which needs no mask
            table = list(table) * 4
        width, name = self.lanes * 32 // bits, self.lookups[bits, len(table)]
        entries = list(table) * max(1, width // len(table))
        first, *rest = (
            constant(entries[at : at + width], vector(width, index.type)) for at in range(0, len(entries), width)
        )
        index = index & 15 if (bits, len(table)) == (8, 16) else index  # only byte shuffles heed the high bits
        return self.by_register(lambda part: vectors.intrinsic(name, [first, part, *rest], part.type), index)

    def spread_bytes(self, raw: Value, shift: int) -> tuple[Value, Value]:
        """The even bytes and the odd ones, as int16 and shifted left. The bits that are shifted in may be anything."""
        pairs = vectors.reinterpret(raw, I16)
        even, odd = (high.shift_right_signed(8 - shift) for high in (pairs << 8, pairs))
        if self.byte_pairs and self.native and shift < 8:  # one instruction for two, and on other units
            factors, result = vectors.reinterpret(constant(1 << shift, pairs.type), I8), vector(2 * self.lanes, I16)
            even = self.by_register(lambda *sides: vectors.intrinsic(self.byte_pairs, sides, result), factors, raw)
        return even, odd

    def pinned(self, sums: Value) -> Value:
        """On x86, keeps sums in the order of the source. Left alone, LLVM computes all terms first and spills them."""
        if not self.native:
            return sums
        return self.by_register(lambda part: vectors.assembly("", "=v,0", [part], part.type), sums)

    def multiply_add(self, x: Value, y: Value, addend: Value) -> Value:
        return fma(x, y, addend) if self.fused else x * y + addend

    def to_bfloat16(self, x: Value) -> Value:
        """The bits of each float32, rounded to nearest even. The instruction reads subnormals as zero."""
        if not self.native:
            return codecs.encode(x, dtypes.BF16).bitcast(I16)
        half = vector(self.lanes, I16)
        return self.by_register(lambda part: vectors.assembly("vcvtneps2bf16 $1, $0", "=v,v", [part], half), x)

    def times_power_of_two(self, x: Value, exponent: Value) -> Value:
        """x * 2^exponent, rounded once. The exponent is a float: a whole number, or NaN."""
        if not self.native:
            whole = select(exact.is_nan(exponent), 0.0, exponent).to(I32, signed=True)
            return select(exact.is_nan(exponent), math.nan, exact.join(x, whole))
        unmasked = [constant(-1, I16), constant(4, I32)]  # all lanes, and the current rounding mode
        name = "x86.avx512.mask.scalef.ps.512"
        return self.by_register(lambda x, e: vectors.intrinsic(name, [x, e, x, *unmasked], x.type), x, exponent)

    @contextlib.contextmanager
    def with_subnormals(self) -> Iterator[None]:
        """For code that needs subnormals on ordinary data, so that it is right under a plain `iree-compile` too."""
        saved = vectors.assembly(self.control.read, "=r,~{memory}", [], I64)
        vectors.assembly(self.control.write, "=r,0,~{memory}", [saved & ~self.control.flush], I64)
        yield
        vectors.assembly(self.control.write, "=r,0,~{memory}", [saved], I64)

    def by_register(self, instruction: Callable[..., Value], *operands: Value) -> Value:
        parts = [vectors.split(operand, self.lanes * 32 // operand.type.bits) for operand in operands]
        return vectors.concatenate(list(map(instruction, *parts)))


def _search(table: Sequence[int], index: Value) -> Value:
    lanes, element = vectors.lanes_of(index), index.type.element
    entries = constant(table, vector(len(table), element))

    def step(at: Value, found: Value) -> list[Value]:
        hit = index.eq(vectors.splat(at.to(element), lanes))
        return [select(hit, vectors.splat(vectors.lane(entries, at), lanes), found)]

    return loop(0, len(table), 1, step, [index])[0]


def _on_the_stack(*instructions: str) -> str:
    """MXCSR moves only through memory. This steps over the red zone to get some."""
    return "; ".join(["leaq -136(%rsp), %rsp", *instructions, "leaq 136(%rsp), %rsp"])


def _without_vnni(of_bytes: str, of_shorts: str) -> tuple[Dot, ...]:
    """The instruction for bytes saturates, so each row takes larger factors than the last: FP4, FP6, and any byte."""
    narrow = Dot(dtypes.I8, of_bytes, unsigned=True, widen=of_shorts)
    return narrow, replace(narrow, at_once=True), Dot(dtypes.I16, of_shorts)


_MXCSR = FloatControl(
    _on_the_stack("stmxcsr (%rsp)", "movl (%rsp), ${0:k}"), _on_the_stack("movq $0, (%rsp)", "ldmxcsr (%rsp)"), 0x8040
)
_FPCR = FloatControl("mrs $0, fpcr", "msr fpcr, $0", 1 << 24)

_FLOATS = Dot(dtypes.F32)
_AVX2_BYTE_PAIRS, _AVX512_BYTE_PAIRS = "x86.avx2.pmadd.ub.sw", "x86.avx512.pmaddubs.w.512"
_AVX2_INTEGERS = _without_vnni(_AVX2_BYTE_PAIRS, "x86.avx2.pmadd.wd")
_AVX512_INTEGERS = _without_vnni(_AVX512_BYTE_PAIRS, "x86.avx512.pmaddw.d.512")
_VNNI_BYTES = Dot(dtypes.I8, "x86.avx512.vpdpbusd.512", unsigned=True)
_AVX_VNNI_BYTES = replace(_VNNI_BYTES, instruction="x86.avx512.vpdpbusd.256")  # LLVM picks the target's encoding
_NEON_BYTES = Dot(dtypes.I8, "aarch64.neon.sdot")
_I8MM_BYTES = replace(_NEON_BYTES, matrix="aarch64.neon.smmla")

_AVX2_LOOKUPS = {(8, 16): "x86.avx2.pshuf.b"}
_AVX512_LOOKUPS = {(8, 16): "x86.avx512.pshuf.b.512", (32, 16): "x86.avx512.permvar.si.512"}
_BF16_LOOKUPS = _AVX512_LOOKUPS | {(16, 32): "x86.avx512.permvar.hi.512"}
_VBMI_LOOKUPS = {(8, 64): "x86.avx512.permvar.qi.512", (8, 128): "x86.avx512.vpermi2var.qi.512"}

_AVX2 = Isa(
    "avx2", "avx2 fma f16c", 8, 16, _MXCSR, (*_AVX2_INTEGERS, _FLOATS), _AVX2_LOOKUPS, _AVX2_BYTE_PAIRS, ahead=1024
)
_AVX512 = Isa(
    "avx512",
    "avx512f avx512bw",
    16,
    32,
    _MXCSR,
    (*_AVX512_INTEGERS, _FLOATS),
    _AVX512_LOOKUPS,
    _AVX512_BYTE_PAIRS,
    scalef=True,
    ahead=2048,  # these cores outrun their memory's latency unless they ask further ahead
)
_VNNI = replace(_AVX512, name="avx512-vnni", needs=f"{_AVX512.needs} avx512vnni", dots=(_VNNI_BYTES, _FLOATS))
_BF16 = replace(
    _VNNI,
    name="avx512-bf16-no-vbmi",
    needs=f"{_VNNI.needs} avx512bf16",
    dots=(_VNNI_BYTES, Dot(dtypes.BF16, "vdpbf16ps"), _FLOATS),
    lookups=_BF16_LOOKUPS,
)
_NEON = Isa("neon", "neon", 4, 32, _FPCR, (_FLOATS,), {(8, 16): "aarch64.neon.tbl1"})

# The best comes first.
ISAS = (
    replace(_BF16, name="avx512-bf16", needs=f"{_BF16.needs} avx512vbmi", lookups=_BF16_LOOKUPS | _VBMI_LOOKUPS),
    _BF16,
    _VNNI,
    _AVX512,
    replace(_AVX2, name="avx-vnni", needs=f"{_AVX2.needs} avxvnni", dots=(_AVX_VNNI_BYTES, _FLOATS)),
    replace(_AVX2, name="avx2-zen", needs=f"{_AVX2.needs} sse4a", fast_subnormals=True),  # only AMD has SSE4a
    _AVX2,
    Isa("sse2", "sse2", 4, 16, _MXCSR, (_FLOATS,), halves=False, fused=False),
    replace(_NEON, name="neon-i8mm", needs="neon dotprod i8mm", dots=(_I8MM_BYTES, _FLOATS)),
    replace(_NEON, name="neon-dot", needs="neon dotprod", dots=(_NEON_BYTES, _FLOATS)),
    _NEON,
)


def best_for(target: Target) -> Isa:
    best = next(isa for isa in ISAS if target.features.issuperset(isa.needs.split()))
    return replace(best, ahead=NEAR) if target.arch == "znver4" else best  # it reads a quarter slower from further off

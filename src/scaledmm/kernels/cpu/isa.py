"""Instruction sets as records, and the few instructions that the kernels need of them.

Each intrinsic is also emulated in plain vector operations, which `Isa.native = False` selects, so that the logic of
every instruction set runs on any host. Vectors may span several registers.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from scaledmm.formats import dtypes
from scaledmm.ir import vectors
from scaledmm.ir.control import loop
from scaledmm.ir.types import F32, I8, I16, I32, I64, vector
from scaledmm.ir.values import Value, constant, fma, select
from scaledmm.kernels import codecs, exact
from scaledmm.targets import Target


@dataclass(frozen=True)
class FloatControl:
    """Assembly that reads and writes the register whose bits `flush` turn subnormals into zeros."""

    read: str
    write: str
    flush: int


@dataclass(frozen=True)
class ByteDot:
    """An instruction that sums products of bytes."""

    intrinsic: str
    unsigned: bool = True  # whether it reads its first factor as unsigned
    widen: str = ""  # if it sums only pairs, into 16 bits: the instruction that sums pairs of those


@dataclass(frozen=True)
class Isa:
    name: str
    needs: str  # features of the target
    lanes: int  # of 32 bits, in a register
    registers: int
    control: FloatControl
    lookups: Mapping[tuple[int, int], str] = field(default_factory=dict)  # by an entry's bits, and the entries
    byte_dot: ByteDot | None = None
    byte_matrix: str = ""  # an instruction that multiplies 2 x 8 signed bytes by 8 x 2
    pair_dot: bool = False  # whether it has vdpbf16ps
    scalef: bool = False
    halves: bool = True  # whether it converts float16
    fused: bool = True  # whether it has a fused multiply-add
    fast_subnormals: bool = False  # whether it multiplies subnormals at about full speed
    ahead: int = 512  # bytes of each stream of a weight that are asked for before they are needed
    native: bool = True

    def lookup(self, table: Sequence[int], index: Value) -> Value:
        """`table[index % len(table)]` in each lane."""
        bits = index.type.bits
        if not self.native:
            return _search(table, index & len(table) - 1)
        width, name = self.lanes * 32 // bits, self.lookups[bits, len(table)]
        entries = list(table) * max(1, width // len(table))
        first, *rest = (
            constant(entries[at : at + width], vector(width, index.type)) for at in range(0, len(entries), width)
        )
        index = index & 15 if (bits, len(table)) == (8, 16) else index  # only byte shuffles heed the high bits
        return self._by_register(lambda part: vectors.intrinsic(name, [first, part, *rest], part.type), index)

    def multiply_add(self, x: Value, y: Value, addend: Value) -> Value:
        return fma(x, y, addend) if self.fused else x * y + addend

    def dot_bytes(self, sums: Value, x: Value, y: Value) -> Value:
        """Adds the four products of bytes in each 32-bit lane. `byte_sums` gives the total."""
        dot = self.byte_dot
        assert dot is not None
        x, y = vectors.reinterpret(x, I8), vectors.reinterpret(y, I8)
        sums = sums.bitcast(I16) if dot.widen else sums
        if not self.native:
            products = x.to(sums.type.element, signed=not dot.unsigned) * y.to(sums.type.element, signed=True)
            return (sums + _sum_neighbours(products, 2 if dot.widen else 4)).bitcast(I32)

        def step(sums: Value, x: Value, y: Value) -> Value:
            if not dot.widen:
                return vectors.intrinsic(dot.intrinsic, [sums, x, y], sums.type)
            # The empty assembly pins this order. Left alone, LLVM computes all products first and spills them.
            return vectors.assembly("", "=v,0", [sums + vectors.intrinsic(dot.intrinsic, [x, y], sums.type)], sums.type)

        return self._by_register(step, sums, x, y).bitcast(I32)

    def multiply_byte_matrices(self, sums: Value, x: Value, y: Value) -> Value:
        """Each four lanes are a 2 x 2 matrix of sums, and in `x` and `y` two rows of eight bytes. Adds x times y.T."""
        if self.native:

            def step(sums: Value, *sides: Value) -> Value:
                return vectors.intrinsic(
                    self.byte_matrix, [sums, *(vectors.reinterpret(s, I8) for s in sides)], sums.type
                )

            return self._by_register(step, sums, x, y)
        lanes = range(vectors.lanes_of(sums))
        for word in 0, 1:
            of_x = vectors.shuffle(x, (lane // 2 * 2 + word for lane in lanes))
            sums = self.dot_bytes(
                sums, of_x, vectors.shuffle(y, (lane // 4 * 4 + lane % 2 * 2 + word for lane in lanes))
            )
        return sums

    def byte_sums(self, sums: Value) -> Value:
        assert self.byte_dot is not None
        widen = self.byte_dot.widen
        if not widen:
            return sums
        if not self.native:
            return _sum_neighbours(vectors.reinterpret(sums, I16).to(I32, signed=True), 2)
        ones = constant(1, vector(2 * self.lanes, I16))
        return self._by_register(lambda part: vectors.intrinsic(widen, [part.bitcast(I16), ones], part.type), sums)

    def dot_pairs(self, sums: Value, x: Value, y: Value) -> Value:
        """Adds the two products of bfloat16 values in each lane. The instruction reads subnormals as zero."""
        if not self.native:
            for halves in (x & ~0xFFFF, y & ~0xFFFF), (x << 16, y << 16):
                first, second = (_flushed(half.bitcast(F32)) for half in halves)
                sums = _flushed(fma(first, second, sums))
            return sums
        # Assembly, since IREE rewrites the bfloat16 vectors that the intrinsic takes.
        return self._by_register(
            lambda *parts: vectors.assembly("vdpbf16ps $3, $2, $0", "=v,0,v,v", parts, parts[0].type), sums, x, y
        )

    def to_bfloat16(self, x: Value) -> Value:
        """The bits of each float32, rounded to nearest even. The instruction reads subnormals as zero."""
        if not self.native:
            return codecs.encode(x, dtypes.BF16).bitcast(I16)
        half = vector(self.lanes, I16)
        return self._by_register(lambda part: vectors.assembly("vcvtneps2bf16 $1, $0", "=v,v", [part], half), x)

    def times_power_of_two(self, x: Value, exponent: Value) -> Value:
        """x * 2^exponent, rounded once. The exponent is a float: a whole number, or NaN."""
        if not self.native:
            whole = select(exact.is_nan(exponent), 0.0, exponent).to(I32, signed=True)
            return select(exact.is_nan(exponent), math.nan, exact.join(x, whole))
        unmasked = [constant(-1, I16), constant(4, I32)]  # all lanes, and the current rounding mode
        name = "x86.avx512.mask.scalef.ps.512"
        return self._by_register(lambda x, e: vectors.intrinsic(name, [x, e, x, *unmasked], x.type), x, exponent)

    @contextlib.contextmanager
    def with_subnormals(self) -> Iterator[None]:
        """For code that needs subnormals on ordinary data, so that it is right under a plain `iree-compile` too."""
        saved = vectors.assembly(self.control.read, "=r,~{memory}", [], I64)
        vectors.assembly(self.control.write, "=r,0,~{memory}", [saved & ~self.control.flush], I64)
        yield
        vectors.assembly(self.control.write, "=r,0,~{memory}", [saved], I64)

    def _by_register(self, instruction: Callable[..., Value], *operands: Value) -> Value:
        parts = [vectors.split(operand, self.lanes * 32 // operand.type.bits) for operand in operands]
        return vectors.concatenate(list(map(instruction, *parts)))


def _flushed(x: Value) -> Value:
    return select(exact.magnitude(x) < exact.LEAST_NORMAL, 0.0, x)


def _search(table: Sequence[int], index: Value) -> Value:
    lanes, element = vectors.lanes_of(index), index.type.element
    entries = constant(table, vector(len(table), element))

    def step(at: Value, found: Value) -> list[Value]:
        hit = index.eq(vectors.splat(at.to(element), lanes))
        return [select(hit, vectors.splat(vectors.lane(entries, at), lanes), found)]

    return loop(0, len(table), 1, step, [index])[0]


def _sum_neighbours(x: Value, count: int) -> Value:
    strides = (range(start, vectors.lanes_of(x), count) for start in range(count))
    return functools.reduce(operator.add, (vectors.shuffle(x, stride) for stride in strides))


def _on_the_stack(*instructions: str) -> str:
    """MXCSR moves only through memory. This steps over the red zone to get some."""
    return "; ".join(["leaq -136(%rsp), %rsp", *instructions, "leaq 136(%rsp), %rsp"])


_MXCSR = FloatControl(
    _on_the_stack("stmxcsr (%rsp)", "movl (%rsp), ${0:k}"), _on_the_stack("movq $0, (%rsp)", "ldmxcsr (%rsp)"), 0x8040
)
_FPCR = FloatControl("mrs $0, fpcr", "msr fpcr, $0", 1 << 24)

_AVX2 = Isa(
    "avx2",
    "avx2 fma f16c",
    8,
    16,
    _MXCSR,
    {(8, 16): "x86.avx2.pshuf.b"},
    ByteDot("x86.avx2.pmadd.ub.sw", widen="x86.avx2.pmadd.wd"),
)
_AVX512 = Isa(
    "avx512",
    "avx512f avx512bw",
    16,
    32,
    _MXCSR,
    {(8, 16): "x86.avx512.pshuf.b.512", (32, 16): "x86.avx512.permvar.si.512"},
    ByteDot("x86.avx512.pmaddubs.w.512", widen="x86.avx512.pmaddw.d.512"),
    scalef=True,
    ahead=2048,  # these cores outrun their memory's latency with less
)
_VNNI = replace(
    _AVX512, name="avx512-vnni", needs=f"{_AVX512.needs} avx512vnni", byte_dot=ByteDot("x86.avx512.vpdpbusd.512")
)
_BF16_LOOKUPS = {(8, 128): "x86.avx512.vpermi2var.qi.512", (16, 32): "x86.avx512.permvar.hi.512"}
_NEON_DOT = Isa(
    "neon-dot", "neon dotprod", 4, 32, _FPCR, {(8, 16): "aarch64.neon.tbl1"}, ByteDot("aarch64.neon.sdot", False)
)

# The best comes first.
ISAS = (
    replace(
        _VNNI,
        name="avx512-bf16",
        needs=f"{_VNNI.needs} avx512vbmi avx512bf16",
        lookups={**_VNNI.lookups, **_BF16_LOOKUPS},
        pair_dot=True,
    ),
    _VNNI,
    _AVX512,
    replace(_AVX2, name="avx2-zen", needs=f"{_AVX2.needs} sse4a", fast_subnormals=True),  # only AMD has SSE4a
    _AVX2,
    Isa("sse2", "sse2", 4, 16, _MXCSR, halves=False, fused=False),
    replace(_NEON_DOT, name="neon-i8mm", needs=f"{_NEON_DOT.needs} i8mm", byte_matrix="aarch64.neon.smmla"),
    _NEON_DOT,
    Isa("neon", "neon", 4, 32, _FPCR, {(8, 16): "aarch64.neon.tbl1"}),
)


def best_for(target: Target) -> Isa:
    return next(isa for isa in ISAS if target.features.issuperset(isa.needs.split()))

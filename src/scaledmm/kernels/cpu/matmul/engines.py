"""The three ways to sum products exactly, one for each type of `Dot`: as bytes, as pairs of bfloat16, and as float32.

An engine multiplies 32-bit words. A word holds `depth` neighbours along K, and a vector holds one word of each of
a panel's columns. A's word is the same in every lane.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import ClassVar

from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import Specials
from scaledmm.formats.operands import Operand
from scaledmm.ir import vectors
from scaledmm.ir.types import F32, I8, I16, I32, vector
from scaledmm.ir.values import Value, constant, fma, select
from scaledmm.kernels import exact
from scaledmm.kernels.cpu.isa import Dot, Isa


@dataclass(frozen=True)
class Floats:
    isa: Isa
    name: ClassVar[str] = "f32"
    depth: ClassVar[int] = 1

    def holds(self, a: Operand) -> bool:
        """Whether `narrow` is exact on A's elements."""
        return True

    def narrow(self, values: Value) -> Value:
        """Float32 values of A, as the engine's elements."""
        return values

    def dot(self, sums: Value, b: Value, a: Value) -> Value:
        return self.isa.multiply_add(a.bitcast(F32), b.bitcast(F32), sums)


@dataclass(frozen=True)
class Pairs:
    isa: Isa
    row: Dot
    name: ClassVar[str] = "bf16"
    depth: ClassVar[int] = 2

    def holds(self, a: Operand) -> bool:
        return a.element.low_precision or a.element == dtypes.BF16

    def narrow(self, values: Value) -> Value:
        return (values.bitcast(I32) >> 16).to(I16)

    def dot(self, sums: Value, b: Value, a: Value) -> Value:
        """The instruction reads subnormals as zero."""
        if not self.isa.native:
            for halves in (b & ~0xFFFF, a & ~0xFFFF), (b << 16, a << 16):
                first, second = (_flushed(half.bitcast(F32)) for half in halves)
                sums = _flushed(fma(first, second, sums))
            return sums
        text = f"{self.row.instruction} $3, $2, $0"  # since IREE rewrites the bfloat16 vectors that the intrinsic takes
        return self.isa.by_register(lambda *parts: vectors.assembly(text, "=v,0,v,v", parts, parts[0].type), sums, b, a)


@dataclass(frozen=True)
class Bytes:
    """Each value is a whole multiple of its type's least one: for FP4, a number in -12..12.

    Where B must be unsigned, its decoder adds an offset. Where the instruction sums in 16 bits, a word is two sums,
    each of up to 16 products. They may wrap on the way, but must fit once that offset is cancelled.
    """

    isa: Isa
    row: Dot
    name: ClassVar[str] = "int8"
    depth: ClassVar[int] = 4

    @property
    def largest_b(self) -> int:
        return (2**15 - 1) // (16 * 128) if self.row.widen else 127

    def holds(self, a: Operand) -> bool:
        is_whole = a.element.specials is Specials.NONE and a.element.largest / a.element.least <= 127
        return is_whole and a.scale is not None and a.scale.block_k in (16, 32)

    def narrow(self, values: Value) -> Value:
        return values.to(I32, signed=True).to(I8)

    def start(self, elements: Value, offset: int) -> Value:
        """The word that a block's sums start from: it cancels B's offset, given the block of A as it is stored."""
        terms = elements.to(I16, signed=True)
        if not self.row.widen:
            return vectors.reduce("add", terms).to(I32, signed=True) * -offset
        while vectors.lanes_of(terms) > self.depth:
            first, second = vectors.split(terms, vectors.lanes_of(terms) // 2)
            terms = first + second
        halves = (vectors.shuffle(terms, (0, 2)) + vectors.shuffle(terms, (1, 3))) * -offset
        return vectors.lane(vectors.reinterpret(halves, I32), 0)

    def dot(self, sums: Value, b: Value, a: Value) -> Value:
        row, b, a = self.row, vectors.reinterpret(b, I8), vectors.reinterpret(a, I8)
        sums = sums.bitcast(I16) if row.widen else sums
        if not self.isa.native:
            products = b.to(sums.type.element, signed=not row.unsigned) * a.to(sums.type.element, signed=True)
            return (sums + _sum_neighbours(products, 2 if row.widen else 4)).bitcast(I32)

        def step(sums: Value, *sides: Value) -> Value:
            if not row.widen:
                return vectors.intrinsic(row.instruction, [sums, *sides], sums.type)
            # The empty assembly pins this order. Left alone, LLVM computes all products first and spills them.
            total = sums + vectors.intrinsic(row.instruction, sides, sums.type)
            return vectors.assembly("", "=v,0", [total], sums.type)

        return self.isa.by_register(step, sums, b, a).bitcast(I32)

    def multiply_matrices(self, sums: Value, x: Value, y: Value) -> Value:
        """Each four lanes are a 2 x 2 matrix of sums, and in `x` and `y` two rows of eight bytes. Adds x times y.T."""

        def step(sums: Value, *sides: Value) -> Value:
            return vectors.intrinsic(self.row.matrix, [sums, *(vectors.reinterpret(s, I8) for s in sides)], sums.type)

        if self.isa.native:
            return self.isa.by_register(step, sums, x, y)
        lanes = range(vectors.lanes_of(sums))
        for word in 0, 1:
            of_x = vectors.shuffle(x, (lane // 2 * 2 + word for lane in lanes))
            sums = self.dot(sums, of_x, vectors.shuffle(y, (lane // 4 * 4 + lane % 2 * 2 + word for lane in lanes)))
        return sums

    def total(self, sums: Value) -> Value:
        """What `dot` has summed, as float32."""
        if self.row.widen and self.isa.native:
            ones, name = constant(1, vector(2 * self.isa.lanes, I16)), self.row.widen
            sums = self.isa.by_register(lambda x: vectors.intrinsic(name, [x.bitcast(I16), ones], x.type), sums)
        elif self.row.widen:
            sums = _sum_neighbours(vectors.reinterpret(sums, I16).to(I32, signed=True), 2)
        return sums.to(F32, signed=True)


Engine = Floats | Pairs | Bytes


def engine_of(isa: Isa, row: Dot) -> Engine:
    if row.operand == dtypes.I8:
        return Bytes(isa, row)
    return Pairs(isa, row) if row.operand == dtypes.BF16 else Floats(isa)


def _flushed(x: Value) -> Value:
    return select(exact.magnitude(x) < exact.LEAST_NORMAL, 0.0, x)


def _sum_neighbours(x: Value, count: int) -> Value:
    strides = (range(start, vectors.lanes_of(x), count) for start in range(count))
    return functools.reduce(operator.add, (vectors.shuffle(x, stride) for stride in strides))

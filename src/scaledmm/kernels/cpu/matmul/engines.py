"""The ways to sum products exactly, one for each type of `Dot`: as bytes, int16, pairs of bfloat16, and float32.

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
class Integers:
    """Each value is a whole multiple of its type's least one: for FP4, a number in -12..12."""

    isa: Isa
    row: Dot

    def holds(self, a: Operand) -> bool:
        is_whole = a.element.specials is Specials.NONE and a.element.largest / a.element.least <= 127
        return is_whole and a.scale is not None and a.scale.block_k in (16, 32)

    def total(self, sums: Value) -> Value:
        """What `dot` has summed, as float32."""
        return sums.to(F32, signed=True)

    def _sum_of_products(self, instruction: str, x: Value, y: Value) -> Value:
        """Of each two neighbours in two vectors of int16."""
        if self.isa.native:
            result = vector(self.isa.lanes, I32)
            return self.isa.by_register(lambda *sides: vectors.intrinsic(instruction, sides, result), x, y)
        return _sum_neighbours(x.to(I32, signed=True) * y.to(I32, signed=True), 2)


@dataclass(frozen=True)
class Shorts(Integers):
    """For bytes by bytes, where their own instruction would saturate. That is as fast as moving signs between them."""

    name: ClassVar[str] = "int16"
    depth: ClassVar[int] = 2

    def narrow(self, values: Value) -> Value:
        return values.to(I32, signed=True).to(I16)

    def dot(self, sums: Value, b: Value, a: Value) -> Value:
        def step(sums: Value, *sides: Value) -> Value:
            return self.isa.pinned(sums + self._sum_of_products(self.row.instruction, *sides))

        return self.isa.by_register(step, sums, vectors.reinterpret(b, I16), vectors.reinterpret(a, I16))


@dataclass(frozen=True)
class Bytes(Integers):
    """Where B must be unsigned, its decoder adds an offset.

    Where a block is summed in 16 bits, a word is two sums, each of up to 16 products. They may wrap on the way, but
    must fit once that offset is cancelled. Where each result is widened at once, two products with the offset must fit.
    """

    name: ClassVar[str] = "int8"
    depth: ClassVar[int] = 4

    @property
    def largest_b(self) -> int:
        return (2**15 - 1) // (128 * (16 if self._sums_in_halves else 4)) if self.row.widen else 128

    @property
    def _sums_in_halves(self) -> bool:
        return bool(self.row.widen) and not self.row.at_once

    def narrow(self, values: Value) -> Value:
        return values.to(I32, signed=True).to(I8)

    def starts(self, words: Value, block: int, offset: int) -> Value:
        """The word that each block's sums start from: it cancels B's offset, given A as it is stored."""
        unit = I16 if self._sums_in_halves else I32

        def subtract(x: Value, y: Value) -> Value:
            return vectors.reinterpret(vectors.reinterpret(x, unit) - vectors.reinterpret(y, unit), I32)

        def add(x: Value, y: Value) -> Value:
            return vectors.reinterpret(vectors.reinterpret(x, unit) + vectors.reinterpret(y, unit), I32)

        excess = self.dot(constant(0, words.type), constant(offset * 0x01010101, words.type), words)
        excess = vectors.reduce_each(add, vectors.split(excess, block // self.depth))
        return subtract(constant(0, excess.type), excess)

    def dot(self, sums: Value, b: Value, a: Value) -> Value:
        row, b, a = self.row, vectors.reinterpret(b, I8), vectors.reinterpret(a, I8)
        sums = sums.bitcast(I16) if self._sums_in_halves else sums
        if not self.isa.native:
            products = b.to(I32, signed=not row.unsigned) * a.to(I32, signed=True)
            if not row.widen:
                return sums + _sum_neighbours(products, 4)
            pairs = _sum_neighbours(products, 2).max(-(2**15)).min(2**15 - 1).to(I16)
            return (sums + (self._widened(pairs) if row.at_once else pairs)).bitcast(I32)

        def step(sums: Value, *sides: Value) -> Value:
            if not row.widen:
                return vectors.intrinsic(row.instruction, [sums, *sides], sums.type)
            pairs = vectors.intrinsic(row.instruction, sides, vector(2 * self.isa.lanes, I16))
            return self.isa.pinned(sums + (self._widened(pairs) if row.at_once else pairs))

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
        return super().total(self._widened(vectors.reinterpret(sums, I16)) if self._sums_in_halves else sums)

    def _widened(self, halves: Value) -> Value:
        return self._sum_of_products(self.row.widen, halves, constant(1, halves.type))


Engine = Floats | Pairs | Shorts | Bytes


def engine_of(isa: Isa, row: Dot) -> Engine:
    if row.operand in (dtypes.I8, dtypes.I16):
        return (Bytes if row.operand == dtypes.I8 else Shorts)(isa, row)
    return Pairs(isa, row) if row.operand == dtypes.BF16 else Floats(isa)


def _flushed(x: Value) -> Value:
    return select(exact.magnitude(x) < exact.LEAST_NORMAL, 0.0, x)


def _sum_neighbours(x: Value, count: int) -> Value:
    strides = (range(start, vectors.lanes_of(x), count) for start in range(count))
    return functools.reduce(operator.add, (vectors.shuffle(x, stride) for stride in strides))
